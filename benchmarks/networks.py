"""Our networks alone, with the work that the plain PyTorch versions do."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import jax
import numpy as np

import rdcfa_jax
from anomaly_jax.backbones import BACKBONES, Backbone
from anomaly_jax.config import load_config
from anomaly_jax.data.images import read_image
from anomaly_jax.data.public.synthetic import synthetic_parts
from anomaly_jax.data.tiling import TileLayout
from anomaly_jax.parallel import devices
from anomaly_jax.training.loop import Loop, Step
from benchmarks.timing import CMAN_BATCH, EPOCH_IMAGES, Work
from cman_jax.building import build
from cman_jax.fitting import schedule
from cman_jax.network.cman import initial_variables
from cman_jax.network.step import Hyperparameters, compiled_step, initial_state
from cman_jax.scoring import Scorer
from rdcfa_jax.feature_cache import ImageToRead, cache_features, feature_records
from rdcfa_jax.learned.fitting import Trainer

SHAPES = {"cman_mnist": (28, 28, 1), "cman_ped2": (8, 32, 32, 1)}


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _random_parameters(backbone: Backbone, _folder: str = "") -> dict[str, Any]:
    random, side = np.random.default_rng(0), BACKBONES[backbone.name].stride

    def draw(path: tuple[Any, ...], leaf: Any) -> np.ndarray:
        values = random.standard_normal(leaf.shape, np.float32)
        if path[-1].key == "kernel":
            return values * np.float32((leaf.shape[-1] / leaf.size) ** 0.5)
        return np.float32(path[-1].key == "scale") + np.float32(0.02) * values

    shapes = jax.eval_shape(
        backbone.network.init, jax.random.key(0), np.zeros((1, side, side, 3), np.float32)
    )
    return jax.tree.map_with_path(draw, shapes["params"])


@contextmanager
def random_weights() -> Iterator[None]:
    """Backbones of the real shapes, with no download. Their values do not change how long they take."""
    with mock.patch.object(Backbone, "pretrained", _random_parameters):
        yield


def _epochs(loop: Loop, step: Step, start: Any, context: Any, items: int) -> dict[str, Work]:
    """Through the training loop and, on an accelerator, without it: that shows how busy the loop keeps it."""
    state = devices.replicate(start)

    def fed() -> None:
        nonlocal state
        state, _ = loop.epoch(step, state, context, 1)

    if _on_cpu():
        return {"ours": Work(fed, items, 5)}
    seen: list[Any] = []
    state, _ = loop.epoch(lambda *args: seen.append(args[1:]) or step(*args), state, context, 1)
    resident = devices.pmap(lambda *args: args, donate=False)(*seen[0])

    def unfed() -> None:
        nonlocal state
        for _ in range(loop.steps_per_epoch):
            state, _terms = step(state, *resident)
        jax.block_until_ready(state)

    return {"ours": Work(fed, items, 5), "ours, on a batch that is on the device": Work(unfed, items, 5)}


def _samples(name: str) -> np.ndarray:
    count = CMAN_BATCH * (1 if _on_cpu() else 40)
    return np.random.default_rng(0).random((count, *SHAPES[name])).astype(np.float16)


def cman_step(name: str) -> dict[str, Work]:
    """Steps of the first stage."""
    config, x = load_config(name), _samples(name)
    network = build(config, SHAPES[name])
    hyperparameters = Hyperparameters(0, 0.025, 0.1, 0, 0.5, 2e-4, 0, 10**6)
    loop = Loop(lambda indices: (x[indices], indices), len(x), CMAN_BATCH, seed=0)
    step = compiled_step(schedule(config, network)[0].network)
    return _epochs(loop, step, initial_state(network, seed=0), hyperparameters, len(x))


def cman_scoring(name: str) -> dict[str, Work]:
    network, x = build(load_config(name), SHAPES[name]), _samples(name)
    return {"ours": Work(partial(Scorer(network, initial_variables(network, seed=0)), x), len(x))}


@random_weights()
def _untrained(recipe: str, images: int) -> rdcfa_jax.Model:
    return rdcfa_jax.fit(synthetic_parts(images, 0, ["gear"]), config=recipe, num_epochs=0)


def rdcfa_epoch() -> dict[str, Work]:
    """On features that were computed beforehand, once for all epochs."""
    count = EPOCH_IMAGES * (1 if _on_cpu() else 4)
    shots = [
        ImageToRead(partial(read_image, sample.image), TileLayout())
        for sample in synthetic_parts(count // 2, 0).train
    ]
    store = cache_features(feature_records(_untrained("mvtec", 4).extractor, shots), count, None)
    trainer = Trainer(load_config("mvtec"), store, np.split(np.arange(count), 2))
    start = trainer.initial_state
    works = _epochs(trainer.loop, trainer.train_step, jax.device_get(start), trainer.bank(start), count)
    return {label: work._replace(repeats=3, warm_up=1) for label, work in works.items()}


def rdcfa_inference(recipe: str) -> dict[str, Work]:
    """From a batch on the device to its patches' scores; and all of `predict`, on images of 256 pixels."""
    model = _untrained(recipe, 36)
    shape = model.extractor.batch_size, model.input_spec.height, model.input_spec.width, 3
    views = jax.device_put(np.random.default_rng(0).random(shape, np.float32))
    images = [sample.image for sample in synthetic_parts(8 * len(views), 0, ["gear"]).train]

    def call() -> object:
        return devices.map_batched(model.head.scorer("gear"), [x.grids for x in model.extractor(views)])

    return {
        "ours": Work(call, len(views)),
        "ours, all of predict": Work(partial(model.predict, images), len(images), 3),
    }
