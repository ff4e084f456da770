"""Reads classes and labels from a tree of folders: MVTec AD, BTAD and users' own layouts."""

import logging
from dataclasses import replace
from pathlib import Path

from anomaly_jax.data.dataset import UNNAMED, Dataset, Sample
from anomaly_jax.data.layout.folder_names import hints_at_good, name_role, says_nothing
from anomaly_jax.data.layout.listing import folders_in, images_in, images_under, log_files_that_are_not_images
from anomaly_jax.data.layout.look_alike import look_alike_pairs
from anomaly_jax.data.layout.truth_masks import Masks, masks_apart, masks_beside
from anomaly_jax.errors import UserError

log = logging.getLogger(__name__)


def _exact_role(folder: Path) -> str | None:
    return name_role(folder.name, exact=True)


def _is_labelled(folder: Path) -> bool:
    """Whether a subfolder's name says which images are good."""
    return any(_exact_role(child) in ("train", "good") for child in folders_in(folder))


def folder_role(folder: Path, exact: bool = False) -> str | None:
    """The role of its name, unless that is only a word in the name of a class."""
    if (role := _exact_role(folder)) or exact:
        return role
    return None if _is_labelled(folder) else name_role(folder.name)


def _children(folder: Path) -> dict[Path, str | None]:
    return {child: folder_role(child) for child in folders_in(folder) if images_under(child)}


def _leave_out(paths: list[Path], why: str) -> None:
    if paths:
        more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        log.warning("Leaving out %s%s: %s", paths[0], more, why)


def _with_masks(folders: list[Path], mask_roots: list[Path]) -> Masks:
    """The images directly in a folder, which is the first, and in some of its subfolders."""
    found = {image: masks for folder in folders for image, masks in masks_beside(folder).items()}
    for root in mask_roots:
        for image, masks in masks_apart(list(found), folders[0], root).items():
            found[image] += masks
    return found


def _subfolders(folder: Path, good_only: bool) -> list[Path]:
    """A folder and all those under it. With `good_only`, a name such as `rejects` keeps one out."""
    children = _children(folder)
    if good_only:
        others = [child for child, role in children.items() if role in ("defect", "test", "masks")]
        _leave_out(others, "its name says that it does not hold good images")
        children = {child: role for child, role in children.items() if child not in others}
    return [folder, *(inner for child in children for inner in _subfolders(child, good_only))]


def _type_of(image: Path, folder: Path) -> str:
    """The name of its folder of defects or, if that only says so, of the folder within it."""
    names = [folder.name, *image.relative_to(folder).parts[:-1]]
    return next((x for x in names if not name_role(x, exact=True) and not says_nothing(x)), folder.name)


def _defective(folder: Path, name: str, mask_roots: list[Path]) -> list[Sample]:
    found = _with_masks(_subfolders(folder, good_only=False), mask_roots)
    return [
        Sample(image, name, True, tuple(masks), _type_of(image, folder)) for image, masks in found.items()
    ]


def _labelled_by_masks(found: Masks, name: str) -> list[Sample]:
    """Each image is good, unless a mask marks a defect in it."""
    samples = (Sample(image, name, masks=tuple(masks)) for image, masks in found.items())
    return [replace(s, anomalous=True) if s.masks and s.read_mask().any() else s for s in samples]


def _good(folder: Path, name: str) -> list[Sample]:
    return _labelled_by_masks(_with_masks(_subfolders(folder, good_only=True), []), name)


def _in_subfolders(folder: Path, name: str, mask_roots: list[Path]) -> list[Sample]:
    """The images in the good subfolders, and as defects those in all the others."""
    samples = []
    for child, role in _children(folder).items():
        if role is None and hints_at_good(child.name):
            raise UserError(
                f"{child}: cannot tell whether it holds good images or defects; "
                f"move it into {folder / 'good'} or into {folder / 'bad'}"
            )
        if role == "good":
            samples += _good(child, name)
        elif role in ("defect", None):
            samples += _defective(child, name, mask_roots)
    return samples


def _unsplit(folder: Path, name: str, mask_roots: list[Path]) -> list[Sample]:
    """Good and defective images, where the good ones lie in a subfolder, or loose, or beside their masks."""
    children = _children(folder)
    if "good" in children.values():
        _leave_out(images_in(folder), "it is beside a folder of good images, but not in it")
        return _in_subfolders(folder, name, mask_roots)
    samples = _labelled_by_masks(_with_masks([folder], mask_roots), name)
    for child, role in children.items():
        if role == "defect":
            samples += _defective(child, name, mask_roots)
        elif role is None:
            found = _with_masks(_subfolders(child, good_only=True), mask_roots)
            if not (all(found.values()) or (says_nothing(child.name) and any(found.values()))):
                raise UserError(
                    f"{folder}: cannot tell whether '{child.name}' holds good images, defects or another "
                    "class; put each class's good images in <class>/good/"
                )
            samples += _labelled_by_masks(found, name)
    return samples


