"""Inputs past the stated limits are refused in a process that could not hold them."""

import gzip
import io
import sys
import tarfile
import zipfile

import numpy as np
import pytest

from tests.support import png_header, python, write_video

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")

CAPPED = """
import resource, sys, time
from pathlib import Path
import av
from anomaly_jax.data.public import archives
from anomaly_jax.data.public import one_class_benchmarks
from anomaly_jax.data import images
from anomaly_jax.data.video import frames
from anomaly_jax.data.video import labels

path, held = Path(sys.argv[2]), int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + 100 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_FSIZE, (2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 3,) * 2)
try:
    eval(sys.argv[1])
except ValueError as error:
    print(error)
"""


def refusal(code, path):
    return python("-c", CAPPED, code, path, OPENBLAS_NUM_THREADS="1")


@pytest.mark.parametrize("side", [12_700, 60_000])
def test_an_image(tmp_path, side):
    (tmp_path / "a.png").write_bytes(png_header(side, side))
    assert "limit of 160,000,000 pixels" in refusal("images.read_image(path)", tmp_path / "a.png")


def test_a_videos_frames(tmp_path):
    path = write_video(tmp_path / "a.avi", np.zeros((1, 8000, 8000), np.uint8), "png")
    assert "limit of 40,000,000 pixels" in refusal("next(frames.read_frames(path))", path)


def test_a_videos_length(tmp_path):
    data = bytearray(write_video(tmp_path / "a.avi", np.zeros((2, 16, 16), np.uint8)).read_bytes())
    length = data.index(b"strh") + 40
    data[length : length + 4] = (60_000_000).to_bytes(4, "little")
    (tmp_path / "a.avi").write_bytes(data)
    assert "limit of 50,000,000 frames" in refusal("next(frames.read_frames(path))", tmp_path / "a.avi")


def test_labels_that_claim_a_terabyte(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "|u1", "fortran_order": False, "shape": (10**12,)}
        )
    assert "a.npy: damaged" in refusal("labels.read_labels(path)", tmp_path / "a.mp4")


def test_an_idx_file(tmp_path):
    header = np.array([0x803, 10**7, 28, 28], ">u4").tobytes()
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(
        gzip.compress(header) + 300 * gzip.compress(bytes(2**20))
    )
    assert "limit of 1 GB" in refusal("one_class_benchmarks.read_one_class_benchmark(path)", tmp_path)


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_an_archive(tmp_path, name):
    if name.endswith("zip"):
        with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            archive.writestr("a", "")
            archive.filelist[0].file_size = 10**11
        (tmp_path / name).write_bytes(data.getvalue())
    else:
        member = tarfile.TarInfo("a")
        member.size = 10**11
        (tmp_path / name).write_bytes(gzip.compress(member.tobuf() + bytes(2**22)))
    assert "limit of 50 GB" in refusal("archives.unpack(path, path.name, path.parent)", tmp_path / name)
