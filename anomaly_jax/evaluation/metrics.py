"""AUROC, average precision and AUPRO, in memory that does not grow with the number of maps."""

from collections.abc import Mapping

import numpy as np

from anomaly_jax.models.prediction import label_regions

TITLES = {
    "image_auroc": "Image AUROC",
    "image_ap": "Image AP",
    "pixel_auroc": "Pixel AUROC",
    "pixel_ap": "Pixel AP",
    "aupro": "AUPRO",
    "frame_auroc": "Frame AUROC",
    "per_video_scaled_auroc": "AUROC with per-video scaling",
    "false_alarm_rate": "False alarms",
    "recall": "Recall",
}
MAP_SIDE = 256
"""Maps and masks are compared at this size."""
PRO_LIMIT = 0.3

_DROPPED_BITS = 10


def title(key: str) -> str:
    """A metric's heading in a table.

    >>> title("aupro"), title("whole_image_auroc")
    ('AUPRO', 'Whole image AUROC')
    """
    return TITLES.get(key) or key.replace("_", " ").capitalize().replace("auroc", "AUROC")


def _counts(scores: np.ndarray, anomalous: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Counts the good and the anomalous inputs at each score, the highest score first."""
    _, ranks = np.unique(-scores, return_inverse=True)
    return np.bincount(ranks, ~anomalous), np.bincount(ranks, anomalous)


def _roc(*weights: np.ndarray) -> list[np.ndarray]:
    return [np.concatenate([[0], np.cumsum(x) / x.sum()]) for x in weights]


def _roc_area(negatives: np.ndarray, positives: np.ndarray, limit: float = 1.0) -> float:
    """The mean height of the curve up to a false-positive rate, from weights per score, descending."""
    x, y = _roc(negatives, positives)
    beyond = np.searchsorted(x, limit, side="right")
    if beyond < len(x):
        end = np.interp(limit, x[beyond - 1 : beyond + 1], y[beyond - 1 : beyond + 1])
        x, y = np.append(x[:beyond], limit), np.append(y[:beyond], end)
    return min(1.0, float(np.trapezoid(y, x) / limit))


def _average_precision(negatives: np.ndarray, positives: np.ndarray) -> float:
    precision = np.cumsum(positives) / np.cumsum(positives + negatives)
    return float((precision * positives).sum() / positives.sum())


def image_metrics(scores: np.ndarray, anomalous: np.ndarray) -> dict[str, float]:
    """AUROC and average precision, or nothing unless both kinds of image are present.

    >>> image_metrics(np.array([1, 2, 2, 3]), np.array([False, False, True, True]))["image_auroc"]
    0.875
    """
    if anomalous.all() or not anomalous.any():
        return {}
    counts = _counts(scores, anomalous)
    return {"image_auroc": _roc_area(*counts), "image_ap": _average_precision(*counts)}


def roc_curve(scores: np.ndarray, anomalous: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """The recall at each of these false-alarm rates.

    >>> roc_curve(np.array([1, 2, 3, 4]), np.array([0, 1, 0, 1], bool), np.array([0.25, 0.75])).tolist()
    [0.5, 1.0]
    """
    alarms, recalls = _roc(*_counts(scores, anomalous))
    return np.interp(rates, alarms, recalls)


def aurocs(scores: Mapping[str, np.ndarray], anomalous: np.ndarray) -> dict[str, float]:
    """`<name>_auroc` for each kind of score, or nothing unless both kinds of input are present."""
    measured = {name: image_metrics(values, anomalous) for name, values in scores.items()}
    return {f"{name}_auroc": found["image_auroc"] for name, found in measured.items() if found}


def alarm_rates(alarms: np.ndarray, anomalous: np.ndarray) -> dict[str, float]:
    """The false-alarm rate and the recall, each where there are images to measure it on."""
    groups = {"false_alarm_rate": alarms[~anomalous], "recall": alarms[anomalous]}
    return {name: float(group.mean()) for name, group in groups.items() if len(group)}


class PixelMetrics:
    """Counts pixels by score, one map at a time.

    The bins are the leading bits of a float32, so they need no range: scores count as tied only
    when they agree to about one part in 8,000.
    """

    def __init__(self) -> None:
        # Per bin: good pixels, defective pixels, and the latter weighted by one over their region's area.
        self._counts = np.zeros((3, 2 ** (32 - _DROPPED_BITS)))

    def add(self, anomaly_map: np.ndarray, mask: np.ndarray) -> None:
        bits = (anomaly_map.astype(np.float32) + np.float32(0)).view(np.uint32)
        ascending = np.where(bits >> 31, ~bits, bits | np.uint32(2**31))
        bins = (ascending >> _DROPPED_BITS).astype(np.intp)
        self._count(0, bins[~mask])
        if mask.any():
            regions = label_regions(mask)[0][mask]
            self._count(1, bins[mask])
            self._count(2, bins[mask], 1 / np.bincount(regions)[regions])

    def _count(self, row: int, bins: np.ndarray, weights: np.ndarray | float = 1.0) -> None:
        np.add.at(self._counts[row], bins, weights)

    def compute(self) -> dict[str, float]:
        """Pixel AUROC, average precision and AUPRO, or nothing unless both kinds of pixel were seen."""
        used = np.flatnonzero(self._counts[0] + self._counts[1])[::-1]
        good, defective, by_region = self._counts[:, used]
        if not (good.any() and defective.any()):
            return {}
        return {
            "pixel_auroc": _roc_area(good, defective),
            "pixel_ap": _average_precision(good, defective),
            "aupro": _roc_area(good, by_region, PRO_LIMIT),
        }
