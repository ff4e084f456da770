"""Chooses the footage to train on."""

import math
from itertools import pairwise

import numpy as np

from anomaly_jax.data.video.footage_stats import Segment
from anomaly_jax.errors import UserError
from anomaly_jax.training.holdout import held_out

MIN_FRAMES = 32
_LONGEST, _SHORTEST = 250, 8
_THINNED_STEPS = 100
"""The parts of long footage are short and many, so that few conditions fall between them."""


def usable(segments: list[Segment], frames_per_step: int) -> list[Segment]:
    """Those that are long enough to show motion."""
    shortest, least = _SHORTEST * frames_per_step, MIN_FRAMES * frames_per_step
    segments = [segment for segment in segments if segment.length >= shortest]
    if (total := frames_in(segments)) < least:
        raise UserError(
            f"training needs at least {least} normal frames, in sequences of at least {shortest} "
            f"frames; it has {total}"
        )
    return segments


def frames_in(segments: list[Segment]) -> int:
    return sum(segment.length for segment in segments)


def _cut(segments: list[Segment], longest: int) -> list[Segment]:
    parts = []
    for video, start, stop in segments:
        edges = np.linspace(start, stop, 1 + math.ceil((stop - start) / longest)).round().astype(int).tolist()
        parts += [Segment(video, *pair) for pair in pairwise(edges)]
    return parts


def thinned(segments: list[Segment], most_frames: int, frames_per_step: int) -> list[Segment]:
    """All of them, or evenly spaced parts that have about `most_frames` together."""
    if (total := frames_in(segments)) <= most_frames:
        return segments
    parts = _cut(segments, _THINNED_STEPS * frames_per_step)
    chosen = np.linspace(0, len(parts) - 1, math.ceil(len(parts) * most_frames / total)).round().astype(int)
    return [parts[index] for index in chosen]


def split(segments: list[Segment], share: float) -> tuple[list[Segment], np.ndarray]:
    """Shorter segments, and whether each is held out. Those are spread evenly over the footage."""
    # Even short footage is calibrated on several segments, as one alone shows little variety.
    parts = _cut(segments, min(_LONGEST, max(2 * _SHORTEST, frames_in(segments) // (4 * round(1 / share)))))
    return parts, held_out(np.arange(len(parts)), shares=(share, share))
