"""Keeps a picture and a short clip of each event of a video, and of the moments that nearly were events."""

import base64
import io
from collections import deque
from dataclasses import replace
from typing import NamedTuple, TypedDict

import numpy as np
from PIL import Image

from anomaly_jax.data.images import thumbnail
from anomaly_jax.models.events import FramePrediction
from anomaly_jax.report.figures import embed, overlaid

MOST_MOMENTS = 500
"""Of one report, which must stay small enough to open."""
_NEAR_MISSES = 4
_SIDE = 240
_CLIP_RATE = 5
_BEFORE_SECONDS, _AFTER_SECONDS = 1.0, 1.5


class Moment(TypedDict):
    """The highest score of a stretch of video."""

    seconds: float
    score: float
    kind: str
    picture: str
    """The frame under its heat map, as a data URL."""
    clip: str
    """The seconds around it, as the data URL of an animated picture."""


class _Peak(NamedTuple):
    verdict: FramePrediction
    pixels: np.ndarray
    clip: list[Image.Image]


def _animation(pictures: list[Image.Image]) -> str:
    first, *rest = (picture.resize(pictures[0].size) for picture in pictures)
    options = {"duration": 1000 // _CLIP_RATE, "quality": 60, "method": 0}
    first.save(file := io.BytesIO(), "WEBP", save_all=True, append_images=rest, **options)
    return "data:image/webp;base64," + base64.b64encode(file.getvalue()).decode()


class Moments:
    """Its memory does not grow with the video.

    Args:
        pause_seconds: as for the events, so that each of them gets a moment.
    """

    def __init__(self, pause_seconds: float, white: int | None) -> None:
        self._pause_seconds, self._white = pause_seconds, white
        self._recent: deque[Image.Image] = deque(maxlen=round(_BEFORE_SECONDS * _CLIP_RATE))
        self._peak: _Peak | None = None
        self._alarms, self._near_misses = list[Moment](), list[_Peak]()
        self._clip_frame, self._ends_at = -1, 0.0

    def _moment(self, peak: _Peak) -> Moment:
        verdict, picture = peak.verdict, overlaid(peak.pixels, peak.verdict, self._white)
        return {
            "seconds": verdict.seconds,
            "score": verdict.score,
            "kind": verdict.kind,
            "picture": embed(picture.resize(peak.clip[0].size)),
            "clip": _animation(peak.clip),
        }

    def _keep_peak(self) -> None:
        peak, self._peak = self._peak, None
        if peak and peak.verdict.anomalous:
            self._alarms = sorted([*self._alarms, self._moment(peak)], key=lambda x: -x["score"])[
                :MOST_MOMENTS
            ]
        elif peak:
            self._near_misses = sorted([*self._near_misses, peak], key=lambda x: -x.verdict.score)[
                :_NEAR_MISSES
            ]

    def add(self, pixels: np.ndarray, verdict: FramePrediction) -> None:
        if (clip_frame := int(verdict.seconds * _CLIP_RATE + 1e-3)) != self._clip_frame:
            self._clip_frame = clip_frame
            self._recent.append(thumbnail(pixels, _SIDE, self._white))
            if self._peak and verdict.seconds <= self._peak.verdict.seconds + _AFTER_SECONDS:
                self._peak.clip.append(self._recent[-1])
        if self._peak and verdict.anomalous and verdict.is_fault != self._peak.verdict.is_fault:
            self._keep_peak()
        is_highest = self._peak is None or verdict.score > self._peak.verdict.score
        if is_highest:
            self._peak = _Peak(replace(verdict), pixels, list(self._recent))
        if is_highest or verdict.anomalous:
            self._ends_at = verdict.seconds + self._pause_seconds
        elif verdict.seconds > self._ends_at:
            self._keep_peak()

    def finish(self) -> list[Moment]:
        """All that were kept, the highest score first."""
        self._keep_peak()
        return self._alarms + [self._moment(peak) for peak in self._near_misses]
