"""What teaching needs to know of an image: its patches, and which of them show its defect."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from anomaly_jax.data.images import resize_map
from anomaly_jax.data.tiling import TileLayout
from anomaly_jax.models.terms import ImageScore, Values
from rdcfa_jax.taught.head import TOP_PATCHES

_MOST_PATCHES = 8
_ENOUGH_COVER = 0.25
_MASK_SHAPE = 512, 512


class Look(NamedTuple):
    """An image as the untaught terms see it. Its maps are enlarged as its grids are."""

    scored: ImageScore
    grids: Sequence[Float[Values, "h w d"]]
    patch_scores: Float[Values, "h w"]
    """On the finest grid, where 1 is the score of a typical good image."""
    counts: Float[Values, "h w"]
    """1 for the patches that count, and 0 for the background and for ignored ones."""
    layout: TileLayout
    size: tuple[int, int]

    @property
    def heat(self) -> Float[np.ndarray, "h w"]:
        """The anomaly map has what the extra terms see. But it is sharpened, which can hide a thin defect."""
        coarse = resize_map(np.asarray(self.scored.drawn_map()), *self.counts.shape)
        return np.maximum(np.asarray(self.patch_scores), coarse)

    def hottest(self, values: Float[np.ndarray, " patches"] | None = None) -> Int[np.ndarray, " n"]:
        """The patches that are taken for the defect if no mask marks it."""
        return np.argsort(-(self.heat.ravel() if values is None else values))[:TOP_PATCHES]

    def marked(self, mask: np.ndarray) -> Int[np.ndarray, " n"]:
        """The most unusual of the patches that a mask or a box covers."""
        from scipy import ndimage  # slow to import

        cover = resize_map(mask, *_MASK_SHAPE)
        if self.layout.window:
            cover = np.asarray(self.layout.window.zoomed(cover[..., None], _MASK_SHAPE))[..., 0]
        cover = resize_map(cover, *self.counts.shape)
        inside = (cover >= min(_ENOUGH_COVER, cover.max() / 2)).ravel()
        inside[self.hottest(ndimage.gaussian_filter(cover, 0.5).ravel())] = True
        found = np.flatnonzero(inside)
        return found[np.argsort(-self.heat.ravel()[found])[:_MOST_PATCHES]]

    def in_the_frame(self, patches: Int[np.ndarray, " n"]) -> np.ndarray:
        """Where some patches lie in the image, as a small mask."""
        chosen = np.zeros(self.counts.shape, np.float32)
        chosen.flat[patches] = 1
        fine = chosen.repeat(4, axis=0).repeat(4, axis=1)
        return np.asarray(self.layout.window.restored(fine) if self.layout.window else fine) > 0.5
