"""RD-VAE on MNIST. The paper gives no sizes, so these are small ones that work.

python -m anomaly_jax.experiments rd_vae [--data DIR]
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict(dict(method="rdvae", dataset="mnist", seed=0, hidden=256, latent=16))
    config.loss = dict(rho=50.0, alpha_kl=1.0, alpha_dr=1.0)
    config.update(num_epochs=10, batch_size=128, learning_rate=2e-3)
    return config
