"""The paper's cosine, its code's dot product, and the centred cosine that the configs use."""

from anomaly_jax.experiments.plan import Experiment, Variant
from cman_jax.trials import MNIST, TERMS, cman


def get_config() -> Experiment:
    plain = {"memory.temperature": 1, "memory.start": "uniform"}
    variants = [
        Variant("centred cosine"),
        Variant("cosine", plain | {"memory.addressing": "cosine"}, MNIST),
        Variant("dot product", plain | {"memory.addressing": "dot"}),
    ]
    return Experiment("Addressing the memory", "cman_mnist", cman, variants, TERMS)
