"""Our recipes, timed through `predict`, which includes scaling and the verdict. In seconds an image."""

import time
from functools import partial
from itertools import cycle

import numpy as np

import rdcfa_jax
from anomaly_jax.config import load_config
from anomaly_jax.data.dataset import Dataset
from anomaly_jax.data.drawn import drawn_parts
from anomaly_jax.data.images import read_image
from anomaly_jax.views import Framing
from benchmarks.timing import EPOCH_IMAGES, median_seconds
from rdcfa_jax.class_fit import Shot, cache_features
from rdcfa_jax.learned.fitting import Trainer


def _fit(config: str, parts: Dataset) -> rdcfa_jax.Model:
    return rdcfa_jax.fit(parts, config=config, num_epochs=0)


def inference(config: str) -> dict[str, float]:
    # Twelve images a class fill a bank to its usual size.
    parts = drawn_parts(train=12, test=4)
    model, images = _fit(config, parts), cycle(sample.image for sample in parts.test)
    return {f"ours, {config}": median_seconds(lambda: model.predict([next(images)]), 40, warm_up=16)}


def epoch() -> dict[str, float]:
    """An epoch with its rebuilding of the bank, and its share of the features, which are computed once."""
    config, parts = load_config("mvtec"), drawn_parts(train=EPOCH_IMAGES // 2, test=0)
    extractor = _fit("mvtec", drawn_parts(train=4, test=0)).extractor
    shots = [Shot(partial(read_image, sample.image), Framing()) for sample in parts.train]
    start = time.perf_counter()
    with cache_features(extractor, shots, None) as store:
        features = time.perf_counter() - start
        trainer = Trainer(config, store, np.split(np.arange(EPOCH_IMAGES), 2))
        state = trainer.initial_state
        seconds = median_seconds(lambda: trainer.loop.run(state, trainer.plan, 1, None), 3, warm_up=1)
    return {"ours, mvtec": (seconds + features / config.num_epochs) / EPOCH_IMAGES}
