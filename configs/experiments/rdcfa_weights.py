"""RD-CFA's grid over ρ, α_kl and α_dr, one at a time from the paper's choice of 10, 0.5 and 0.1."""

from anomaly_jax.experiments.plan import Experiment, Variant
from rdcfa_jax.trials import rd_cfa


def get_config() -> Experiment:
    grid = {"rho": (5, 20, 50), "alpha_kl": (0.1, 0.25, 0.75, 1), "alpha_dr": (0.25, 0.5, 0.75, 1)}
    variants = [Variant("chosen", paper={"all": (96.9, 97.1)})]
    variants += [Variant(f"{key}={x}", {f"loss.{key}": x}) for key, values in grid.items() for x in values]
    return Experiment("The weights of the losses", "mvtec", rd_cfa, variants, ("image_auroc", "pixel_auroc"))
