import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anomaly_jax.data.public.one_class_benchmarks import OneClassBenchmark, read_one_class_benchmark
from anomaly_jax.errors import UserError
from tests.support import ROOT, save, write_idx


def write_mnist(root, name="{split}-{kind}-idx{axes}-ubyte.gz"):
    images = np.arange(24).reshape(4, 2, 3)
    for split in ("train", "t10k"):
        write_idx(root / name.format(split=split, kind="images", axes=3), images)
        write_idx(root / name.format(split=split, kind="labels", axes=1), np.array([7, 2, 7, 7]))
    return images


@pytest.mark.parametrize("name", ["{split}-{kind}-idx{axes}-ubyte.gz", "{split}-{kind}.idx{axes}-ubyte"])
def test_idx_files_packed_or_not(tmp_path, name):
    images = write_mnist(tmp_path, name)
    data = read_one_class_benchmark(tmp_path)
    assert list(data.train) == ["2", "7"]
    np.testing.assert_array_equal(data.test["7"], images[[0, 2, 3]])


@given(st.data())
def test_a_damaged_idx_file_is_named(tmp_path_factory, data):
    root = tmp_path_factory.mktemp("idx")
    write_mnist(root, "{split}-{kind}-idx{axes}-ubyte" + data.draw(st.sampled_from(["", ".gz"])))
    path = data.draw(st.sampled_from(sorted(root.iterdir())))
    whole = path.read_bytes()
    path.write_bytes(
        data.draw(st.sampled_from([whole[: data.draw(st.integers(0, len(whole) - 1))], b"x" + whole]))
    )
    with pytest.raises(UserError, match=path.name):
        read_one_class_benchmark(root)


def test_cifar_records_are_planes(tmp_path):
    record = np.concatenate([[3], np.repeat([10, 20, 30], 1024)]).astype(np.uint8)
    record[1 + 32 * 2 + 5] = 99
    for name in ("test_batch", *(f"data_batch_{i}" for i in range(1, 6))):
        record.tofile(tmp_path / f"{name}.bin")
    data = read_one_class_benchmark(tmp_path)
    assert len(data.train["cat"]) == 5 and data.test["cat"][0][2, 5].tolist() == [99, 20, 30]
    record[:-1].tofile(tmp_path / "data_batch_4.bin")
    with pytest.raises(UserError, match="data_batch_4"):
        read_one_class_benchmark(tmp_path)


def test_coil_is_told_from_a_users_own_folder(tmp_path):
    for name in ("obj10__0", "obj2__0", "obj2__5"):
        save(tmp_path / f"{name}.png")
    assert {name: len(images) for name, images in read_one_class_benchmark(tmp_path).train.items()} == {
        "obj2": 2,
        "obj10": 1,
    }
    save(tmp_path / "part.png")
    assert read_one_class_benchmark(tmp_path) is None


@pytest.mark.parametrize(
    ("protocol", "official", "counts"), [(2, True, (10, 3, 6)), (1, True, (8, 2, 2)), (2, False, (8, 2, 2))]
)
def test_the_protocols(protocol, official, counts):
    train, test = (
        {name: [f"{name}{split}{i}" for i in range(n)] for name in "abc"}
        for split, n in (("-", 10), ("+", 3))
    )
    data = OneClassBenchmark(train, test if official else {}).one_class("b", protocol, seed=0)
    learnt, good, bad = (
        {s.image for s in part if s.anomalous == kind}
        for part, kind in ((data.train, False), (data.test, False), (data.test, True))
    )
    assert (len(learnt), len(good), len(bad)) == counts and not learnt & good
    assert {name[0] for name in learnt | good} == {"b"} and "b" not in {name[0] for name in bad}


def test_the_real_mnist():
    if not (data := read_one_class_benchmark(ROOT.parent / "shared/data/mnist")):
        pytest.skip("needs MNIST")
    assert (len(data.train["1"]), len(data.test["1"]), data.train["1"][0].shape) == (6742, 1135, (28, 28))
