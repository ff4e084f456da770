"""The single runs that make up RD-CFA's experiments."""

from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.config import check_settings, load_config
from anomaly_jax.data.dataset import Sample, by_class
from anomaly_jax.data.images import ImageSource, read_image
from anomaly_jax.data.sources import named_data, read_benchmark, read_dataset
from anomaly_jax.errors import UserError
from anomaly_jax.experiments.plan import Result
from anomaly_jax.experiments.results import result_of
from anomaly_jax.training.workdir import CHECKPOINTS
from rdcfa_jax.api import run_training
from rdcfa_jax.learned import stagewise
from rdcfa_jax.learned.state import Params
from rdcfa_jax.model import Model
from rdcfa_jax.settings import SCHEMA
from rdcfa_jax.vae import fit_vae

ACCURACY = "nearest_mean_accuracy"
_IMAGES, _POINTS = 10, 300
"""Of each class: the images whose patches are looked at, and the points that are kept for the plot."""


def latent_space(points: Mapping[str, np.ndarray], class_means: Mapping[str, np.ndarray]) -> Result:
    """The share of each class's points that lie nearest to its own mean, and some of them to plot."""
    means, classes, latents = np.stack(list(class_means.values())), {}, {}
    for name, own in points.items():
        nearest = ((own[:, None] - means) ** 2).sum(axis=-1).argmin(axis=1)
        classes[name] = {ACCURACY: float(np.mean(nearest == list(class_means).index(name)))}
        some = np.random.default_rng(0).permutation(own)[:_POINTS].astype(np.float64)
        latents[name] = {"mean": class_means[name].tolist(), "points": some.round(3).tolist()}
    accuracy = float(np.mean([row[ACCURACY] for row in classes.values()]))
    return {"mean": {ACCURACY: accuracy}, "classes": classes, "latents": latents}


def _patch_latents(model: Model, params: Params, samples: list[Sample]) -> np.ndarray:
    """The latent mean μ of every patch of these images."""
    layer = stagewise.q_after_phi(params)
    origin = jnp.zeros(len(layer["kernel"]))
    resized = (model.input_spec.cut(read_image(sample.image))[0] for sample in samples)
    means = []
    for features in model.extractor(resized):
        inputs = stagewise.with_coordinates(features.grids)
        means.append(stagewise.patch_gaussians(layer, inputs, origin, "float32").mean)
    return np.concatenate(means)


def rd_cfa(config: ConfigDict, data: str | None, workdir: Path) -> Result:
    """Trains and tests RD-CFA. With a discriminator, it also measures the latents of good test images."""
    config = SCHEMA.configure(config, {})
    dataset = read_dataset(data or named_data(config.dataset))
    model, evaluation = run_training(config, dataset, workdir, overwrite=False)
    result = result_of(evaluation)
    if config.descriptor.fit != "gradient" or not config.discriminator.enabled:
        return result
    good = by_class([s for s in dataset.test if not s.anomalous and s.class_name in model.classes])
    assert model.state.head is not None  # a descriptor that is fitted by gradient has one
    params = model.state.head.params
    points = {name: _patch_latents(model, params, samples[:_IMAGES]) for name, samples in good.items()}
    space = latent_space(points, dict(zip(model.classes, np.asarray(params["class_means"]), strict=True)))
    classes = {name: row | space["classes"].get(name, {}) for name, row in result["classes"].items()}
    return result | space | {"mean": result["mean"] | space["mean"], "classes": classes}


def _rows(images: list[ImageSource]) -> np.ndarray:
    return np.stack([read_image(image).ravel() for image in images]) / np.float32(255)


def rd_vae(config: ConfigDict, data: str | None, workdir: Path) -> Result:
    """Trains on every class of a benchmark, and measures the latent codes of the test images."""
    check_settings(config, load_config("rd_vae"), {}, ("hidden", "latent", "rho", "batch_size"))
    labelled = read_benchmark(data or named_data(config.dataset))
    if not (labelled and labelled.test):
        raise UserError("RD-VAE needs a benchmark with classes and a test split, such as MNIST")
    x = _rows([image for images in labelled.train.values() for image in images])
    labels = np.repeat(np.arange(len(labelled.train)), [len(images) for images in labelled.train.values()])
    model, params = fit_vae(config, x, labels, workdir / CHECKPOINTS)
    points = {
        name: np.asarray(model.apply(params, _rows(images))[1]) for name, images in labelled.test.items()
    }
    return latent_space(points, dict(zip(labelled.train, params["params"]["class_means"], strict=True)))
