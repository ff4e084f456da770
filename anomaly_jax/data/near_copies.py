"""Finds the photos that show the same physical part.

If one of them were scored by a model that has learnt another, its score would be far too low, and so
would the threshold. They are therefore kept together, and counted once.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

MIN_GROUPS = 4

_GAP = 8
"""Near-copies are at least this many times closer to each other than different parts are."""
_NEAR, _ONLY_NOISE = 0.03, 0.001
"""Distances between spectra: the most for near-copies, and less than any two real parts have had."""
_FEW_SHOTS = 8
_STILL = 0.999
"""The correlation between two thumbnails of a part that has not moved."""


class NearCopies(NamedTuple):
    groups: Int[np.ndarray, " n"]
    """Each image's group, numbered from 0 in the order of the images."""
    one_part: bool = False
    """Whether most images differ only by noise. No other part could test them, so they are not grouped."""


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12)


def _spectrum(thumbnail: Float[np.ndarray, "side side"]) -> np.ndarray:
    """The strength of each fine pattern. A small shift, or more light, does not change it."""
    from scipy import ndimage  # slow to import

    side, grey = len(thumbnail), thumbnail.astype(np.float32)
    to_edge = np.minimum(np.arange(side), np.arange(side)[::-1])
    fade = np.sin(np.pi / 2 * np.minimum(1, 8 * to_edge / side)) ** 2
    detail = (grey - ndimage.gaussian_filter(grey, 2)) * np.outer(fade, fade)
    frequencies = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side))
    strengths = np.abs(np.fft.rfft2(detail)) * np.exp(-2 * (0.6 * np.pi * frequencies) ** 2)
    return _unit(strengths[frequencies < 0.4]).astype(np.float32)


def _spanning_tree(spectra: np.ndarray) -> tuple[Int[np.ndarray, "2 links"], Float[np.ndarray, " links"]]:
    """The shortest links that join all images, and their lengths, the shortest first (Prim's algorithm)."""
    count = len(spectra)
    lengths, partners = np.full(count, np.inf), np.zeros(count, int)
    outside, newest = np.arange(count) > 0, 0
    while outside.any():
        distances = np.maximum(1 - spectra @ spectra[newest], 1e-6)
        closer = outside & (distances < lengths)
        lengths[closer], partners[closer] = distances[closer], newest
        newest = int(np.where(outside, lengths, np.inf).argmin())
        outside[newest] = False
    order = 1 + np.argsort(lengths[1:], kind="stable")
    return np.stack([order, partners[order]]), lengths[order]


def _linked(links: Int[np.ndarray, "2 links"], count: int) -> Int[np.ndarray, " n"]:
    from scipy import sparse  # slow to import

    graph = sparse.coo_array((np.ones(links.shape[1]), tuple(links)), shape=(count, count))
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def _stand_still(thumbnails: np.ndarray) -> bool:
    first, *others = (_unit((x - x.mean(dtype=np.float32)).ravel()) for x in thumbnails[:32])
    return all(first @ other > _STILL for other in others)


def find_near_copies(thumbnails: Float[np.ndarray, "n side side"]) -> NearCopies:
    """Groups the images of one class that are much closer to each other than its parts usually are.

    Several variants of a product form tight groups too. Taking those for single parts would make the
    threshold far too high, so the larger a group is, the more alike its images must be.

    Args:
        thumbnails: the images in grey.
    """
    count = len(thumbnails)
    separate = np.arange(count)
    if count < MIN_GROUPS:
        return NearCopies(separate)
    links, lengths = _spanning_tree(np.stack([_spectrum(x) for x in thumbnails]))
    for used in range(count - 1, 0, -1):
        longest, unused = lengths[used - 1], lengths[used:]
        usual = unused[(len(unused) - 1) // 2] if len(unused) else np.inf
        if longest > min(_NEAR, usual / _GAP):
            continue
        groups = _linked(links[:, :used], count)
        sizes = np.bincount(groups)
        small = len(sizes) >= MIN_GROUPS and sizes.max() <= count / 3
        if small and (sizes.max() <= _FEW_SHOTS or longest <= _ONLY_NOISE):
            return NearCopies(groups)
        if _stand_still(thumbnails[groups == sizes.argmax()]):
            return NearCopies(separate, one_part=True) if sizes.max() > count / 2 else NearCopies(groups)
    return NearCopies(separate)
