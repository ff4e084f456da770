"""Whatever is done to a file, each reader of the project's own gives a result or a one-line message."""

import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboardX import RecordWriter

from anomaly_jax.config import flatten, load_config
from anomaly_jax.data.public.one_class_benchmarks import read_one_class_benchmark
from anomaly_jax.data.public.tfds_records import read_records
from anomaly_jax.data.public.visa import read_visa
from anomaly_jax.data.video.labels import read_labels
from anomaly_jax.errors import UserError
from anomaly_jax.models import saved_model
from cman_jax.settings import SCHEMA as CMAN
from rdcfa_jax.settings import SCHEMA as RD_CFA
from tests.support import save, write_idx

EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), st.binary(max_size=4)), min_size=1, max_size=4)


def visa(root):
    (root / "split_csv").mkdir()
    rows = "object,split,label,image,mask\na,train,normal,a/0.JPG,\na,test,anomaly,a/1.JPG,a/1.png\n"
    (root / "split_csv/1cls.csv").write_text(rows)
    return root / "split_csv/1cls.csv", lambda: read_visa(root)


def idx(root):
    for split in ("train", "t10k"):
        write_idx(root / f"{split}-images-idx3-ubyte", np.ones((2, 2, 2)))
        write_idx(root / f"{split}-labels-idx1-ubyte", np.arange(2))
    return root / "train-images-idx3-ubyte", lambda: read_one_class_benchmark(root)


def cifar(root):
    for name in ("test_batch", *(f"data_batch_{i}" for i in range(1, 6))):
        (root / f"{name}.bin").write_bytes(bytes(3073))
    return root / "data_batch_2.bin", lambda: read_one_class_benchmark(root)


def ucsd(root):
    for number in range(3):
        save(root / f"Test001/{number}.tif")
    (root / "UCSDped2.m").write_text("TestVideoFile{end+1}.gt_frame = [1:1, 3:3];\n")
    return root / "UCSDped2.m", lambda: read_labels(root / "Test001")


def frame_labels(root):
    np.save(root / "a.npy", np.arange(9) % 2)
    return root / "a.npy", lambda: read_labels(root / "a.mp4")


def tfrecord(root):
    writer = RecordWriter(str(path := root / "a.tfrecord-00000-of-00001"))
    for record in (b"first", b"", b"third"):
        writer.write(record)
    writer.close()
    return path, lambda: [record() for record in read_records([path])]


def manifest(root):
    saved_model.write(root, {"method": "m"}, {"a": np.zeros(2)})
    return root / "model.json", lambda: saved_model.read(root, "m")


@pytest.mark.parametrize("write", [visa, idx, cifar, ucsd, frame_labels, tfrecord, manifest])
@settings(max_examples=150)
@given(edits=EDITS)
def test_a_damaged_file(write, edits):
    with tempfile.TemporaryDirectory() as folder:
        path, read = write(Path(folder))
        assert read() is not None
        data = bytearray(path.read_bytes())
        for place, length, new in edits:
            start = int(place * len(data))
            data[start : start + length] = new
        path.write_bytes(data)
        try:
            read()
        except UserError as error:
            assert folder in str(error) and "\n" not in str(error)


VALUES = st.one_of(
    st.text("0123456789.,()[]{}-e:'truefalsn \0", max_size=12),
    st.recursive(st.integers(-2, 3) | st.floats() | st.none(), st.tuples, max_leaves=3).map(str),
)


@pytest.mark.parametrize(("method", "name"), [(RD_CFA, "inspection"), (CMAN, "cman_ped2")])
@settings(max_examples=300)
@given(data=st.data(), value=VALUES)
def test_any_text_for_any_setting(method, name, data, value):
    key = data.draw(st.sampled_from(sorted(flatten(base := load_config(name)))))
    with suppress(UserError):
        config = method.configure(base, {key: value})
        assert type(flatten(config)[key]) is type(flatten(base)[key])
        assert "NaN" not in config.to_json() and "Infinity" not in config.to_json()
