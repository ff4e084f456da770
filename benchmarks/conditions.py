"""The default recipe with few images, a trained descriptor, changed images, and many classes.

python -m benchmarks.conditions MVTEC_DIR RUN/model [STUDY ...]

RUN/model is the default recipe trained on MVTEC_DIR.
"""

import sys
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image

import rdcfa_jax
from anomaly_jax.data.dataset import Dataset, by_class
from anomaly_jax.data.images import read_image
from anomaly_jax.data.sources import read_dataset
from anomaly_jax.evaluation.images import evaluate
from benchmarks.timing import Work, measure


def _fit_and_test(data: Dataset, count: int, **changes: object) -> None:
    train = [sample for samples in by_class(data.train).values() for sample in samples[:count]]
    mean = evaluate(rdcfa_jax.fit(Dataset(train), **changes), data.test).mean
    print(
        f"{count} images a class {changes or ''}:",
        *(f"{k} {100 * v:.1f}" for k, v in mean.items()),
        flush=True,
    )


def few(data: Dataset, _: rdcfa_jax.Model) -> None:
    _fit_and_test(data, 8)


def trained(data: Dataset, _: rdcfa_jax.Model) -> None:
    """The same features and map, under the descriptor and bank of the published recipe."""
    _fit_and_test(data, 49, descriptor={"fit": "gradient"}, view={"max_tile": 0}, num_epochs=10)


def _brighter(gain: float, pixels: np.ndarray) -> np.ndarray:
    return np.rint(pixels * gain).clip(0, 255).astype(np.uint8)


def _cropped(pixels: np.ndarray) -> np.ndarray:
    return pixels[len(pixels) // 50 :, pixels.shape[1] // 50 :]


def _shifted(pixels: np.ndarray) -> np.ndarray:
    margins = (len(pixels) // 50, 0), (pixels.shape[1] // 50, 0), (0, 0)
    return np.pad(pixels, margins, "edge")[: len(pixels), : pixels.shape[1]]


def _with_crumb(pixels: np.ndarray) -> np.ndarray:
    pixels = pixels.copy()
    pixels[20:27, 20:27] = 30
    return pixels


def _other_hue(pixels: np.ndarray) -> np.ndarray:
    if pixels.shape[-1] == 1:
        return pixels
    hue, *others = Image.fromarray(pixels).convert("HSV").split()
    return np.asarray(Image.merge("HSV", [hue.point(lambda x: (x + 16) % 256), *others]).convert("RGB"))


def changed(data: Dataset, model: rdcfa_jax.Model) -> None:
    good = [sample.image for sample in data.test if not sample.anomalous]
    changes = {
        "15% darker": partial(_brighter, 0.85),
        "15% brighter": partial(_brighter, 1.15),
        "2% cut off the top and left": _cropped,
        "shifted by 2%, the edge repeated": _shifted,
        "a dark crumb of 7 pixels near a corner": _with_crumb,
        "the hue turned by 22°": _other_hue,
    }
    for name, change in changes.items():
        alarms = [v.class_name for v in model.stream(change(read_image(x)) for x in good) if v.anomalous]
        print(f"{name}: {len(alarms)} alarms in {len(good)}", dict(Counter(alarms)), flush=True)


def foreign(data: Dataset, model: rdcfa_jax.Model) -> None:
    """Each class's good test images, shown to the model without that class."""
    for name, samples in by_class(data.test).items():
        others = replace(model, classes={k: v for k, v in model.classes.items() if k != name})
        verdicts = others.predict([sample.image for sample in samples if not sample.anomalous][:10])
        lowest = min(verdict.score for verdict in verdicts)
        alarms = sum(verdict.anomalous for verdict in verdicts)
        print(f"untrained {name}: {alarms} of {len(verdicts)} anomalous, lowest score {lowest:.2f}")


def classes(data: Dataset, model: rdcfa_jax.Model) -> None:
    image = read_image(data.test[0].image)
    many = replace(model, classes={f"{k} {i}": v for k, v in model.classes.items() for i in range(10)})
    # Taking turns, both meet the same state of the machine.
    turns = [
        [measure(Work(partial(m.predict, [image]), 1, 3, 1)).seconds for m in (model, many)] for _ in range(5)
    ]
    for m, seconds in zip((model, many), np.median(turns, axis=0), strict=True):
        print(f"{len(m.classes)} classes: {1000 * seconds:.0f} ms an image")


if __name__ == "__main__":
    studies = {study.__name__: study for study in (few, trained, changed, foreign, classes)}
    dataset, default = read_dataset(sys.argv[1]), rdcfa_jax.load(sys.argv[2])
    for study in sys.argv[3:] or studies:
        studies[study](dataset, default)
