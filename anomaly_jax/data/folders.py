"""Reads classes and labels from the names of folders: MVTec AD, BTAD and users' own layouts."""

import logging
import re
from pathlib import Path

from anomaly_jax.data.dataset import UNNAMED, Dataset, Sample
from anomaly_jax.data.listing import folders_in, images_in, images_under
from anomaly_jax.errors import UserError

log = logging.getLogger(__name__)

_GOOD = {"good", "ok", "normal", "pass", "passed"}
_DEFECT = {"bad", "ng", "nok", "ko", "notok", "notgood", "nogood", "abnormal", "broken", "damaged", "scrap"}
_DEFECT |= {
    "defect",
    "defects",
    "defective",
    "anomaly",
    "anomalies",
    "anomalous",
    "fault",
    "faults",
    "faulty",
}
_DEFECT |= {"reject", "rejects", "rejected", "fail", "failed", "failures"}
_ROLES = {
    "train": {"train", "training"},
    "test": {"test", "tests", "testing", "val", "valid", "validation"},
    "masks": {"groundtruth", "gt", "mask", "masks"},
    "good": _GOOD | {"defectfree", "nodefect", "nodefects", "nondefective"},
    "defect": _DEFECT,
}
_FILLER = {"images", "imgs", "parts", "samples", "set", "data"}


def _words(name: str) -> list[str]:
    return [word for word in re.findall(r"[^\W\d_]+", name.lower()) if word not in _FILLER]


def name_role(name: str, exact: bool = False) -> str | None:
    """What the name of a folder or a label says. Unless `exact`, one word will do, as in `bad_caps`."""
    role = next((role for role, names in _ROLES.items() if "".join(_words(name)) in names), None)
    return role or ("defect" if not exact and _DEFECT & set(_words(name)) else None)


def _exact_role(folder: Path) -> str | None:
    return name_role(folder.name, exact=True)


def folder_role(folder: Path, exact: bool = False) -> str | None:
    """The role of its name, unless that is only a word in the name of a class."""
    if (role := _exact_role(folder)) or exact:
        return role
    is_class = any(_exact_role(child) in ("train", "good") for child in folders_in(folder))
    return None if is_class else name_role(folder.name)


def _children(folder: Path) -> dict[Path, str | None]:
    return {child: folder_role(child) for child in folders_in(folder) if images_under(child)}


def _leave_out(paths: list[Path], why: str) -> None:
    if paths:
        log.warning("Leaving out %s%s: %s", paths[0], f" and {len(paths) - 1} more" * (len(paths) > 1), why)


def _defective(folder: Path, name: str, mask_roots: list[Path]) -> list[Sample]:
    """Each image, with the mask of the same stem in `root/<folder's name>/`, or else in `root/`."""
    masks: dict[tuple[Path, str], Path] = {}
    for root in mask_roots:
        own = root / folder.name
        base, paths = (own, images_under(own)) if own.is_dir() else (root, images_in(root))
        masks |= {(path.parent.relative_to(base), path.stem): path for path in paths}
    samples = []
    for path in images_under(folder):
        place = path.parent.relative_to(folder)
        samples.append(
            Sample(path, name, True, masks.get((place, f"{path.stem}_mask")) or masks.get((place, path.stem)))
        )
    return samples


def _split(folder: Path, name: str, mask_roots: list[Path]) -> tuple[list[Sample], list[Sample]]:
    """The images in the good subfolders, and those in all the others."""
    good, defective = [], []
    for child, role in _children(folder).items():
        if role == "good":
            good += [Sample(path, name) for path in _good_images(child)]
        elif role in ("defect", None):
            defective += _defective(child, name, mask_roots)
    return good, defective


def _good_images(folder: Path) -> list[Path]:
    """Everything under a folder of good images, unless a subfolder says otherwise."""
    children = _children(folder)
    _leave_out(
        [c for c, role in children.items() if role in ("defect", "test", "masks")], "not named as good"
    )
    kept = [child for child, role in children.items() if role in ("good", "train", None)]
    return images_in(folder) + [path for child in kept for path in _good_images(child)]


def _read_unsplit(folder: Path, name: str, mask_roots: list[Path]) -> tuple[list[Sample], list[Sample]]:
    """Good and defective images, where the good ones lie either in a subfolder or loose."""
    children, loose = _children(folder), images_in(folder)
    good, defective = _split(folder, name, mask_roots)
    if good:
        _leave_out(loose, "beside a folder of good images, but not in it")
    elif unknown := [child.name for child, role in children.items() if role is None]:
        raise UserError(
            f"{folder}: cannot tell whether '{unknown[0]}' holds good images, defects or another class; "
            "put each class's good images in <class>/good/"
        )
    return good or [Sample(path, name) for path in loose], defective


def _read_class(folder: Path, name: str, for_testing: bool) -> Dataset:
    children = _children(folder)
    masks, trains, tests = (
        [c for c, r in children.items() if r == role] for role in ("masks", "train", "test")
    )
    data = Dataset(named=False)
    if trains or (for_testing and not images_in(folder) and "good" not in children.values()):
        good, data.test = _split(folder, name, masks)
        _leave_out(images_in(folder), "its folder's name does not say whether it is good")
    else:
        good, data.test = _read_unsplit(folder, name, masks)
    (data.test if for_testing and not tests else data.train).extend(good)
    for child in trains:
        good, defective = _read_unsplit(child, name, [])
        data.train += good
        data.test += defective
    for child in tests:
        good, defective = _split(child, name, masks)
        data.test += good + defective
        _leave_out(images_in(child), "test images need a label; put them in test/good/ or test/<defect>/")
    return data


def _class_name(folder: Path) -> str:
    """The name of the nearest folder that is not called `good`, `train` or the like."""
    return next((p.name for p in (folder, *folder.parents) if p.name and not _exact_role(p)), UNNAMED)


def read_folders(root: Path, for_testing: bool = False) -> Dataset:
    """One class, or a folder of classes.

    Args:
        for_testing: without a `test` folder, good images count as test images too.
    """
    absolute = root.resolve()
    role, children = _exact_role(absolute), _children(root)
    if role in ("defect", "test", "masks") and not for_testing:
        raise UserError(f"{root}: its name says that it does not hold good training images")
    if role == "defect":
        return Dataset(test=_defective(root, _class_name(absolute), []))
    if role == "good":
        good = [Sample(path, _class_name(absolute)) for path in _good_images(root)]
        return Dataset(test=good) if for_testing else Dataset(train=good, named=False)

    classes = [child for child, role in children.items() if role is None]
    nested = any({"train", "good"} & set(_children(child).values()) for child in classes)
    if not classes or (not nested and (images_in(root) or {"train", "good"} & set(children.values()))):
        return _read_class(root, _class_name(absolute), for_testing)
    _leave_out(
        images_in(root) + [c for c in children if c not in classes], "it belongs to none of the classes"
    )
    parts = [_read_class(child, child.name, for_testing) for child in classes]
    return Dataset([s for part in parts for s in part.train], [s for part in parts for s in part.test])
