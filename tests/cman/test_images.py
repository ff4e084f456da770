import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from tensorboardX.proto.event_pb2 import Event

import cman_jax
from anomaly_jax.data.public.digits import threes
from anomaly_jax.data.public.tfds_records import _tfrecords
from anomaly_jax.data.vector_cache import VectorCache
from cman_jax.images import inputs
from tests.support import FEATURES, PIXELS, flags, images_of, metrics_in, rows_in, save, write_idx


@pytest.fixture(scope="module")
def digits():
    return threes()


@pytest.fixture(scope="module")
def benchmark(tmp_path_factory):
    """Bars and columns as MNIST's files, with as many of each to train on as the demo has threes."""
    root, random = tmp_path_factory.mktemp("idx"), np.random.default_rng(0)
    for split, count in (("train", 290), ("t10k", 40)):
        labels, images = np.arange(count) % 2, random.integers(0, 40, (count, 16, 16))
        images[np.arange(count), random.integers(4, 12, count)] = 255
        images[labels == 1] = images[labels == 1].swapaxes(1, 2)
        write_idx(root / f"{split}-images-idx3-ubyte.gz", images)
        write_idx(root / f"{split}-labels-idx1-ubyte.gz", labels)
    return root


def test_a_run_reports_both_terms_and_shows_reconstructions(pixel_run):
    mean = metrics_in(pixel_run)["mean"]
    assert mean["image_auroc"] > 0.9 and mean["reconstruction_auroc"] > 0.9 and "density_auroc" in mean
    page = (pixel_run / "report.html").read_text()
    assert "Reconstruction" in page and "look least normal" in page and "Nearest good example" in page


def test_a_prediction_has_its_terms_its_reconstruction_and_a_map_of_the_error(pixel_run, digits):
    image = np.array(Image.fromarray(digits.train[0].image).resize((48, 32), Image.Resampling.BICUBIC))
    spotted = image.copy()
    spotted[6:26, :6] = 255
    good, bad = cman_jax.load(pixel_run / "model").predict([image, spotted])
    assert not good.anomalous and bad.anomalous and not good.mask.any()
    assert bad.score == pytest.approx(bad.terms["reconstruction"] + bad.terms["density"])
    assert bad.reconstruction.shape == (16, 16, 1) and bad.reconstruction[6:10, 0].max() < 0.5
    assert bad.anomaly_map.shape == (32, 48) and bad.mask[16, 2] and not bad.mask[16, 40]


def test_the_default_pools_classes_and_tells_other_things_from_them(feature_run, parts, digits):
    model, results = cman_jax.load(feature_run / "model"), metrics_in(feature_run)
    assert list(model.classes) == ["all"] and list(results["classes"]) == ["gear", "plate"]
    assert results["mean"]["image_auroc"] > 0.9 and results["mean"]["pixel_auroc"] > 0.75
    assert all(verdict.anomalous for verdict in model.predict(images_of(digits.test)[:5]))
    assert sum(verdict.anomalous for verdict in model.predict(images_of(parts.test))) <= 2


def test_cached_features_give_the_same_verdict_without_the_backbone(
    feature_run, parts, tmp_path, monkeypatch
):
    model, image = replace(cman_jax.load(feature_run / "model"), cache=tmp_path), parts.test[-1].image
    [fresh] = model.predict([image])
    with monkeypatch.context() as patch:
        patch.setattr(inputs, "_embed", None)
        [cached] = model.predict([image])
    assert cached.score == fresh.score
    np.testing.assert_array_equal(cached.anomaly_map, fresh.anomaly_map)


def test_the_cache_misses_once_the_pixels_or_the_recipe_change(tmp_path):
    pixels, cache, other = np.zeros((2, 3)), VectorCache(tmp_path, b"one"), VectorCache(tmp_path, b"two")
    cache.put([cache.key(pixels)], np.ones((1, 4)))
    found = cache.get([cache.key(pixels), cache.key(pixels + 1), cache.key(pixels.T), other.key(pixels)])
    assert found[0].tolist() == [1] * 4 and found[1:] == [None] * 3


