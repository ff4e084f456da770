"""Decides how the images of a class are presented to the backbones: the tiles, the mask and the zoom."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.config import require
from anomaly_jax.data.dataset_stats import ClassImages
from anomaly_jax.data.images import read_image, resize_map
from anomaly_jax.data.tiling import WHOLE, InputSpec, TileLayout, Tiles, count_tiles
from anomaly_jax.models.terms import ImageScore, Values
from anomaly_jax.parallel.prefetch import prefetch
from rdcfa_jax import part
from rdcfa_jax.features import Extractor, Features
from rdcfa_jax.focus import Focus, fit_focus, window_start

VISIBLE_PIXELS = 6
"""The width that a defect must have in the backbones' input. Only a glaring one is found below that."""
MAX_ENLARGEMENT = 2
"""Enlarging an image more than this shows nothing new."""
_MAX_ZOOMED_PIXELS = 16e6
_TILE_OVERLAP = 0.125
_MASK_BORDER = 5
"""The side of the window, in a picture of 128 pixels, in which a pixel counts as next to the mask."""


def tiles_for(config: ConfigDict, size: tuple[int, int]) -> Tiles:
    """The fewest tiles that show the smallest defect that matters, if the config states one."""
    if not config.get("smallest_defect"):
        return count_tiles(size, config.view.max_tile)
    side = config.smallest_defect / VISIBLE_PIXELS * config.view.size
    if count_tiles(size, math.ceil(side)) == WHOLE:
        return WHOLE
    return count_tiles(size, math.floor(side * (1 - _TILE_OVERLAP)))


def visible_size(input_spec: InputSpec, size: tuple[int, int], tiles: Tiles, focus: Focus | None) -> int:
    """The width of the smallest defect that the model can be expected to find, in the image's pixels."""
    shown = math.prod(input_spec.canvas(tiles)) * (math.prod(focus.zoom) if focus else 1)
    return round(VISIBLE_PIXELS * max(math.sqrt(math.prod(size) / shown), 1 / MAX_ENLARGEMENT))


def _some_views(input_spec: InputSpec, images: ClassImages, layout: TileLayout) -> list[np.ndarray]:
    some = (images.samples[index].image for index in part.some_of(len(images.samples)))
    return list(prefetch(lambda image: input_spec.cut(read_image(image), layout.untiled)[0], some))


def with_fill(input_spec: InputSpec, images: ClassImages, layout: TileLayout) -> TileLayout:
    """Chooses the colour that is usual next to the ignore mask, so that painting it leaves no sharp edge."""
    from scipy import ndimage  # slow to import

    if layout.ignored is None or not layout.ignored.any():
        return layout
    inside = resize_map(layout.ignored, 128, 128) > 0
    border = ndimage.maximum_filter(inside, _MASK_BORDER) > inside
    beside = resize_map(border if border.any() else inside, input_spec.height, input_spec.width) > 0
    colours = [view[beside] for view in _some_views(input_spec, images, TileLayout())]
    return layout._replace(fill=np.median(colours, axis=(0, 1)).astype(np.float32))


def find_focus(
    config: ConfigDict, extractor: Extractor, images: ClassImages, layout: TileLayout
) -> Focus | None:
    """Looks for a part that is worth zooming in on."""
    canvas = np.array(extractor.input_spec.canvas(layout.tiles))
    max_zoom = np.minimum(
        MAX_ENLARGEMENT * np.array(images.size) / canvas,
        min(config.view.max_zoom, math.sqrt(_MAX_ZOOMED_PIXELS / canvas.prod())),
    )
    if config.background.counts or not extractor.glances or max_zoom.max() <= 1:
        return None
    views = _some_views(extractor.input_spec, images, layout)
    grids = np.stack([background_grid(config, features.grids) for features in extractor(views)])
    if (finder := part.fit_part_finder(grids)) is None:
        return None
    anywhere = finder._replace(usual_place=np.zeros_like(finder.usual_place))
    parts = np.stack([part.find_part(anywhere, x, shape=x.shape[:2], margin=0).counts for x in grids])

    def glance(some: Iterable[np.ndarray]) -> np.ndarray:
        return np.stack([features.grids[0] for features in extractor.first_look(some)])

    return fit_focus(views, parts > 0.5, glance, max_zoom=max_zoom)


def background_grid(config: ConfigDict, grids: Sequence[Values]) -> Values:
    """The grid of features that tells the part from the background."""
    require(config.background.grid < len(grids), "background.grid is not one of the grids of features")
    return grids[config.background.grid]


def follow_part(
    extractor: Extractor,
    focus: Focus,
    layout: TileLayout,
    cut: Callable[[TileLayout], Sequence[Values]],
    first_look: Features,
) -> TileLayout:
    """The layout of a class, with the window that lies over the part in one image.

    Args:
        cut: gives the image's views for a layout.
        first_look: the features of the glance at the image as it is.
    """
    if layout.ignored is not None:
        [first_look] = extractor.first_look(cut(layout.untiled))
    return layout._replace(window=focus.window(window_start(focus, first_look.grids[0])))


def look_at(
    extractor: Extractor, focus: Focus | None, layout: TileLayout, read: Callable[[], np.ndarray]
) -> tuple[TileLayout, np.ndarray]:
    """For a training image: its layout, and the embedding by which its class is recognised."""
    cut = partial(extractor.input_spec.cut, read())
    [first_look] = extractor.first_look(cut())
    if focus:
        layout = follow_part(extractor, focus, layout, cut, first_look)
    return layout, np.asarray(first_look.embedding)


def in_the_frame(scored: ImageScore, layout: TileLayout) -> ImageScore:
    """Lines the maps up with the image's own pixels, and clears what the mask hides."""
    values, found = scored.drawn_map(), scored.part
    if layout.window:
        values = layout.window.restored(values).clip(min=0)
        found = None if found is None else layout.window.restored(found).clip(0, 1)
    if layout.ignored is not None and layout.cleared is None:
        values = values * (resize_map(layout.ignored, *values.shape) < 0.5)
    return scored._replace(anomaly_map=values, part=found)
