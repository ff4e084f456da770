"""The default's samples: the motion around the most active grid cells of each frame."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float
from ml_collections import ConfigDict
from numpy.lib.stride_tricks import sliding_window_view

from anomaly_jax.data.tiling import InputSpec
from cman_jax.video.looks import counting
from cman_jax.video.steps import Step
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


class Flow(NamedTuple):
    span: range
    """The steps that it counts for."""
    field: Float[np.ndarray, "rows columns 4"]
    """The channels of `_CHANNELS`, for each cell."""


def _shrink(values: np.ndarray) -> np.ndarray:
    import cv2  # slow to import

    return cv2.resize(values, None, fx=1 / _FINE, fy=1 / _FINE, interpolation=cv2.INTER_AREA)


def _gate(change: np.ndarray) -> Float[np.ndarray, "h w 1"]:
    return ((_shrink(change).astype(np.float32) - _STILL) / (_MOVING - _STILL)).clip(0, 1)[..., None]


def _field(flow: "cv2.DISOpticalFlow", before: Step, now: Step, after: Step, gap: int) -> np.ndarray:
    """The motion of each cell: the slower of the backward and forward flow, where the picture changes.

    Flow is unreliable where something appears or vanishes, but it is rarely too high in both directions.
    """
    import cv2  # slow to import

    both_ways = np.minimum(*(cv2.absdiff(now.pixels, other.pixels) for other in (before, after)))
    # No pixel of a plain object changes both ways, so any change counts for a little.
    moving = (1 - _ONE_WAY) * _gate(both_ways) + _ONE_WAY * _gate(
        cv2.absdiff(before.pixels, after.pixels) // 2
    )
    if not moving.any():
        return np.zeros((len(moving) // 2, moving.shape[1] // 2, len(_CHANNELS)), np.float32)
    back, forth = (
        _shrink(flow.calc(now.pixels, other.pixels, None)) / (abs(other.time - now.time) or gap)  # type: ignore[call-overload]
        for other in (before, after)
    )
    slower = np.where((np.hypot(*back.T) < np.hypot(*forth.T)).T[..., None], -back, forth)
    field = cv2.blur(np.dstack([moving * slower, moving]), (_BLUR_SIDE, _BLUR_SIDE))[1::2, 1::2]
    return np.dstack([np.hypot(field[..., 0], field[..., 1]), field]) * _CHANNELS


def optical_flow(config: ConfigDict, input_spec: InputSpec, steps: Iterable[Step]) -> Iterator[Flow]:
    """In pixels a step. Each frame is compared with those about `gap` steps before it and after it."""
    import cv2  # slow to import

    gap, smoothing = config.motion.gap, config.motion.smoothing
    flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    flow.setFinestScale(1)
    earlier, waiting, has_flow = deque[Step](maxlen=gap), deque[Step](), False
    for step in steps:
        waiting.append(after := step._replace(pixels=input_spec.grey_bytes(step.pixels)))
        while after.number - waiting[0].number >= gap:
            now = waiting.popleft()
            if before := [other for other in earlier if now.number - other.number >= gap]:
                # The span also reaches the frames at either end, which have no flow of their own.
                span = range(now.number - smoothing, now.number + smoothing + 1)
                yield Flow(span, _field(flow, before[-1], now, after, gap))
                has_flow = True
            earlier.append(now)
    if (few := [*earlier, *waiting]) and not has_flow:
        yield Flow(range(few[-1].number + 1), _field(flow, few[0], few[len(few) // 2], few[-1], gap))


class Motion:
    """Describes a cell by the optical flow in it and around it, and by where it is.

    Args:
        usual_speed: of each cell. Speeds become multiples of it.
        ignored: a mask over the whole frame.
    """

    def __init__(
        self,
        config: ConfigDict,
        input_spec: InputSpec,
        usual_speed: np.ndarray | None = None,
        ignored: np.ndarray | None = None,
    ) -> None:
        self._config, self._input_spec = config, input_spec
        self.grid = input_spec.height // CELL, input_spec.width // CELL
        self._count = min(config.motion.places, self.grid[0] * self.grid[1])
        self.delay, self.samples_per_step = config.motion.gap + config.motion.smoothing, float(self._count)
        # A cell's motion is a mean that reaches into its neighbours.
        counts = np.pad(counting(ignored, self.grid), 1, mode="edge")
        self.gains = (
            sliding_window_view(counts, (3, 3)).min(axis=(2, 3))[..., None].repeat(len(_CHANNELS), axis=-1)
        )
        if usual_speed is not None:
            self.gains[..., :3] /= usual_speed[..., None]

    def window(self, flow: Flow) -> Window:
        span, field = flow.span, flow.field * self.gains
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

    def __call__(self, steps: Iterable[Step]) -> Iterator[Window]:
        return map(self.window, optical_flow(self._config, self._input_spec, steps))
