"""CMAN with and without its memory. Without it, CMAN is LSA, and all its epochs go to the first step."""

from anomaly_jax.experiments.plan import Experiment, Variant
from cman_jax.trials import MNIST, TERMS, cman


def get_config() -> Experiment:
    variants = [
        Variant("with", paper=MNIST),
        Variant("without", {"memory.enabled": False}),
    ]
    return Experiment("The memory", "cman_mnist", cman, variants, TERMS)
