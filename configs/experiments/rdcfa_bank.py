"""RD-CFA's Table 5. The paper's figures are for all 15 classes of MVTec AD."""

from anomaly_jax.experiments.plan import Experiment, Variant
from rdcfa_jax.trials import rd_cfa


def get_config() -> Experiment:
    variants = [
        Variant("neither", {"bank.extra_features": False, "bank.update": False}, {"all": (82.5, 85.5)}),
        Variant("extra features", {"bank.update": False}, {"all": (86.7, 92.1)}),
        Variant("bank update", {"bank.extra_features": False}, {"all": (96.4, 95.3)}),
        Variant("both", paper={"all": (96.9, 97.1)}),
    ]
    return Experiment(
        "Extra features and the bank's update", "mvtec", rd_cfa, variants, ("image_auroc", "pixel_auroc")
    )