def _add(data: Dataset, samples: list[Sample], test_all: bool) -> None:
    for sample in samples:
        (data.test if test_all or sample.anomalous else data.train).append(sample)


def _read_class(folder: Path, name: str, for_testing: bool) -> Dataset:
    children = _children(folder)
    masks, trains, tests = (
        [child for child in children if children[child] == role] for role in ("masks", "train", "test")
    )
    only_defect_types = for_testing and not images_in(folder) and not _has_masks_for_all(folder)
    if trains or only_defect_types:
        samples = _in_subfolders(folder, name, masks)
        _leave_out(images_in(folder), "its folder's name does not say whether it is good")
    else:
        samples = _unsplit(folder, name, masks)
    data = Dataset(named=False, says_good=_is_labelled(folder))
    _add(data, sorted(samples, key=lambda sample: not sample.anomalous), for_testing and not tests)
    for child in trains:
        _add(data, _unsplit(child, name, []), test_all=False)
    for child in tests:
        data.test += sorted(_in_subfolders(child, name, masks), key=lambda sample: sample.anomalous)
        loose = _with_masks([child], masks)
        data.test += _labelled_by_masks({image: found for image, found in loose.items() if found}, name)
        _leave_out(
            [image for image, found in loose.items() if not found],
            "test images need a label; put them in test/good/ or test/<defect>/",
        )
    return data


def _has_masks_for_all(folder: Path) -> bool:
    """Whether the images in its unnamed subfolders are labelled by masks, rather than by those names."""
    children = _children(folder)
    unnamed = [child for child, role in children.items() if role is None]
    roots = [child for child, role in children.items() if role == "masks"]
    return bool(unnamed) and all(
        says_nothing(child.name) and any(_with_masks([child], roots).values()) for child in unnamed
    )


def _class_name(folder: Path) -> str:
    """The name of the nearest folder that is not called `good`, `train` or the like."""
    return next((p.name for p in (folder, *folder.parents) if p.name and not _exact_role(p)), UNNAMED)


def _joined(root: Path, parts: dict[str, Dataset]) -> Dataset:
    """The classes as one data set, unless two of them may be one product's good and defective images."""
    samples = {name: part.train + part.test for name, part in parts.items()}
    unsure = {name for name, part in parts.items() if not (part.says_good or (part.test and not part.train))}
    unsure |= {name for name in parts if images_in(root / name) and not parts[name].says_good}
    images = {name: [s.image for s in some if not s.anomalous] for name, some in samples.items()}
    pairs = [pair for pair in look_alike_pairs(images) if unsure & set(pair)] if unsure else []
    names = {name: name for name in parts}
    for first, second in pairs:
        if not all(sample.masks for sample in samples[first] + samples[second]):
            raise UserError(
                f"{root}: '{first}' and '{second}' seem to show the same product, so one may hold defects. "
                "If so, rename them to good and bad. If both are good, move them into one folder good/, "
                "or into <class>/good/ to keep them as two classes"
            )
        # Masks say which images are good, and the folders are only batches of one product.
        names = {name: names[first] if old == names[second] else old for name, old in names.items()}
    with_good = {names[name] for name in parts if images[name]}
    if len(with_good) == 1 and all(sample.masks for some in samples.values() for sample in some):
        names = dict.fromkeys(parts, _class_name(root.resolve()))
    joined = Dataset(says_good=not unsure)
    for name, part in parts.items():
        joined.train += [replace(sample, class_name=names[name]) for sample in part.train]
        joined.test += [replace(sample, class_name=names[name]) for sample in part.test]
    return joined


def read_folders(root: Path, *, for_testing: bool = False) -> Dataset:
    """Reads a folder of one class, or a folder of classes.

    Args:
        root: the folder.
        for_testing: if there is no `test` folder, whether good images count as test images too.

    Returns:
        The training and test images.
    """
    absolute = root.resolve()
    name, role, children = _class_name(absolute), _exact_role(absolute), _children(root)
    if role in ("defect", "test", "masks") and not for_testing:
        raise UserError(f"{root}: its name says that it does not hold good training images")
    log_files_that_are_not_images(root)
    # A folder such as rejects/ may hold good/ beside the types of defect, also for each class.
    if role == "defect" and not any(map(_is_labelled, (root, *children))):
        return Dataset(test=_defective(root, name, []))
    if role == "good":
        _add(data := Dataset(named=False), _good(root, name), for_testing)
        return data

    classes = [child for child, role in children.items() if role is None]
    nested = any(_is_labelled(child) for child in classes)
    is_one_class = images_in(root) or _is_labelled(root) or _has_masks_for_all(root)
    if not classes or (is_one_class and not nested):
        return _read_class(root, name, for_testing)
    _leave_out(
        images_in(root) + [c for c in children if c not in classes], "it belongs to none of the classes"
    )
    return _joined(root, {child.name: _read_class(child, child.name, for_testing) for child in classes})
