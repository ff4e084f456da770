"""The images and videos that the benchmarks draw for themselves, once for each workdir."""

import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from anomaly_jax.data.public.synthetic import synthetic_parts

SIZES = {"small": 100, "large": 1000}
FRAMES = {"small": 300, "large": 3000}
_DISTINCT_PNGS = 40


def once(folder: Path, fill: Callable[[Path], object]) -> Path:
    """A folder that exists only when `fill` has finished with it."""
    if not folder.exists():
        shutil.rmtree(scratch := folder.with_name(f"{folder.name}.partial"), ignore_errors=True)
        scratch.mkdir(parents=True)
        fill(scratch)
        scratch.rename(folder)
    return folder


def _save(pixels: np.ndarray, path: Path, side: int) -> None:
    """With a camera's noise at full size, which decides how long a file takes to decode."""
    path.parent.mkdir(parents=True, exist_ok=True)
    large = np.asarray(Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC))
    noise = np.random.default_rng(0).integers(-2, 3, large.shape, np.int16)
    Image.fromarray((large + noise).clip(0, 255).astype(np.uint8)).save(path, quality=92)


def jpegs(work: Path, size: str) -> Path:
    """One class at 512 pixels: good images in `gear/`, and as many in `labelled/`, half with masks."""

    def fill(folder: Path) -> None:
        parts = synthetic_parts(SIZES[size], SIZES[size] // 2, ["gear"])
        for i, sample in enumerate(parts.train):
            _save(sample.image, folder / f"gear/train/{i}.jpg", 512)
        for i, sample in enumerate(parts.test):
            _save(
                sample.image, folder / f"labelled/test/{'bad' if sample.anomalous else 'good'}/{i}.jpg", 512
            )
            if sample.anomalous:
                (masks := folder / "labelled/ground_truth/bad").mkdir(parents=True, exist_ok=True)
                Image.fromarray(sample.read_mask()).resize((512, 512)).save(masks / f"{i}.png")

    return once(work / f"jpeg-{size}", fill)


def pngs(work: Path, size: str) -> Path:
    """Images of 1024 pixels, half of them defective. To save time and room, each has several names."""

    def fill(folder: Path) -> None:
        for i, sample in enumerate(synthetic_parts(0, _DISTINCT_PNGS // 2, ["gear"]).test):
            _save(sample.image, folder / f"{i}.png", 1024)
        for i in range(_DISTINCT_PNGS, SIZES[size]):
            (folder / f"{i}.png").hardlink_to(folder / f"{i % _DISTINCT_PNGS}.png")

    return once(work / f"png-{size}", fill)


def video(work: Path, size: str) -> Path:
    """H.264 at 640×360, in which a few textured figures cross a textured scene."""

    def fill(folder: Path) -> None:
        import av

        random = np.random.default_rng(0)
        scene, figure = (
            random.integers(60, 200, n, np.uint8).repeat(8, 0).repeat(8, 1) for n in ((45, 80), (6, 3))
        )
        with av.open(folder / "yard.mp4", "w") as container:
            stream = container.add_stream("h264", 25, {"preset": "veryfast"}, width=640, height=360)
            for time in range(FRAMES[size]):
                frame = scene.copy()
                for lane, speed in enumerate((2, -2, 3, -1, 2, -3)):
                    frame[56 * lane : 56 * lane + 48, (99 * lane + speed * time + np.arange(24)) % 640] = (
                        figure
                    )
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray")))
            container.mux(stream.encode())

    return once(work / f"video-{size}", fill) / "yard.mp4"


def maps_and_masks(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Smooth random maps at 256 pixels, which rise a little within a box on every second one."""
    random, masks = np.random.default_rng(0), np.zeros((count, 256, 256), bool)
    for mask in masks[::2]:
        top, left = random.integers(200, size=2)
        height, width = random.integers(8, 56, 2)
        mask[top : top + height, left : left + width] = True
    coarse = random.normal(1, 0.1, (count, 32, 32)).astype(np.float32)
    maps = np.stack([Image.fromarray(x).resize((256, 256), Image.Resampling.BICUBIC) for x in coarse])
    return maps + np.float32(0.15) * masks, masks
