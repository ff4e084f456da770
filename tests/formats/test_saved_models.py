"""Models in every released format must keep opening, and keep their scores.

A file here describes one model: its manifest, and the name, shape, type, mean and deviation of each
array. The test draws the arrays and writes the folder itself, as docs/model-format.md specifies it.
The expected scores are those of the release that introduced the format. Never change these files.
"""

import hashlib
import json
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

DESCRIPTIONS = sorted(Path(__file__).parent.glob("*/*.json"))


def draw(name, shape, dtype, mean, deviation):
    """NumPy never changes the stream of a RandomState."""
    random = np.random.RandomState(int.from_bytes(hashlib.sha256(name.encode()).digest()[:4], "big"))
    values = np.asarray(mean + np.multiply(deviation, 12**0.5) * (random.random_sample(shape) - 0.5))
    return np.array(np.abs(values) if name.endswith("variance") else values, dtype)


def write_model(description, folder):
    data = save({name: draw(name, *entry) for name, entry in description["arrays"].items()})
    manifest = description["manifest"] | {"arrays_sha256": hashlib.sha256(data).hexdigest()}
    manifest["sha256"] = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    (folder / f"arrays-{manifest['arrays_sha256'][:16]}.safetensors").write_bytes(data)
    (folder / "model.json").write_text(json.dumps(manifest))


def opened(description, folder):
    write_model(description, folder)
    return import_module(f"{description['manifest']['method']}_jax").load(folder)


def verdicts(model):
    random = np.random.RandomState(0)
    pixels = random.randint(0, 256, (2, 8, 12, 3)).astype(np.uint8).repeat(8, 1).repeat(8, 2)
    frames = np.stack([np.roll(pixels[0], time**2 // 4, axis=1) for time in range(10)])
    inputs = {"images": pixels, "frames": frames, "vectors": random.random_sample((2, 6))}[model.unit]
    return [[p.class_name, p.score, p.threshold, float(p.anomaly_map.mean())] for p in model.predict(inputs)]


@pytest.mark.parametrize("path", DESCRIPTIONS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_it_opens_whole_and_scores_as_it_did(path, tmp_path):
    description = json.loads(path.read_text())
    model = opened(description, tmp_path)
    model.calibrate(false_alarm_rate=model.config.false_alarm_rate).save(tmp_path / "again")
    for version in (model, type(model).load(tmp_path / "again")):
        for (name, *numbers), expected in zip(verdicts(version), description["verdicts"], strict=True):
            assert name == expected[0] and numbers == pytest.approx(expected[1:], rel=2e-3)
