"""Reads what `teach` learns from: defects of named types, and good images."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from anomaly_jax.data.annotations import annotation_masks
from anomaly_jax.data.dataset import UNNAMED, Dataset, Sample
from anomaly_jax.data.images import ImageSource
from anomaly_jax.data.layout.folder_names import name_role
from anomaly_jax.data.layout.folders import read_folders
from anomaly_jax.data.layout.listing import expand_folders, folders_in
from anomaly_jax.data.sources import as_images
from anomaly_jax.errors import UserError

LessonData = str | Path | Mapping[str, Iterable[ImageSource]] | Dataset

_LAYOUT = "a folder for each type of defect, such as crack/, and good images in good/ beside them"


def _has_good_folder(folder: Path, depth: int) -> bool:
    return depth > 0 and any(
        name_role(child.name, exact=True) in ("good", "train") or _has_good_folder(child, depth - 1)
        for child in folders_in(folder)
    )


def _read_folder(root: Path) -> Dataset:
    if not root.is_dir():
        raise UserError(f"{root}: no such folder")
    if not _has_good_folder(root, depth=2):
        raise UserError(f"{root}: has no folder good/; teach needs {_LAYOUT}")
    found = read_folders(root, for_testing=True)
    samples = found.train + found.test
    drawn = annotation_masks(root, [Path(str(sample.image)) for sample in samples])
    for index, sample in enumerate(samples):
        masks = drawn.get(Path(str(sample.image)), [])
        if masks and not sample.anomalous:
            raise UserError(
                f"{sample.image}: is among the good images, but an annotation marks a defect in it"
            )
        samples[index] = replace(sample, masks=(*sample.masks, *masks))
    return Dataset(test=samples, named=found.named)


def read_lesson(data: LessonData) -> Dataset:
    """Reads a folder, or images by the name of their type, where "good" names the good ones.

    Returns:
        A data set that has the good images as `train`, and the defects as `test`.
    """
    if isinstance(data, Mapping):
        samples = [
            Sample(image, UNNAMED, name_role(name, exact=True) != "good", defect_type=name)
            for name, images in data.items()
            for image in expand_folders(as_images(images))
        ]
        data = Dataset(test=samples, named=False)
    found = data if isinstance(data, Dataset) else _read_folder(Path(data).expanduser())
    good = [sample for sample in found.train + found.test if not sample.anomalous]
    defects = [sample for sample in found.test if sample.anomalous]
    if not defects:
        raise UserError(f"found no defects; teach needs {_LAYOUT}")
    return Dataset(good, defects, named=found.named)
