"""The default's samples: the motion around the most active grid cells of each frame."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float
from ml_collections import ConfigDict

from anomaly_jax.data.tiling import InputSpec
from cman_jax.video.windows import Window

if TYPE_CHECKING:
    import cv2

CELL = 8
"""The side of a cell, in pixels of the resized frame."""
_FINE = CELL // 2
_BLUR_SIDE = 5
"""The side of the mean that gives a cell its motion, in half cells."""
_STILL, _MOVING = 1.8, 7.8
"""Changes of grey level, out of 255, between which flow goes from being ignored to counting in full."""
_ONE_WAY = 0.2
_CHANNELS = np.array([1.0, 0.3, 0.3, 0.5], np.float32)
"""The weights of speed, of its two components, and of the share of a cell that moves."""
_AROUND = np.array([-2, 0, 2])
_NEARNESS = np.outer(*[np.array([0.5, 1, 0.5], np.float32)] * 2)[..., None]
_POSITION = 0.5


class Motion:
    """Describes a cell by the optical flow in it and around it, and by where it is."""

    def __init__(self, config: ConfigDict, input_spec: InputSpec) -> None:
        import cv2  # slow to import

        self._cv2, self._input_spec = cv2, input_spec
        self._gap, self._smoothing = config.motion.gap, config.motion.smoothing
        self.grid = input_spec.height // CELL, input_spec.width // CELL
        self._count = min(config.motion.places, self.grid[0] * self.grid[1])
        self.delay, self.samples_per_frame = self._gap + self._smoothing, float(self._count)

    def _shrink(self, values: np.ndarray) -> np.ndarray:
        return self._cv2.resize(values, None, fx=1 / _FINE, fy=1 / _FINE, interpolation=self._cv2.INTER_AREA)

    def _gate(self, change: np.ndarray) -> Float[np.ndarray, "h w 1"]:
        return ((self._shrink(change).astype(np.float32) - _STILL) / (_MOVING - _STILL)).clip(0, 1)[..., None]

    def _field(
        self, flow: "cv2.DISOpticalFlow", before: np.ndarray, now: np.ndarray, after: np.ndarray
    ) -> Float[np.ndarray, "h w 4"]:
        """The motion of each cell: the slower of the backward and forward flow, where the picture changes.

        Flow is unreliable where something appears or vanishes, but it is rarely too high in both directions.
        """
        back, forth = (self._shrink(flow.calc(now, other, None)) for other in (before, after))  # type: ignore[call-overload]
        slower = np.where((np.hypot(*back.T) < np.hypot(*forth.T)).T[..., None], -back, forth) / self._gap
        both_ways = np.minimum(*(self._cv2.absdiff(now, other) for other in (before, after)))
        # No pixel of a plain object changes both ways, so any change counts for a little.
        moving = (1 - _ONE_WAY) * self._gate(both_ways) + _ONE_WAY * self._gate(
            self._cv2.absdiff(before, after) // 2
        )
        field = self._cv2.blur(np.dstack([moving * slower, moving]), (_BLUR_SIDE, _BLUR_SIDE))[1::2, 1::2]
        return np.dstack([np.hypot(field[..., 0], field[..., 1]), field]) * _CHANNELS

    def _window(self, span: range, field: np.ndarray) -> Window:
        # Change without flow, such as a flash, also makes a cell active.
        activity = (field[..., 0] + 0.1 * field[..., 3]).ravel()
        cells = np.argsort(-activity, kind="stable")[: self._count]
        rows, columns = np.divmod(cells, self.grid[1])
        padded = np.pad(field, ((2, 2), (2, 2), (0, 0)))
        around = padded[2 + rows[:, None, None] + _AROUND[:, None], 2 + columns[:, None, None] + _AROUND]
        # Only what moves has a position, so all still cells are alike.
        position = _POSITION * np.stack([rows, columns], axis=1) / max(self.grid)
        position *= (10 * activity[cells, None]).clip(0, 1)
        samples = np.concatenate(
            [(around * _NEARNESS).reshape(len(cells), -1), position], axis=1, dtype=np.float32
        )
        return Window(span, samples, cells, activity[cells] + 1e-3)

    def __call__(self, frames: Iterable[np.ndarray]) -> Iterator[Window]:
        flow = self._cv2.DISOpticalFlow.create(self._cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        flow.setFinestScale(1)
        recent: deque[np.ndarray] = deque(maxlen=2 * self._gap + 1)
        count = 0
        for count, frame in enumerate(frames, start=1):
            recent.append(self._input_spec.grey_bytes(frame))
            if len(recent) == recent.maxlen:
                centre = count - 1 - self._gap
                field = self._field(flow, recent[0], recent[self._gap], recent[-1])
                # The span also reaches the frames at either end, which have no flow of their own.
                yield self._window(range(centre - self._smoothing, centre + self._smoothing + 1), field)
        if count <= 2 * self._gap:
            yield self._window(range(count), self._field(flow, recent[0], recent[count // 2], recent[-1]))
