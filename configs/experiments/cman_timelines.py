"""CMAN's Fig. 6: the score over time, in some test videos."""

from anomaly_jax.experiments.plan import Experiment, Variant
from cman_jax.trials import cman


def get_config() -> Experiment:
    metrics = "per_video_scaled_auroc", "frame_auroc"
    variants = [Variant("CMAN", paper={"all": (96.2,)})]
    return Experiment("Score over time", "cman_ped2", cman, variants, metrics, plot="timelines")
