"""From normal footage to a calibrated model."""

import heapq
import math
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.calibration import Calibration
from anomaly_jax.data.survey import short_digests
from anomaly_jax.errors import UserError
from anomaly_jax.feature_store import FeatureStore, Rows
from anomaly_jax.progress import progress
from anomaly_jax.trained import ProductClass
from anomaly_jax.video.survey import Stretch, Survey, read_stretches
from anomaly_jax.views import View
from anomaly_jax.workdir import CHECKPOINTS
from cman_jax.core import MIN_SAMPLES, Core, fit_core, fit_weights, weigh
from cman_jax.video.model import VideoModel, cutter_of, frame_terms
from cman_jax.video.motion import CELL
from cman_jax.video.pieces import Piece

MIN_FRAMES = 32
_FLOW_NOISE = 0.005
"""In pixels a frame. It gives a scene in which nothing moves a scale to judge motion by."""
_LONGEST, _SHORTEST = 250, 8
"""Of the stretches that are trained on or kept back whole, as neighbouring frames vouch for each other."""


def split(stretches: list[Stretch], share: float) -> tuple[list[Stretch], list[Stretch]]:
    """The stretches to train on, and those kept back, which are spread evenly over the footage."""
    stretches = [stretch for stretch in stretches if stretch.length >= _SHORTEST]
    total, every = sum(stretch.length for stretch in stretches), round(1 / share)
    if total < MIN_FRAMES:
        raise UserError(
            f"training needs at least {MIN_FRAMES} normal frames, in runs of {_SHORTEST}; it has {total}"
        )
    # Even short footage is calibrated on several stretches, as one alone shows little variety.
    longest, parts = min(_LONGEST, max(2 * _SHORTEST, total // (4 * every))), []
    for video, start, stop in stretches:
        edges = np.linspace(start, stop, 1 + math.ceil((stop - start) / longest)).round().astype(int).tolist()
        parts += [Stretch(video, *pair) for pair in pairwise(edges)]
    held = [(len(parts) - 1 - index) % every == 0 for index in range(len(parts))]
    return [p for p, h in zip(parts, held, strict=True) if not h], [
        p for p, h in zip(parts, held, strict=True) if h
    ]


def draw(pieces: Iterable[Piece], store: FeatureStore, seed: int, noise: float = 0) -> int:
    """Fills `store` with a random choice of samples, weighted by their interest. Returns their number.

    Each sample gets a random key, and the highest keys stay (Efraimidis and Spirakis, 2006).
    """
    random, kept = np.random.default_rng(seed), list[tuple[float, int]]()
    for piece in pieces:
        keys = piece.interest / random.standard_exponential(len(piece.interest))
        for index in np.flatnonzero(keys > (kept[0][0] if len(kept) == len(store) else 0)):
            if len(kept) < len(store):
                place = len(kept)
            elif keys[index] > kept[0][0]:
                place = heapq.heappop(kept)[1]
            else:
                continue
            heapq.heappush(kept, (keys[index], place))
            sample = piece.samples[index]
            store.write(place, [(random.normal(sample, noise) if noise else sample).astype(np.float16)])
    return len(kept)


def _view(config: ConfigDict, footage: Survey) -> View:
    if config.input == "clips":
        height, width = config.clips.frame
        return View(height, width, 1, footage.white)
    return View.fit(
        config.view.size, [width / height for height, width in footage.sizes], CELL, footage.white
    )


def train(config: ConfigDict, footage: Survey, name: str, run: str, workdir: Path | None) -> VideoModel:
    seen, unseen = split(footage.stretches, config.holdout[1])
    view = _view(config, footage)
    cutter = cutter_of(config, view)

    def read(stretches: list[Stretch], label: str) -> Iterable[Iterable[np.ndarray]]:
        return progress(read_stretches(stretches), label, len(stretches), "stretch")

    most = math.ceil(cutter.samples_per_frame * sum(stretch.length + cutter.delay for stretch in seen))
    with FeatureStore(min(config.samples, most), workdir) as store:
        pieces = (piece for frames in read(seen, "sampling") for piece in cutter(frames))
        count = draw(pieces, store, config.seed, _FLOW_NOISE * (config.input == "motion"))
        if count < MIN_SAMPLES:
            raise UserError(f"training needs at least {MIN_SAMPLES} clips, and the footage gives {count}")
        arrays = fit_core(config, Rows(store, np.arange(count)), workdir and workdir / CHECKPOINTS)

    core = Core(config, arrays)
    rows = (
        terms
        for frames in read(unseen, "calibrating")
        for _, terms in frame_terms(config, cutter, core, frames)
    )
    terms = dict(zip(core.terms, np.array([[x[0] for x in row.values()] for row in rows]).T, strict=True))
    arrays["weights"] = fit_weights(config, terms)
    scores = np.sum(list(weigh(terms, arrays["weights"]).values()), axis=0)
    calibration = Calibration.fit(scores, scores, config.false_alarm_rate)
    return VideoModel(
        config,
        view,
        {name: ProductClass(calibration)},
        arrays,
        run,
        trained_on=short_digests(footage.digests),
    )
