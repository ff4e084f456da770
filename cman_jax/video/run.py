"""A whole run on video: train or resume, calibrate, save, evaluate and report."""

import logging
from pathlib import Path

from ml_collections import ConfigDict

from anomaly_jax.evaluation import Evaluation
from anomaly_jax.run import Outcome, fingerprint, portable
from anomaly_jax.video.evaluation import evaluate
from anomaly_jax.video.footage import Footage
from anomaly_jax.video.survey import survey
from anomaly_jax.workdir import MODEL, claim
from cman_jax.video.model import VideoModel
from cman_jax.video.training import train

log = logging.getLogger(__name__)


def run_video(config: ConfigDict, footage: Footage, workdir: Path | None, overwrite: bool) -> Outcome:
    """With a workdir, it resumes, and writes the model, its metrics and its report there."""
    surveyed = survey(footage.train)
    config, run = portable(config), fingerprint(config, surveyed.digest)
    if workdir is None:
        return Outcome(train(config, surveyed, footage.name, run, None), Evaluation())
    with claim(workdir, run, overwrite) as finished:
        if not finished:
            train(config, surveyed, footage.name, run, workdir).save(workdir / MODEL, overwrite=True)
        model = VideoModel.load(workdir / MODEL)
        log.info("%s", *model.describe())
        result = evaluate(model, footage.test)
        result.write(workdir, model.calibrations)
    return Outcome(model, result)
