"""Draws the samples that the network is trained on."""

import heapq
from collections.abc import Iterable

import numpy as np

from anomaly_jax.data.feature_store import FeatureStore
from cman_jax.video.windows import Window


def draw(windows: Iterable[Window], store: FeatureStore, seed: int, noise: float = 0) -> int:
    """Fills `store` with a random choice of samples, weighted by their interest. Returns their number.

    Each sample gets a random key, and the highest keys stay (Efraimidis and Spirakis, 2006).
    """
    random, kept = np.random.default_rng(seed), list[tuple[float, int]]()
    for window in windows:
        keys = window.interest / random.standard_exponential(len(window.interest))
        for index in np.flatnonzero(keys > (kept[0][0] if len(kept) == len(store) else 0)):
            if len(kept) < len(store):
                slot = len(kept)
            elif keys[index] > kept[0][0]:
                slot = heapq.heappop(kept)[1]
            else:
                continue
            heapq.heappush(kept, (keys[index], slot))
            sample = window.samples[index]
            store.write(slot, [(random.normal(sample, noise) if noise else sample).astype(np.float16)])
    return len(kept)
