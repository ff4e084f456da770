import json
import sys
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import cman_jax
import rdcfa_jax
from anomaly_jax.config import load_config
from anomaly_jax.data.images import resize_image
from anomaly_jax.export import model as exporting
from rdcfa_jax.main import main
from tests.support import SMALL_DEFAULT, command_runner, images_of, python


def in_float32(model):
    return replace(model, config=load_config(model.config, {"precision": "float32"}))


def deviation(model, file, images, maps=True):
    """The largest of a score. Verdicts may differ only within the tolerance of the threshold."""
    session, worst = onnxruntime.InferenceSession(file), 0
    names = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    for image, verdict in zip(images, in_float32(model).stream(images), strict=True):
        score, threshold, anomalous, index, values = session.run(None, {"image": image})
        worst = max(worst, abs(score / verdict.score - 1))
        assert (names[index], threshold) == (verdict.class_name, np.float32(verdict.threshold))
        assert anomalous == (score > threshold)
        assert anomalous == verdict.anomalous or abs(score / threshold - 1) < exporting.TOLERANCE
        if maps:
            np.testing.assert_allclose(values, verdict.anomaly_map, atol=0.01 * verdict.anomaly_map.max())
    return worst


def test_the_file_gives_the_models_verdicts_from_raw_pixels(recipe, image_run, image_model, parts, tmp_path):
    command = "export", "--model", image_run / "model", "--out", tmp_path / "m.onnx", "--size", "301x210"
    assert recipe.main(command) == 0
    images = [np.asarray(Image.fromarray(sample.image).resize((301, 210))) for sample in parts.test[::3]]
    assert deviation(image_model, tmp_path / "m.onnx", images) < 0.002


@pytest.mark.parametrize(
    ("old", "new"), [((512, 512), (224, 224)), ((210, 301), (448, 336)), ((900, 1600), (28, 28))]
)
def test_scaling_gives_pillows_bytes(old, new):
    pixels = np.random.default_rng(0).integers(100, 104, (*old, 3), np.uint8)
    pixels[: old[0] // 2] *= 83
    scaled = exporting._resize_image(pixels, *new, None)
    np.testing.assert_array_equal(np.rint(255 * scaled), np.rint(255 * resize_image(pixels, *new)))


def test_it_runs_without_jax_at_the_size_of_the_training_images(pixel_run, tmp_path):
    cman_jax.load(pixel_run / "model").export(tmp_path / "m.onnx", grey=True)
    code = (
        "import sys; sys.modules['jax'] = None; import numpy, onnxruntime\n"
        "session = onnxruntime.InferenceSession(sys.argv[1])\n"
        "print(session.run(['anomalous'], {'image': numpy.full((8, 8, 1), 255, 'u1')})[0])"
    )
    assert python("-c", code, tmp_path / "m.onnx") == "True\n"


@pytest.mark.slow
def test_tiles_an_ignore_mask_and_twelve_bits(parts, tmp_path):
    def strip(image):
        return np.tile(image[..., :1], (1, 2, 1)).astype(np.uint16) * 16

    changes = SMALL_DEFAULT | {"view.max_tile": 256, "view.jitter": 0}
    Image.fromarray(np.tri(64, k=-40, dtype=bool)).save(tmp_path / "mask.png")
    model = rdcfa_jax.fit(
        map(strip, images_of(parts.train)[:4]), ignore_mask=tmp_path / "mask.png", **changes
    )
    model.export(tmp_path / "m.onnx", grey=True)
    assert model.classes["part"].layout.tiles == (1, 2)
    assert deviation(model, tmp_path / "m.onnx", [strip(sample.image) for sample in parts.test[5:8]]) < 0.002


def test_what_cannot_be_exported_is_named(published_run, tmp_path, capsys, monkeypatch):
    cli, model = command_runner(main, capsys), rdcfa_jax.load(published_run / "model")
    command = "export", "--model", published_run / "model", "--out", tmp_path / "m.onnx"
    assert "WIDTHxHEIGHT" in cli(*command, "--size", "640")[1][0]
    assert "160,000,000" in cli(*command, "--size", "99999x99999")[1][0]
    with pytest.raises(rdcfa_jax.UserError, match="min_defect_area"):
        replace(model, config=load_config(model.config, {"min_defect_area": 9})).export(tmp_path / "m.onnx")
    with pytest.raises(rdcfa_jax.UserError, match="--size"):
        replace(model, image_size=None).export(tmp_path / "m.onnx")
    (tmp_path / "m.onnx").write_text("mine")
    assert "--overwrite" in cli(*command)[1][0] and (tmp_path / "m.onnx").read_text() == "mine"
    for name in [name for name in sys.modules if name.startswith("anomaly_jax.export")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "[onnx]" in cli(*command, "--overwrite")[1][0]


def test_a_file_that_scores_otherwise_is_not_written(pixel_run, tmp_path, monkeypatch):
    monkeypatch.setattr(
        exporting, "_resize_image", lambda _, *size, resize=exporting._resize_image: 0 * resize(_, *size)
    )
    with pytest.raises(cman_jax.UserError, match="test pattern"):
        cman_jax.load(pixel_run / "model").export(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
