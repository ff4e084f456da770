"""CMAN's Fig. 8b: the memory's threshold λ. The paper's six values, MNIST's own, and two above 1/N."""

from anomaly_jax.experiments.plan import Experiment, Variant
from cman_jax.trials import TERMS, cman


def get_config() -> Experiment:
    values = 0.0005, 0.001, 0.0015, 0.002, 0.0025, 0.003, 0.005, 0.02, 0.05
    variants = [Variant(f"lambda={x}", {"memory.threshold": x}) for x in values]
    return Experiment("The memory's threshold", "cman_mnist", cman, variants, TERMS)
