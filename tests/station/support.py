"""Starts stations, and waits for them."""

import io
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from PIL import Image

from tests.support import ROOT, TOKEN


@contextmanager
def running(model, *options, package="rdcfa_jax", port=0):
    """A station in a process of its own, on loopback. Gives the process and its URL."""
    command = sys.executable, "-m", f"{package}.main", "serve", f"--model={model}", f"--port={port}", *options
    environment = os.environ | {"STATION_TOKEN": TOKEN}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield (
                process,
                next(found[1] for x in process.stdout if (found := re.match(r"Serving on (\S+)", x))),
            )
        finally:
            process.kill()


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def encoded(pixels, kind="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def verdicts(client, **query):
    """The newest ones, the oldest first."""
    return client.get("/verdicts", params=query).json()[::-1]


@contextmanager
def broker(folder, port):
    """It remembers its subscribers over a restart."""
    if not (program := shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin")):
        pytest.skip("needs Mosquitto")
    lines = (
        f"listener {port} 127.0.0.1",
        "allow_anonymous true",
        "persistence true",
        f"persistence_location {folder}/",
    )
    (folder / "broker.conf").write_text("\n".join([*lines, "user root\n"]))
    with subprocess.Popen([program, "-c", folder / "broker.conf"], stderr=subprocess.PIPE) as process:
        try:
            assert any(b"running" in line for line in process.stderr)
            yield
        finally:
            process.terminate()
