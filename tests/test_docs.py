"""Runs the commands and the code of the README and the guides, with the shipped configs made small."""

import re
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack
from importlib import import_module

import numpy as np
import pytest
import tensorflow_datasets as tfds

from anomaly_jax import config
from anomaly_jax.data import sources
from tests.support import (
    FEATURES,
    ROOT,
    SMALL_DEFAULT,
    SMALL_PUBLISHED,
    images_of,
    save,
    street,
    write_idx,
    write_video,
)

GUIDES = [
    "README.md",
    *(f"docs/{x}.md" for x in ("inspecting", "thresholds", "teaching", "deploying", "api", "video")),
]
SLOW_GUIDES = ["docs/cman.md", "docs/flax-models.md"]
SMALL = {
    "demo": SMALL_PUBLISHED,
    "inspection": SMALL_DEFAULT,
    "cman_demo": {"num_epochs": 2},
    "cman_images": FEATURES | {"num_epochs": 2},
    "cman_video": {"view.size": 111, "samples": 4000},
    "cman_mnist": {
        "num_epochs": 2,
        "estimator.enabled": False,
        "autoencoder.down": ((4, 1, 2),),
        "autoencoder.up": ((4, 1, 2),),
    },
}


@pytest.fixture(scope="module")
def home(parts, parts_folder, tmp_path_factory):
    """A folder with everything that the guides name."""
    root, good, bad = (
        tmp_path_factory.mktemp("home"),
        *(images_of(parts.test, "gear", x) for x in (False, True)),
    )
    folders = {
        "parts": images_of(parts.train, "gear")[:8],
        "new_parts": [good[0], bad[0]],
        "false_alarms": good[1:2],
    }
    folders |= {"rejects/good": images_of(parts.train, "gear")[:16], "rejects/stain": bad[1:2]}
    folders |= {"labelled/good": good, "labelled/bad": bad, "photos": folders["parts"], "new_photos": bad[:2]}
    for folder, images in (folders | {"mvtec/screw/train/good": folders["parts"]}).items():
        for number, image in enumerate(images):
            save(root / f"{folder}/{number}.png", image)
    save(root / "part.png", bad[1])
    save(root / "new.jpg", good[2])
    write_video(root / "recordings/monday.mkv", street(0, 200))
    write_video(root / "today.mp4", street(9, 70, range(20, 50)), "h264", "yuv420p")
    for split in ("train", "t10k"):
        write_idx(
            root / f"set/{split}-images-idx3-ubyte", np.random.default_rng(0).integers(256, size=(12, 28, 28))
        )
        write_idx(root / f"set/{split}-labels-idx1-ubyte", np.arange(12) % 2)
    return root


@pytest.fixture
def shell(home, parts, monkeypatch):
    """Runs one line. Data sets come from `home`, and a server takes a free port."""
    run_config = config.run_config
    monkeypatch.chdir(home)
    monkeypatch.setattr(
        config, "run_config", lambda x, kind: config.load_config(run_config(x, kind), SMALL.get(x))
    )
    monkeypatch.setattr(sources, "fetch", lambda *_: home / "set")
    monkeypatch.setitem(sources._BUILT_IN, "drawn", lambda: parts)
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(home / "tfds"))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])

    def run(line):
        line = line.replace("./run cman", "python -m cman_jax.main").replace(
            "./run", "python -m rdcfa_jax.main"
        )
        program, *words = shlex.split(line.replace("8000", port), comments=True)
        if program == "curl":
            assert '"anomalous":true' in subprocess.check_output(
                [program, "--noproxy", "*", *words], text=True
            )
        elif "serve" in words:
            server = stack.enter_context(subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE))
            stack.callback(server.terminate)
            assert b"Serving" in server.stdout.readline()
        else:
            assert import_module(words[1]).main(words[2:]) == 0, line

    with ExitStack() as stack:
        yield run


@pytest.mark.parametrize("guide", [*GUIDES, *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW_GUIDES)])
def test_the_commands_and_the_code_work(guide, shell):
    if guide in ("docs/thresholds.md", "docs/teaching.md", "docs/deploying.md"):
        shell("./run --data parts --workdir runs/parts")
    vectors = np.random.default_rng(0).standard_normal((40, 6))
    variables = {"good_vectors": vectors[:30], "new_vectors": vectors[30:], "frames": street(1, 9)}
    blocks = re.findall(r"```(bash|python)\n(.*?)```", (ROOT / guide).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    for language, code in blocks:
        if language == "python":
            exec(compile(code, guide, "exec"), variables)
        else:
            for line in code.splitlines():
                if not line.startswith("./run test"):
                    shell(line)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
