"""RD-CFA's Tables 1 to 4: each class, beside multi-class CFA. For BTAD, add --config btad."""

from anomaly_jax.experiments.plan import Experiment, Variant
from rdcfa_jax.trials import rd_cfa

# Image and pixel AUROC of RD-CFA, and then of CFA.
PAPER = {
    "bottle": (98.3, 98.4, 87.9, 89.8),
    "cable": (95.9, 96.9, 76.0, 86.8),
    "capsule": (92.6, 98.6, 75.9, 91.2),
    "carpet": (98.2, 97.7, 84.1, 93.0),
    "grid": (97.4, 94.3, 78.3, 88.5),
    "hazelnut": (97.5, 98.9, 81.4, 86.6),
    "leather": (100.0, 99.0, 92.1, 93.3),
    "metal_nut": (99.2, 96.8, 88.6, 90.5),
    "pill": (95.6, 98.4, 72.9, 88.5),
    "screw": (93.5, 97.1, 77.0, 87.2),
    "tile": (98.2, 94.7, 90.4, 89.6),
    "toothbrush": (93.2, 98.7, 73.8, 93.7),
    "transistor": (98.0, 96.5, 78.5, 86.9),
    "wood": (99.6, 95.1, 93.0, 80.6),
    "zipper": (97.0, 94.9, 86.1, 92.2),
    "01": (94.3, 98.9, 69.7, 92.0),
    "02": (88.6, 97.9, 74.6, 92.1),
    "03": (98.8, 99.1, 70.0, 92.7),
}


def get_config() -> Experiment:
    cfa = {"discriminator.enabled": False}
    cfa |= {"bank.extra_features": False, "bank.update": False, "bank.per_class": False}
    variants = [
        Variant("RD-CFA", paper={name: row[:2] for name, row in PAPER.items()}),
        Variant("CFA", cfa, paper={name: row[2:] for name, row in PAPER.items()}),
    ]
    return Experiment(
        "RD-CFA and multi-class CFA", "mvtec", rd_cfa, variants, ("image_auroc", "pixel_auroc"), by_class=True
    )