def test_predict_and_calibrate_from_the_command_line(cli, pixel_run, digits, tmp_path):
    paths = [
        save(tmp_path / f"{kind}.png", images_of(digits.test, anomalous=kind)[0]) for kind in (False, True)
    ]
    (tmp_path / "empty.png").touch()
    assert cli("calibrate", "--model", pixel_run / "model", "--threshold", 1.5, "--out", tmp_path / "m") == (
        0,
        [],
    )
    status, errors = cli(
        "predict", "--model", tmp_path / "m", "--out", tmp_path, tmp_path / "empty.png", *paths
    )
    assert status == 1 and len(errors) == 1 and "empty.png" in errors[0]
    rows = rows_in(tmp_path)
    assert [(row["anomalous"], row["threshold"]) for row in rows] == [("false", "1.5"), ("true", "1.5")]
    assert float(rows[1]["score"]) == pytest.approx(
        float(rows[1]["reconstruction"]) + float(rows[1]["density"])
    )


def test_a_benchmark_trains_each_class_and_resumes(cli, benchmark, tmp_path):
    command = "--config", "cman_demo", "--data", benchmark, "--workdir", tmp_path, *flags(PIXELS)
    assert cli(*command, "--config.normal_classes=1") == (0, [])
    first = (tmp_path / "1/model/model.json").stat().st_mtime_ns
    assert cli(*command) == (0, [])
    assert (tmp_path / "1/model/model.json").stat().st_mtime_ns == first
    results = metrics_in(tmp_path)
    assert list(results["classes"]) == ["0", "1"] and results["mean"]["image_auroc"] > 0.95
    assert "40 epochs" in (page := (tmp_path / "report.html").read_text()) and "0/report.html" in page
    assert cli("evaluate", "--model", tmp_path / "1/model", "--data", benchmark, "--out", tmp_path / "e") == (
        0,
        [],
    )
    assert metrics_in(tmp_path / "e")["mean"] == results["classes"]["1"]
    assert "classes are 0, 1" in cli(*command, "--config.normal_classes=7")[1][0]
    with pytest.raises(cman_jax.UserError, match="must name one of 0, 1"):
        cman_jax.fit(benchmark, config="cman_demo")


def test_a_benchmark_leaves_another_runs_results_alone(cli, benchmark, pixel_run):
    assert "another model" in cli("--config", "cman_demo", "--data", benchmark, "--workdir", pixel_run)[1][0]


@pytest.mark.slow
def test_the_default_reports_its_baselines_on_a_benchmark(cli, benchmark, tmp_path):
    changes = flags(FEATURES | {"normal_classes": 0})
    assert cli("--data", benchmark, "--workdir", tmp_path, *changes) == (0, [])
    mean = metrics_in(tmp_path)["mean"]
    assert min(mean[f"{name}_auroc"] for name in ("image", "nearest_neighbour", "gaussian")) > 0.95


def test_test_labels_change_nothing_in_the_model(pixel_run, digits, tmp_path):
    flipped = replace(
        digits, test=[replace(sample, anomalous=not sample.anomalous) for sample in digits.test]
    )
    cman_jax.fit(flipped, config="cman_demo", workdir=tmp_path, **PIXELS)
    first, second = (json.loads((run / "model/model.json").read_text()) for run in (pixel_run, tmp_path))
    assert first == second


def test_each_command_line_refuses_the_others_model(cli, published_run, tmp_path):
    assert (
        "model of rdcfa"
        in cli("predict", "--model", published_run / "model", "--out", tmp_path, "a.png")[1][0]
    )
    assert "'rdcfa', not 'cman'" in cli("--config", "demo")[1][0]


def test_tensorboard_gets_each_epochs_terms(cli, tmp_path):
    assert cli("--config", "cman_demo", "--workdir", tmp_path, "--tensorboard", *flags(PIXELS)) == (0, [])
    [file] = (tmp_path / "tensorboard").iterdir()
    events = [Event.FromString(record()) for record in _tfrecords(file)]
    curve = [
        (e.step, x.simple_value) for e in events for x in e.summary.value if x.tag == "train/reconstruction"
    ]
    assert [step for step, _ in curve] == list(range(1, 41)) and curve[-1][1] < curve[0][1] / 2
