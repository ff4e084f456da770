"""CMAN's Fig. 8a: training in one step against two."""

from anomaly_jax.experiments.plan import Experiment, Variant
from cman_jax.trials import MNIST, TERMS, cman


def get_config() -> Experiment:
    variants = [Variant("two steps", paper=MNIST), Variant("one step", {"schedule": "one_step"})]
    return Experiment("One step or two", "cman_mnist", cman, variants, TERMS)
