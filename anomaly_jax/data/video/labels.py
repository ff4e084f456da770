"""Finds and reads the labels of a video's frames."""

import re
from pathlib import Path

import numpy as np

from anomaly_jax.data.images import read_mask
from anomaly_jax.data.layout.listing import images_in
from anomaly_jax.errors import UserError


def _from_array(path: Path) -> np.ndarray:
    try:
        # Mapped, a header cannot ask for more memory than the file has bytes.
        labels = np.lib.format.open_memmap(path, "r")
    except Exception as error:  # NumPy's parser of headers raises many unrelated types
        raise UserError(f"{path}: damaged, or not an array that NumPy saved") from error
    if np.ndim(labels) != 1 or not np.isin(labels, (0, 1)).all():
        raise UserError(f"{path}: must hold a 0 or a 1 for each frame")
    return np.array(labels, bool)


def _from_script(script: Path, video: Path) -> np.ndarray:
    """UCSD's MATLAB file has a line for each test clip, such as `gt_frame = [5:90, 140:200];`."""
    lines = re.findall(
        rb"^[^%\n]*gt_frame\s*=\s*\[(.*?)\]", b"\n".join(script.read_bytes().splitlines()), re.MULTILINE
    )
    number = int(video.name.removeprefix("Test"))
    labels = np.zeros(len(images_in(video)), bool)
    if not 0 < number <= len(lines) or not re.fullmatch(rb"(\s*\d+\s*:\s*\d+\s*,?)*\s*", lines[number - 1]):
        raise UserError(f"{script}: has no line like 'gt_frame = [5:90]' for {video.name}, in ASCII or UTF-8")
    for first, last in np.array(re.findall(rb"\d+", lines[number - 1]), int).reshape(-1, 2):
        if not 0 < first <= last <= len(labels):
            raise UserError(f"{video}: has {len(labels)} frames, but {script.name} labels {first} to {last}")
        labels[first - 1 : last] = True
    return labels


def read_labels(video: Path) -> np.ndarray | None:
    """Whether each frame is anomalous, or None if the video has no labels.

    They are in `<name>.npy`, beside the video or in ShanghaiTech's `test_frame_mask`; in UCSD's script; or in
    a folder of masks, `<name>_gt`.
    """
    name = video.name if video.is_dir() else video.stem
    for folder in (video.parent, video.parent.parent / "test_frame_mask"):
        if (folder / f"{name}.npy").is_file():
            return _from_array(folder / f"{name}.npy")
    if re.fullmatch(r"Test\d+", video.name) and (script := next(video.parent.glob("UCSDped?.m"), None)):
        return _from_script(script, video)
    if (masks := video.parent / f"{name}_gt").is_dir():
        return np.array([read_mask(path).any() for path in images_in(masks)])
    return None


def check_length(video: object, frames: int, labels: np.ndarray | None) -> None:
    if labels is not None and len(labels) != frames:
        raise UserError(f"{video}: has {frames} frames but {len(labels)} labels")
