"""CMAN's Fig. 7: the ROC curves of the reconstruction, the density and their sum."""

from anomaly_jax.experiments.plan import Experiment, Variant
from cman_jax.trials import MNIST, TERMS, cman


def get_config() -> Experiment:
    return Experiment(
        "The three scores", "cman_mnist", cman, [Variant("CMAN", paper=MNIST)], TERMS, plot="roc"
    )
