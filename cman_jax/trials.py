"""The single run that CMAN's experiments repeat."""

from pathlib import Path

from ml_collections import ConfigDict

from anomaly_jax.experiments.plan import Result
from anomaly_jax.experiments.results import result_of
from cman_jax.api import COMMANDS

TERMS = "image_auroc", "frame_auroc", "reconstruction_auroc", "density_auroc"
"""The metrics of the score, on images or on video, and of its two terms."""
_PAPER = 99.8, 99.9, 97.7, 97.1, 96.7, 97.4, 99.6, 98.5, 95.9, 98.3
MNIST = {str(digit): (auroc,) for digit, auroc in enumerate(_PAPER)}
"""The paper's AUROC with each digit as the normal one, under protocol 2."""


def cman(config: ConfigDict, data: str | None, workdir: Path) -> Result:
    """What the command line does with this config, on images or on video."""
    return result_of(COMMANDS.train(config, {}, data, workdir, False))
