"""Data that tensorflow-datasets has really prepared."""

import json

import numpy as np
import pytest
import tensorflow_datasets as tfds
from tensorboardX import RecordWriter

from anomaly_jax.data.images import read_image
from anomaly_jax.data.mvtec_builder import MvtecAd
from anomaly_jax.data.public.tfds_records import read_records
from anomaly_jax.data.sources import read_benchmark, read_dataset
from anomaly_jax.errors import UserError
from tests.support import RECIPES, metrics_in, save


@pytest.fixture(scope="module", autouse=True)
def data_dir(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tfds.core.constants, "DATA_DIR", str(folder := tmp_path_factory.mktemp("tfds")))
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        yield folder


@pytest.fixture(scope="module")
def products(parts_folder, tmp_path_factory, data_dir):
    source = tmp_path_factory.mktemp("source")
    (source / "screw").symlink_to(parts_folder / "gear")
    (source / "tile").symlink_to(parts_folder / "plate")
    builder = MvtecAd(source, data_dir=data_dir)
    builder.download_and_prepare()
    return source, builder


def prepare(name, labels, parts, folder):
    paths = [str(save(folder / f"{i}.png", sample.image[::8, ::8])) for i, sample in enumerate(parts.train)]
    features = {"photo": tfds.features.Image(), "kind": tfds.features.ClassLabel(names=labels)}
    rows = [(i, {"photo": path, "kind": i // 24}) for i, path in enumerate(paths)]

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples(False), "test": self._generate_examples(True)}

        def _generate_examples(self, testing):
            return (row for row in rows if (row[0] % 4 == 0) == testing)

    Builder.name = name
    builder = Builder(file_format="array_record")
    builder.download_and_prepare()
    return builder


def test_the_builder_keeps_every_pixel_label_and_mask(products):
    source, builder = products
    folders, prepared = read_dataset(source), read_dataset("tfds:mvtec_ad")
    assert prepared.describe() == folders.describe()
    for a, b in zip(folders.train + folders.test, prepared.train + prepared.test, strict=True):
        np.testing.assert_array_equal(read_image(a.image), read_image(b.image))
        assert a.masks == b.masks == () or np.array_equal(a.read_mask(), b.read_mask())
    record = builder.as_data_source("test")[0]
    assert record["image"].shape == (256, 256, 3) and record["file"].startswith(b"screw/test/")


@pytest.mark.parametrize("name", ["published_run", "pixel_run"])
def test_either_method_trains_on_it(name, products, tmp_path):
    assert RECIPES[name].main(RECIPES[name].training("tfds:mvtec_ad", tmp_path)) == 0
    results = metrics_in(tmp_path)
    assert list(results["classes"]) == ["screw", "tile"] and results["mean"]["pixel_auroc"] > 0.7


def test_classes_are_products_or_a_benchmark(parts, tmp_path):
    builder = prepare("shapes", ["../gear", "plate"], parts, tmp_path)
    assert read_dataset(f"tfds:{builder.data_dir}").describe()[1].startswith("plate: 18 good images")
    assert len(read_benchmark("tfds:shapes").one_class("_._gear", 2, 0).test) == 12


@pytest.mark.parametrize("labels", [["ok", "scratched"], ["cap", "defective"]])
def test_images_that_are_labelled_as_defects_are_never_learnt(labels, parts, tmp_path):
    prepare(labels[0], labels, parts, tmp_path)
    data = read_dataset(f"tfds:{labels[0]}")
    assert read_benchmark(f"tfds:{labels[0]}") is None
    assert (len(data.train), sum(sample.anomalous for sample in data.test)) == (18, 24)


def test_the_default_file_format_needs_no_tensorflow(parts, tmp_path):
    builder = prepare("converted", ["gear", "plate"], parts, tmp_path)
    expected = [read_image(sample.image) for sample in read_dataset("tfds:converted").train]
    for path in list(builder.data_path.glob("*.array_record-*")):
        writer = RecordWriter(str(path).replace("array_record", "tfrecord"))
        for record in read_records([path]):
            writer.write(record())
        writer.close()
        path.unlink()
    info = builder.data_path / "dataset_info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"fileFormat": "tfrecord"}))
    np.testing.assert_array_equal(
        [read_image(x.image) for x in read_dataset("tfds:converted").train], expected
    )


@pytest.mark.parametrize("name", ["nothing", "", "a b/c:d"])
def test_an_unknown_name_gets_one_line(name):
    with pytest.raises(UserError, match="no such prepared data set"):
        read_dataset(f"tfds:{name}")
