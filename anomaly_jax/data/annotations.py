"""Draws the polygons and boxes of LabelMe and COCO files as masks."""

import json
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from anomaly_jax.data.images import MAX_PIXELS
from anomaly_jax.data.layout.listing import files_under
from anomaly_jax.errors import UserError

log = logging.getLogger(__name__)


class _Shape(NamedTuple):
    kind: str
    """As LabelMe names it."""
    points: Sequence[Sequence[float]]
    """Each is x and then y."""


class _Annotated(NamedTuple):
    names: list[str]
    """The paths that the image may have, the likeliest first."""
    width: int
    height: int
    shapes: list[_Shape]


def _labelme(file: Path, content: dict[str, Any]) -> Iterator[_Annotated]:
    shapes = [_Shape(shape.get("shape_type") or "polygon", shape["points"]) for shape in content["shapes"]]
    # Users rename an image together with its file, which leaves the old name inside.
    name = PureWindowsPath(content["imagePath"])
    names = [file.with_suffix(name.suffix).name, str(name)]
    yield _Annotated(names, content["imageWidth"], content["imageHeight"], shapes)


def _coco_shapes(annotation: dict[str, Any]) -> list[_Shape]:
    """Its polygons. If it has none, or only a run-length mask, its box."""
    polygons = annotation.get("segmentation")
    if isinstance(polygons, list) and any(polygons):
        return [_Shape("polygon", np.reshape(polygon, (-1, 2)).tolist()) for polygon in polygons if polygon]
    left, top, width, height = map(float, annotation["bbox"])
    return [_Shape("rectangle", [(left, top), (left + width, top + height)])]


def _coco(content: dict[str, Any]) -> Iterator[_Annotated]:
    shapes: dict[str, list[_Shape]] = {str(image["id"]): [] for image in content["images"]}
    for annotation in content["annotations"]:
        shapes[str(annotation["image_id"])] += _coco_shapes(annotation)
    for image in content["images"]:
        yield _Annotated([image["file_name"]], image["width"], image["height"], shapes[str(image["id"])])


def _drawn(annotated: _Annotated) -> np.ndarray:
    width, height = int(annotated.width), int(annotated.height)
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(f"the image size is {width}×{height}")
    mask = Image.new("L", (width, height))
    draw = ImageDraw.Draw(mask)
    for kind, given in annotated.shapes:
        points = [(float(x), float(y)) for x, y in given]
        if not np.isfinite(points).all():
            raise ValueError(f"a point of {annotated.names[0]} is not a finite number")
        if kind in ("rectangle", "mask"):
            draw.rectangle([*np.min(points, axis=0), *np.max(points, axis=0)], fill=255)
        elif kind == "circle":
            draw.circle(points[0], math.dist(*points), fill=255)
        elif kind in ("line", "linestrip"):
            draw.line(points, fill=255, width=3)
        elif kind in ("point", "points"):
            draw.point(points, fill=255)
        else:
            draw.polygon(points, fill=255)
    if not mask.getbbox():
        raise ValueError(f"the shapes of {annotated.names[0]} lie outside the image")
    return np.asarray(mask)


def _image_of(file: Path, names: list[str], images: Sequence[Path]) -> Path | None:
    """The image at that path from the file's folder, or else the one whose path ends most like it."""
    for parts in (PureWindowsPath(name).parts for name in names):
        beside = file.parent.joinpath(*parts).resolve()
        if found := [image for image in images if image.name == parts[-1] and image.resolve() == beside]:
            return found[0]
        for length in range(len(parts), 0, -1):
            found = [image for image in images if image.parts[-length:] == parts[-length:]]
            if len(found) > 1:
                raise UserError(f"{file}: '{parts[-1]}' may be {found[0]} or {found[1]}; rename one of them")
            if found:
                return found[0]
    return None


def _read(file: Path) -> Iterator[_Annotated]:
    content = json.loads(file.read_bytes())
    if isinstance(content, dict) and "shapes" in content:
        yield from _labelme(file, content)
    elif isinstance(content, dict) and "annotations" in content:
        yield from _coco(content)
    else:
        log.warning("Skipping %s: it is neither a LabelMe file nor a COCO file", file)


def annotation_masks(root: Path, images: Sequence[Path]) -> dict[Path, list[np.ndarray]]:
    """Reads every LabelMe and COCO file under `root`.

    Returns:
        For each of the images that has any shapes, a mask from each file that names it.
    """
    masks: dict[Path, list[np.ndarray]] = {}
    for file in (path for path in files_under(root) if path.suffix.lower() == ".json"):
        missing = []
        try:
            for annotated in (entry for entry in _read(file) if entry.shapes):
                if image := _image_of(file, annotated.names, images):
                    masks.setdefault(image, []).append(_drawn(annotated))
                else:
                    missing.append(annotated.names[-1])
        except UserError:
            raise
        except KeyError as error:
            raise UserError(f"{file}: is not a complete LabelMe or COCO file; {error} is missing") from error
        except (ValueError, TypeError, AttributeError, IndexError, OverflowError) as error:
            raise UserError(f"{file}: cannot be read as a LabelMe or COCO file ({error})") from error
        if missing:
            log.warning("%s: %d of its images are not here, such as %s", file, len(missing), missing[0])
    return masks
