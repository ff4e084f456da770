"""A checkpoint that cannot be written is reported with its real cause."""

import errno
import os

import numpy as np
import orbax.checkpoint as ocp
import pytest

from anomaly_jax.errors import UserError
from anomaly_jax.training.checkpoints import Checkpoints


def test_an_array_that_orbax_refuses_is_not_a_full_disk(tmp_path):
    with pytest.raises(UserError, match=r"cannot write checkpoint 1 .*zero size"):
        Checkpoints(tmp_path).save(1, {"a": np.zeros(0)})


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OSError(errno.ENOSPC, "full"), "make room"),
        (ValueError(f"Failed writing [OS error: {os.strerror(errno.EDQUOT)}]"), "make room"),
        (OSError(errno.EACCES, "Permission denied"), r"Permission denied\)$"),
        (ValueError("Input/output\nerror [source locations='a.cc:1']"), r"Input/output error\)$"),
    ],
)
def test_only_a_lack_of_room_asks_for_room(tmp_path, monkeypatch, error, expected):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(ocp.CheckpointManager, "save", fail)
    with pytest.raises(UserError, match=expected):
        Checkpoints(tmp_path).save(1, {"a": np.zeros(1)})
