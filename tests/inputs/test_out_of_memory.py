"""Running out of memory gives one line, whichever library it happens in."""

import logging
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from anomaly_jax.cli import runner
from anomaly_jax.data.images import Encoded, read_image
from anomaly_jax.errors import UnreadableImage
from tests.support import served


def in_numpy(*_):
    np.empty(2**60, np.uint8)


def in_xla(*_):
    jnp.zeros((2**30, 2**28), np.uint8).block_until_ready()


def on_a_gpu(*_):
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Failed to allocate 9 GiB.\nBufferAssignment stats")


@pytest.fixture
def run(monkeypatch):
    logger = logging.getLogger("anomaly_jax")
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(logger, name, getattr(logger, name))
    return lambda execute: runner.run(runner.Parser(), execute, [], [])


@pytest.mark.parametrize("fail", [in_numpy, in_xla, on_a_gpu])
def test_the_command_line(run, capsys, fail):
    assert run(fail) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: there is not enough memory")


def test_a_bug_keeps_its_traceback(run):
    with pytest.raises(ZeroDivisionError):
        run(lambda _: 1 / 0)


def test_decoding_names_the_file():
    with pytest.raises(UnreadableImage, match=r"a\.png.*not enough memory"):
        read_image(Encoded("a.png", in_numpy))


@pytest.mark.parametrize("fail", [in_numpy, on_a_gpu, lambda _: read_image(Encoded("a.png", in_numpy))])
def test_the_server(fail):
    model = SimpleNamespace(id="0", batch_size=1, check_classes=list, warm_up=lambda: None, inspect=fail)
    with served(model) as client:
        reply = client.post("/predict", files={"file": ("a.png", b"")})
    assert reply.status_code == 503 and "a.png: there is not enough memory" in reply.json()["detail"]
