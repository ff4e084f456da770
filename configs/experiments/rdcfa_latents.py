"""Where RD-CFA's discriminator puts the patches of good test images."""

from anomaly_jax.experiments.plan import Experiment, Variant
from rdcfa_jax.trials import ACCURACY, rd_cfa


def get_config() -> Experiment:
    title = "The discriminator's latent space"
    variants = [Variant("RD-CFA"), Variant("no extra features", {"bank.extra_features": False})]
    return Experiment(title, "mvtec", rd_cfa, variants, [ACCURACY], plot="latents")
