"""RD-CFA's Table 6. The paper's figures are for all 15 classes of MVTec AD."""

from anomaly_jax.experiments.plan import Experiment, Variant
from rdcfa_jax.trials import rd_cfa


def get_config() -> Experiment:
    variants = [
        Variant("without", {"loss.dissimilarity": False}, {"all": (96.9, 96.8)}),
        Variant("with", paper={"all": (96.9, 97.1)}),
    ]
    return Experiment("The dissimilarity matrix", "mvtec", rd_cfa, variants, ("image_auroc", "pixel_auroc"))
