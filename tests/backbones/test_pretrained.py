import re
from dataclasses import replace

import huggingface_hub
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from anomaly_jax.backbones import BACKBONES, Backbone, weights_file
from anomaly_jax.errors import UserError

MEAN, DEVIATION = np.array([0.485, 0.456, 0.406], "f4"), np.array([0.229, 0.224, 0.225], "f4")


def features(name, depth, images, dtype="float32"):
    backbone = Backbone(name, depth, dtype)
    return jax.jit(backbone)(backbone.rounded(backbone.pretrained()), images)


def noise(height, width):
    return np.random.default_rng(0).random((2, height, width, 3), "f4")


def to_torch(images):
    return pytest.importorskip("torch").from_numpy((images - MEAN) / DEVIATION).permute(0, 3, 1, 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in BACKBONES if "resnet" in name])
def test_resnet_matches_timm(name):
    timm, images = pytest.importorskip("timm"), noise(224, 160)
    repository = BACKBONES[name].repository.removeprefix("timm/")
    reference = timm.create_model(repository, pretrained=True, features_only=True, out_indices=(1, 2, 3, 4))
    stages, _ = features(name, 4, images)
    for stage, expected in zip(stages, reference.eval()(to_torch(images)), strict=True):
        np.testing.assert_allclose(np.maximum(stage, 0), expected.detach().permute(0, 2, 3, 1), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("size", [(224, 224), (98, 588)])
@pytest.mark.parametrize("name", [name for name in BACKBONES if "dinov2" in name])
def test_dinov2_matches_transformers(name, size):
    transformers, images = pytest.importorskip("transformers"), noise(*size)
    reference = (
        transformers.AutoModel.from_pretrained(BACKBONES[name].repository).eval().requires_grad_(False)
    )
    expected = reference(to_torch(images), output_hidden_states=True)
    grids, embedding = features(name, 12, images)
    np.testing.assert_allclose(embedding, expected.pooler_output, atol=1e-4)

    def patches(output):
        tokens = np.stack(output.hidden_states[1:])[:, :, 1 + BACKBONES[name].network.registers :]
        return jax.nn.standardize(tokens.reshape(np.shape(grids)))

    tolerance = 1e-4
    if name == "dinov2_base":
        # It has a few tokens of huge norm, where the reference's own float32 is up to 1e-3 from its float64.
        exact = reference.double()(to_torch(images).double(), output_hidden_states=True)
        tolerance += 2 * np.abs(patches(exact) - patches(expected)).max().item()
    errors = np.abs(jax.nn.standardize(np.stack(grids)) - patches(expected))
    assert errors.max() < tolerance and (errors < 1e-4).mean() > 0.999


@pytest.mark.parametrize(("name", "side"), [("resnet18", 64), ("dinov2_small_registers", 56)])
def test_bfloat16_stays_near_float32(name, side):
    exact, rounded = (
        features(name, 3, noise(side, 2 * side), dtype)[0][-1] for dtype in ("float32", "bfloat16")
    )
    assert 0 < np.linalg.norm(exact - rounded) < 0.02 * np.linalg.norm(exact)


@pytest.mark.parametrize("place", ["", "resnet18.a1_in1k"])
def test_weights_from_a_folder(tmp_path, place):
    (tmp_path / place).mkdir(exist_ok=True)
    (tmp_path / place / "model.safetensors").symlink_to(weights_file("resnet18"))
    local, hub = (Backbone("resnet18", 1).pretrained(folder) for folder in (str(tmp_path), ""))
    np.testing.assert_array_equal(local["conv1"]["kernel"], hub["conv1"]["kernel"])
    with pytest.raises(UserError, match="of timm/resnet50"):
        Backbone("resnet50", 1).pretrained(str(tmp_path))


def test_missing_or_damaged_weights_are_an_error(tmp_path):
    with pytest.raises(UserError, match="no such file"):
        Backbone("resnet18", 1).pretrained(str(tmp_path))
    (tmp_path / "model.safetensors").write_text("not found")
    with pytest.raises(UserError, match="damaged"):
        Backbone("resnet18", 1).pretrained(str(tmp_path))


def test_every_backbone_is_pinned():
    for entry in BACKBONES.values():
        assert re.fullmatch("[0-9a-f]{40} [0-9a-f]{64}", f"{entry.revision} {entry.sha256}")


@pytest.mark.slow
@pytest.mark.parametrize("name", BACKBONES)
def test_the_hub_has_the_pinned_weights(name):
    assert weights_file(name).is_file()


def test_other_weights_are_refused_in_the_cache_but_taken_from_a_folder(tmp_path, monkeypatch):
    entry, state = BACKBONES["resnet18_v1"], load_file(weights_file("resnet18_v1"))
    folder = tmp_path / f"models--{entry.repository.replace('/', '--')}" / "snapshots" / entry.revision
    folder.mkdir(parents=True)
    save_file(state | {"conv1.weight": 0 * state["conv1.weight"]}, folder / "model.safetensors")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=rf"model\.safetensors: .* wrong checksum .*{entry.sha256}"):
        Backbone("resnet18_v1", 1).pretrained()
    assert not Backbone("resnet18_v1", 1).pretrained(str(folder))["conv1"]["kernel"].any()


def test_a_timeout_that_means_never_still_fits_a_socket(monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    assert weights_file("resnet18").exists() and 1000 * constants.HF_HUB_ETAG_TIMEOUT < 2**31


def test_a_transformer_sees_all_of_an_image_that_its_patches_do_not_divide():
    images = np.full((2, 64, 80, 3), 0.5, "f4")
    images[1, -2:, -2:] = 1
    [grid], _ = features("dinov2_small_registers", 1, images)
    change = np.linalg.norm(grid[1] - grid[0], axis=-1)
    assert change.shape == (5, 6) and change.argmax() == change.size - 1


def test_a_new_entry_brings_its_own_normalisation(monkeypatch):
    unnormalised = replace(BACKBONES["resnet18"], mean=(0, 0, 0), deviation=(1, 1, 1))
    monkeypatch.setitem(BACKBONES, "new", unnormalised)
    images = noise(16, 16)
    [grid], _ = features("new", 1, (images - MEAN) / DEVIATION)
    [expected], _ = features("resnet18", 1, images)
    np.testing.assert_allclose(grid, expected, atol=1e-4)
