"""RD-VAE's clusters of MNIST's test digits, with and without the repulsion of eq. 5."""

from anomaly_jax.experiments.plan import Experiment, Variant
from rdcfa_jax.trials import ACCURACY, rd_vae


def get_config() -> Experiment:
    variants = [Variant("RD-VAE"), Variant("no repulsion", {"loss.alpha_dr": 0})]
    return Experiment("RD-VAE's latent space", "rd_vae", rd_vae, variants, [ACCURACY], plot="latents")
