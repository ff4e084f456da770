"""Reads normal footage once, and keeps what training needs of it."""

import hashlib
import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

import jax
import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.data.feature_store import FeatureStore
from anomaly_jax.data.tiling import InputSpec
from anomaly_jax.data.video.timed import TimedFrame
from anomaly_jax.models.camera_faults import View
from anomaly_jax.models.terms import Descriptions, ExtraTerms
from cman_jax.settings import SCHEMA
from cman_jax.video.looks import Looker, is_still
from cman_jax.video.motion import Flow, Motion, optical_flow
from cman_jax.video.scoring import max_rate_of
from cman_jax.video.steps import Step, StepClock

_MOST_LOOKS = 3000


class Stretch(NamedTuple):
    """Consecutive frames of one video."""

    steps: range
    """Its steps, among those of all the footage."""
    offset: float
    """The survey's time minus that of the video."""
    flows: list[tuple[range, int]]
    """The span of each field of optical flow, and its place in the store."""


class Survey:
    """Its memory is bounded: the optical flow is kept on disk, and the looks are thinned.

    Args:
        frames: about how many it will be given.
        folder: for the temporary file.
    """

    def __init__(
        self,
        config: ConfigDict,
        input_spec: InputSpec,
        frame_rate: float | None,
        ignored: np.ndarray | None,
        frames: int,
        folder: Path | None = None,
    ) -> None:
        self._config, self._input_spec, self._ignored = config, input_spec, ignored
        self.frame_rate = frame_rate
        self._store, self._flow_count, self._still_looks = FeatureStore(frames, folder), 0, 0
        self._look_every, self._frames_since_look = math.ceil(frames / _MOST_LOOKS), math.inf
        self.terms = ExtraTerms(SCHEMA.terms_package, config)
        self.stretches: list[Stretch] = []
        self.seconds: list[float] = []
        """The time of each step. The stretches follow each other."""
        self.look_steps: list[int] = []
        """The step of each look, which has an entry in `descriptions` and in `views`."""
        self.descriptions: list[Descriptions] = []
        self.views: list[View] = []
        self.longest_repeat, self.digest = 0.0, hashlib.sha256()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._store.__exit__()

    def _keep_look(self, looker: Looker) -> None:
        steady, view = looker.look()
        described = jax.device_get(self.terms.describe(steady))
        self.descriptions.append({name: values.astype(np.float16) for name, values in described.items()})
        self.views.append(view._replace(edges=view.edges.astype(np.float16)))
        self.digest.update(view.edges.tobytes())
        self._still_looks += is_still(np.asarray(steady.stillness))
        self.look_steps.append(len(self.seconds) - 1)
        self._frames_since_look = 0

    def _steps(self, frames: Iterable[TimedFrame], offset: float) -> Iterator[Step]:
        clock = StepClock(self.frame_rate, max_rate_of(self._config))
        looker, first = Looker(self._input_spec, self._ignored), len(self.seconds)
        for frame in frames:
            if step := clock.step(*frame):
                self.seconds += [offset + frame.seconds] * (first + step.number + 1 - len(self.seconds))
            self._frames_since_look += 1
            if looker.add(*frame) and self._frames_since_look >= self._look_every:
                self._keep_look(looker)
            self.longest_repeat = max(self.longest_repeat, looker.repeat_seconds)
            if step:
                yield step

    def add(self, frames: Iterator[TimedFrame]) -> None:
        """Reads one stretch, which has at least one frame."""
        start, first, flows = next(frames), len(self.seconds), []
        offset = (self.seconds[-1] if first else 0) - start.seconds
        steps = self._steps(chain([start], frames), offset)
        if self._config.input == "motion":
            for span, field in optical_flow(self._config, self._input_spec, steps):
                flows.append((span, self._flow_count))
                self._store.append([field.astype(np.float16)])
                self._flow_count += 1
        deque(steps, maxlen=0)
        self.stretches.append(Stretch(range(first, len(self.seconds)), offset, flows))

    @property
    def is_quiet(self) -> bool:
        """Whether nothing moves for most of the time."""
        return self._still_looks > len(self.look_steps) / 2

    def flows(self, stretch: Stretch, wanted: np.ndarray | None = None) -> Iterator[Flow]:
        """Those of a stretch, or only those of the steps that are true in `wanted`."""
        for span, index in stretch.flows:
            if wanted is None or wanted[stretch.steps[span[len(span) // 2]]]:
                yield Flow(span, self._store[index][0].astype(np.float32))

    def motion(self, usual_speed: np.ndarray | None) -> Motion:
        return Motion(self._config, self._input_spec, usual_speed, self._ignored)
