"""A whole run on video: train or resume, calibrate, save, evaluate and report."""

from functools import partial
from pathlib import Path

from ml_collections import ConfigDict

from anomaly_jax.data.video.footage import Footage
from anomaly_jax.data.video.footage_stats import footage_stats
from anomaly_jax.evaluation.images import Evaluation
from anomaly_jax.evaluation.videos import evaluate
from anomaly_jax.training.run import Outcome, fingerprint, model_of, write_results
from cman_jax.video.model import VideoModel
from cman_jax.video.training import train


def run_video(config: ConfigDict, footage: Footage, workdir: Path | None, overwrite: bool) -> Outcome:
    """With a workdir, it resumes, and writes the model, its metrics and its report there."""
    surveyed = footage_stats(footage.train)
    run = fingerprint(config, surveyed.digest)
    with model_of(
        VideoModel, partial(train, config, surveyed, footage.name, run), run, workdir, overwrite
    ) as model:
        if workdir is None:
            return Outcome(model, Evaluation())
        result = evaluate(model, footage.test)
        write_results(result, workdir, model)
    return Outcome(model, result)
