"""The features of one class's training images and of their copies, and what is fitted to them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.data.dataset_stats import ClassImages
from anomaly_jax.data.feature_store import FeatureStore
from anomaly_jax.data.images import read_image
from anomaly_jax.data.tiling import TileLayout
from anomaly_jax.models.terms import Descriptions, ExtraTerms
from anomaly_jax.ops.precision import resolve_precision
from anomaly_jax.parallel import devices
from anomaly_jax.parallel.prefetch import prefetch
from anomaly_jax.system.progress import progress
from rdcfa_jax import framing, part
from rdcfa_jax.class_fit import describe_image, image_scores, part_of
from rdcfa_jax.closed_form import copies
from rdcfa_jax.closed_form.bank import Bank
from rdcfa_jax.closed_form.descriptor import FOLDS
from rdcfa_jax.closed_form.head import ClosedFormHead
from rdcfa_jax.closed_form.state import BankState, ClosedFormClass
from rdcfa_jax.feature_cache import ImageToRead, cached, feature_records, features_of
from rdcfa_jax.features import Extractor

PHOTO, SHIFTED, TURNED = "photo", "shifted", "turned"

_TRIED_PARTS, _PILOT_PARTS = 3, 24
"""So many parts are turned on trial, and scored by banks of at most so many others."""
_STILL_NORMAL = 1.1
"""A turn may raise their scores by this factor."""


class _Record(NamedTuple):
    kind: str
    source: int
    """The photo that it is from."""
    image: ImageToRead


class CachedClass:
    """Holds a record of features for each photo, and then for each copy.

    Args:
        known: the class's arrays so far, if these images are added to it.
    """

    def __init__(
        self,
        config: ConfigDict,
        extractor: Extractor,
        images: ClassImages,
        layout: TileLayout,
        store: FeatureStore,
        known: ClosedFormClass | None,
    ) -> None:
        self._config, self._extractor, self._images, self._layout = config, extractor, images, layout
        self._store, self._records, self._known = store, list[_Record](), known
        self._name, self.photos = images.samples[0].class_name, len(images.samples)
        # More tiles show more that is normal, but the search grows with both the rows and the patches.
        self._rows = round(config.bank.rows * math.sqrt(math.prod(layout.tiles)))
        self.focus = known.focus if known else framing.find_focus(config, extractor, images, layout)
        first_looks = self._add(PHOTO, [copies.Copy(index, np.asarray) for index in range(self.photos)])
        self.embeddings = np.stack([cached(store, index).embedding for index in range(self.photos)])
        self.class_embeddings = np.stack(first_looks) if extractor.glances else self.embeddings
        """Those by which the class is recognised."""
        self.finder = known.part if known else self._fit_finder()

    @property
    def sources(self) -> np.ndarray:
        """The photo that each record is from."""
        return np.array([record.source for record in self._records])

    @property
    def starts(self) -> np.ndarray | None:
        """Where the window over each photo's part starts."""
        windows = [record.image.layout.window for record in self._records[: self.photos]]
        return np.stack([window.start for window in windows if window]) if self.focus else None

    @property
    def _groups(self) -> np.ndarray:
        """Each record's group of near-copies. A group's fold is its number modulo `FOLDS`."""
        return self._images.groups[self.sources]

    def _framed(self, copy: copies.Copy, *, embed: bool = False) -> tuple[ImageToRead, np.ndarray | None]:
        """With the embedding of its glance, if it needed one."""

        def read() -> np.ndarray:
            return copy.change(read_image(self._images.samples[copy.source].image))

        if self.focus is None and not (embed and self._extractor.glances):
            return ImageToRead(read, self._layout), None
        layout, embedding = framing.look_at(self._extractor, self.focus, self._layout, read)
        return ImageToRead(read, layout), embedding

    def _add(self, kind: str, some: Sequence[copies.Copy]) -> list[np.ndarray]:
        """Stores the features of more images. Returns the embeddings of the glances at them."""
        framed = list(devices.map_overlapped(partial(self._framed, embed=kind == PHOTO), some))
        images = [image for image, _ in framed]
        label = "features" if kind == PHOTO else f"features of {kind} copies"
        for record in progress(feature_records(self._extractor, images), label, len(images)):
            self._store.append(record)
        self._records += [_Record(kind, copy.source, x) for copy, x in zip(some, images, strict=True)]
        return [embedding for _, embedding in framed if embedding is not None]

    def _fit_finder(self) -> part.PartFinder | None:
        if self._config.background.counts:
            return None
        some = (cached(self._store, index).grids for index in part.some_of(self.photos))
        return part.fit_part_finder(np.stack([framing.background_grid(self._config, x) for x in some]))

    def _grids(self, level: int, records: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        groups = self._groups
        return ((groups[record], self._store[record][level]) for record in records)

    def fit_banks(
        self, *, left_out: Sequence[int] = (), cross_fit: bool = True, rows: int | None = None
    ) -> list[Bank]:
        """A bank for each grid of features, from all groups but those `left_out`."""
        kept = ~np.isin(self._groups, left_out)
        is_shifted = np.array([record.kind == SHIFTED for record in self._records])
        main, shifted = np.flatnonzero(kept & ~is_shifted), np.flatnonzero(kept & is_shifted)
        levels = range(len(self._store.shapes) - 1)
        return [
            Bank.fit(
                partial(self._grids, level, main),
                partial(self._grids, level, shifted) if len(shifted) else None,
                len(main),
                rows=rows or self._rows,
                shrinkage=self._config.descriptor.shrinkage,
                seed=self._config.seed,
                dtype=resolve_precision(self._config.precision),
                known=self._known.banks[level] if self._known else None,
                cross_fit=cross_fit,
            )
            for level in progress(levels, f"memory banks of {self._name}", unit="bank")
        ]

    def _scores(
        self, banks: list[BankState], images: Sequence[ImageToRead], records: Iterable[Sequence[np.ndarray]]
    ) -> np.ndarray:
        head = ClosedFormHead(self._config, {self._name: ClosedFormClass(banks, np.zeros((0, 0)))})
        results = []
        for image, record in zip(images, records, strict=True):
            grids = features_of(record).grids
            scores = head.scorer(self._name)(grids)
            found = part_of(self._config, self.finder, grids, image.layout.window)
            results.append(np.asarray(scores if found is None else part.without_specks(scores, found.counts)))
        return np.stack(results)

    def patch_scores(self, banks: list[BankState], photos: Sequence[int]) -> np.ndarray:
        images = [self._records[index].image for index in photos]
        return self._scores(banks, images, (self._store[index] for index in photos))

    def normal_turns(self) -> list[copies.Turn]:
        """The turns after which good images look as normal as before, to banks that have not seen them.

        Learning from such copies hides no defect, because a part that is turned so would pass anyway.
        """
        groups, firsts = np.unique(self._images.groups, return_index=True)
        if (count := min(_TRIED_PARTS, len(groups) - 2)) < 2:
            return []
        tried = firsts[-count:].tolist()
        left_out = groups[min(_PILOT_PARTS, len(groups) - count) :].tolist()
        fitted = self.fit_banks(left_out=left_out, cross_fit=False, rows=-(-self._rows // 4))
        banks = [bank.state() for bank in fitted]
        usual = image_scores(self.patch_scores(banks, tried), self._config, None)[0]

        def is_normal(turn: copies.Turn) -> bool:
            images = [self._framed(copies.Copy(index, turn))[0] for index in tried]
            patch_scores = self._scores(banks, images, feature_records(self._extractor, images))
            return bool(np.median(image_scores(patch_scores, self._config, None)[0] / usual) < _STILL_NORMAL)

        normal = [turn for turn in copies.FLIPS if is_normal(turn)]
        if copies.Turn(180) in normal and all(map(is_normal, copies.OBLIQUE)):
            normal += copies.OBLIQUE
        return normal

    def add_copies(self, shifted: Sequence[copies.Copy], room: int) -> None:
        """Adds the shifted copies, and up to `room` turned ones if the part does turn."""
        turned = copies.turned_copies(self.photos, self.normal_turns(), room) if room > 0 else []
        for kind, some in ((SHIFTED, shifted), (TURNED, turned)):
            if some:
                self._add(kind, some)

    def descriptions(self, terms: ExtraTerms, patch_scores: np.ndarray) -> list[Descriptions]:
        """For the extra terms, of the first records. A copy has the patch scores of its photo.

        The turned copies are left out. Their patches were found to be normal, but their arrangement was not.
        """

        def describe(index: int) -> Descriptions:
            record, grids = self._records[index], cached(self._store, index).grids
            found = part_of(self._config, self.finder, grids, record.image.layout.window)
            scores = patch_scores[record.source]
            return describe_image(terms, self._extractor.input_spec, record.image, grids, scores, found)

        upright = [index for index, record in enumerate(self._records) if record.kind != TURNED]
        return list(prefetch(describe, upright)) if terms.names else []

    def cross_fitted_scores(self, banks: list[Bank]) -> np.ndarray:
        """The scores of each photo's patches, from banks without its fold."""
        scores = np.empty((self.photos, *self._store.shapes[0][:2]), np.float32)
        folds = self._images.groups % FOLDS

        def score(fold: int) -> None:
            members = np.flatnonzero(folds == fold).tolist()
            scores[members] = self.patch_scores([bank.without(fold) for bank in banks], members)

        used = np.unique(folds).tolist()
        list(progress(devices.map_over_devices(score, used), f"calibrating {self._name}", len(used), "fold"))
        return scores


@contextmanager
def cached_class(
    config: ConfigDict,
    extractor: Extractor,
    images: ClassImages,
    layout: TileLayout,
    *,
    folder: Path | None = None,
    known: ClosedFormClass | None = None,
) -> Iterator[CachedClass]:
    """Computes the features of a class, and keeps them in a temporary file in `folder`."""
    photos = len(images.samples)
    shifted = copies.shifted_copies(config, photos, layout.tiles, extractor.input_spec.white)
    # A turn would move what the mask hides into view.
    may_turn = known is None and layout.ignored is None
    room = max(0, config.view.turned_views // math.prod(layout.tiles) - photos) if may_turn else 0
    with FeatureStore(photos + len(shifted) + room, folder) as store:
        features = CachedClass(config, extractor, images, layout, store, known)
        features.add_copies(shifted, room)
        yield features
