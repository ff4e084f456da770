"""CMAN with and without its memory. Without it, CMAN is LSA, whose figure the paper quotes."""

from anomaly_jax.experiments.plan import Experiment, Variant
from cman_jax.trials import TERMS, cman


def get_config() -> Experiment:
    variants = [
        Variant("with", paper={"all": (98.1,)}),
        Variant("without", {"memory.enabled": False}, {"all": (97.5,)}),
    ]
    return Experiment("The memory", "cman_mnist", cman, variants, TERMS)
