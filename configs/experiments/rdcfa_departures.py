"""What the published config gains from departing from CFA's code, and what training gives it."""

from anomaly_jax.experiments.plan import Experiment, Variant
from rdcfa_jax.trials import rd_cfa


def get_config() -> Experiment:
    fast = {"descriptor.learning_rate": 1e-3}
    variants = [
        Variant("as configured"),
        Variant("untrained", {"num_epochs": 0}),
        Variant("CFA's rate", fast),
        Variant("CFA's rate, no bank update", fast | {"bank.update": False}),
        Variant("CFA's rows", {"bank.grouping": "position"}),
    ]
    return Experiment("Departures from the paper", "mvtec", rd_cfa, variants, ("image_auroc", "pixel_auroc"))
