"""The paper's samples: clips of pixels, whole or in patches."""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np
from ml_collections import ConfigDict
from numpy.lib.stride_tricks import sliding_window_view

from anomaly_jax.data.tiling import InputSpec
from cman_jax.images.inputs import mix_channels
from cman_jax.video.looks import counting
from cman_jax.video.steps import Step
from cman_jax.video.windows import Window

_DIFFERENCE, _DILATIONS = 128 / 255, 5


def foregrounds(frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Blacks out what matches the background that a mixture of Gaussians has learnt so far."""
    import cv2  # slow to import

    mixture = cv2.createBackgroundSubtractorMOG2()
    for frame in frames:
        mixture.apply(np.rint(255 * frame.clip(0, 1)).astype(np.uint8))
        differs = np.abs(frame - mixture.getBackgroundImage() / np.float32(255)).sum(axis=-1) > _DIFFERENCE
        foreground = cv2.dilate(differs.astype(np.uint8), np.ones((3, 3), np.uint8), iterations=_DILATIONS)
        yield frame * foreground[..., None]


class Clips:
    """Makes a window of each clip. Its samples are shorter clips, cut into overlapping patches."""

    def __init__(self, config: ConfigDict, input_spec: InputSpec, ignored: np.ndarray | None = None) -> None:
        self._options, self._input_spec, self._channels = config.clips, input_spec, config.view.channels
        length, patch = self._options.length, self._options.patch
        self._patch = (patch, patch) if patch else (input_spec.height, input_spec.width)
        rows, columns = (
            (side - size) // self._options.patch_stride + 1
            for side, size in zip((input_spec.height, input_spec.width), self._patch, strict=True)
        )
        self.grid = rows, columns
        self._cells = np.tile(np.arange(rows * columns), length // self._options.sample_length)
        self.delay = length + self._options.stride - 2
        self.samples_per_step = len(self._cells) / self._options.stride
        self._counts = counting(ignored, (input_spec.height, input_spec.width))[..., None]

    def _window(self, start: int, frames: Iterable[np.ndarray]) -> Window:
        clip = np.stack(list(frames))
        length = self._options.sample_length
        stride = self._options.patch_stride
        span = range(start, start + len(clip))
        clip = np.pad(clip, [(0, self._options.length - len(clip)), *[(0, 0)] * 3], mode="edge")
        shape = length, *self._patch, self._channels
        samples = sliding_window_view(clip, shape)[::length, ::stride, ::stride].reshape(-1, *shape)
        return Window(span, samples, self._cells, np.ones(len(samples)))

    def _every_step(self, steps: Iterable[Step]) -> Iterator[np.ndarray]:
        """At a lower frame rate, the steps between two frames are blends of them."""
        last, number = np.zeros(()), -1
        for step in steps:
            frame, count = self._input_spec.cut(step.pixels)[0] * self._counts, step.number - number
            yield from (last + (frame - last) * np.float32(between / count) for between in range(1, count))
            yield frame
            last, number = frame, step.number

    def __call__(self, steps: Iterable[Step]) -> Iterator[Window]:
        resized = self._every_step(steps)
        recent: deque[np.ndarray] = deque(maxlen=self._options.length)
        start, cut = 0, False
        for count, frame in enumerate(foregrounds(resized) if self._options.foreground else resized, start=1):
            recent.append(mix_channels(frame, self._channels))
            start = count - len(recent)
            if cut := len(recent) == recent.maxlen and start % self._options.stride == 0:
                yield self._window(start, recent)
        if not cut:
            yield self._window(start, recent)
