"""Writes all steps from a camera's pixels to a verdict as ONNX, and checks the file against the model."""

import json
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from anomaly_jax.config import load_config
from anomaly_jax.data.images import MAX_PIXELS
from anomaly_jax.errors import UserError
from anomaly_jax.export.graph import Graph, declared
from anomaly_jax.export.operators import OPSET, onnx
from anomaly_jax.models.detector import Detector, EncodedImage
from anomaly_jax.models.terms import ImageScore
from anomaly_jax.ops.precision import contract
from anomaly_jax.ops.resample import cubic_matrix, linear_matrix
from anomaly_jax.system.extras import import_extra
from anomaly_jax.system.files import write_whole

log = logging.getLogger(__name__)

INPUT = "image"
OUTPUTS = "score", "threshold", "anomalous", "class_index", "anomaly_map"
TOLERANCE = 0.01
"""The largest relative difference between the exported score and the model's score."""
_TYPE_OUTPUTS = "defect_type", "type_map"
_TYPE_CELLS = 64
_IR_VERSION = 8
_Product = Callable[[Array, np.ndarray], Array]


def _product(planes: Array, matrix: np.ndarray) -> Array:
    return contract("chw,Ww->chW", planes, jnp.asarray(matrix))


def _product_of_bytes(planes: Array, matrix: np.ndarray) -> Array:
    """Pillow's, with weights of 22 bits. Float32 sums each half of them exactly, so ties round alike."""
    high, low = np.divmod(np.trunc(matrix * 2**22 + np.copysign(0.5, matrix)), 2**11)
    carry = jnp.floor((_product(planes, low) + 2**21) / 2**11)
    return jnp.floor((_product(planes, high) + carry) / 2**11).clip(0, 255)


def _scaled(planes: Array, rows: np.ndarray, columns: np.ndarray, product: _Product = _product) -> Array:
    """Pillow scales each row, and then each column."""
    for matrix in (columns, rows):
        planes = (planes if len(matrix) == planes.shape[-1] else product(planes, matrix)).swapaxes(1, 2)
    return planes


def _bilinear(planes: Array, height: int, width: int) -> Array:
    return _scaled(planes, linear_matrix(planes.shape[1], height), linear_matrix(planes.shape[2], width))


def _resize_image(pixels: Array, height: int, width: int, white: int | None) -> Array:
    """What Pillow does in `images.resize_image`, as products that can be traced."""
    planes = pixels.astype(jnp.float32).transpose(2, 0, 1)
    if white:
        planes = _bilinear(planes, height, width) / white
    else:
        rows, columns = (
            cubic_matrix(*sides, True) for sides in zip(planes.shape[1:], (height, width), strict=True)
        )
        planes = _scaled(planes, rows, columns, _product_of_bytes) / 255
    return jnp.broadcast_to(planes.transpose(1, 2, 0), (height, width, 3))


def _types(scored: ImageScore, anomalous: Array, count: int) -> tuple[Array, Array]:
    """The type at the peak of the map, and the type in each of 64×64 cells. Each is -1 if it is unknown."""
    coarse = jnp.asarray(scored.drawn_map())
    if scored.type_map is None:
        return jnp.int32(-1), jnp.full((_TYPE_CELLS,) * 2, -1, jnp.int32)
    types = jnp.where(anomalous, scored.type_map, -1)
    centres = (np.arange(_TYPE_CELLS) + 0.5) / _TYPE_CELLS
    rows, columns = (np.eye(side, dtype=np.float32)[(centres * side).astype(int)] for side in coarse.shape)
    chosen = _scaled(types[None].astype(jnp.float32), rows, columns)[0]
    cells = sum(jnp.where(chosen > index - 0.5, 1, 0) for index in range(count)) - jnp.int32(1)
    return jnp.where(coarse == coarse.max(), types, -1).max(), cells


def _verdict(model: Detector, terms: bool, pixels: Array) -> tuple[Array, ...]:
    """The outputs, from the same steps that `predict` runs. Only the class that is recognised is scored."""
    cut = partial(model.input_spec.cut, pixels, resize=_resize_image)  # type: ignore[arg-type]
    [resized] = cut()
    [encoding] = model.encode([resized], alone=True)
    [index] = model.classify([encoding])
    image = EncodedImage(encoding, resized, cut, (pixels.shape[0], pixels.shape[1]))
    image, score = model.before_choice(jnp.int32(index), image), model.scoring_fn()

    def as_class(index: int, name: str) -> tuple[Array, ...]:
        [scored] = score(name, [image])
        value, threshold = jnp.float32(scored.score), jnp.float32(model.calibrations[name].threshold)
        anomaly_map = _bilinear(jnp.asarray(scored.drawn_map())[None], *image.size)[0]
        outputs = value, threshold, value > threshold, jnp.int32(index), anomaly_map
        count = len(model.defect_types)
        values = [jnp.stack(list(scored.terms.values()))] if terms else []
        return (*outputs, *values, *(_types(scored, value > threshold, count) if count else ()))

    return jax.lax.switch(index, [partial(as_class, *entry) for entry in enumerate(model.classes)])


def _translate(model: Detector, probe: np.ndarray, terms: bool) -> bytes:
    traced = jax.make_jaxpr(partial(_verdict, model, terms))(probe)
    graph = Graph()
    names = (*OUTPUTS, *(["terms"] if terms else ()), *(_TYPE_OUTPUTS if model.defect_types else ()))
    finished = graph.finish([declared(INPUT, probe)], graph.run(traced, [INPUT]), names, traced.out_avals)
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    proto = onnx.helper.make_model(
        finished, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="rdcfa-jax"
    )
    pixel_thresholds = [calibration.pixel_threshold for calibration in model.calibrations.values()]
    facts = {"classes": list(model.classes), "pixel_thresholds": pixel_thresholds, "terms": model.terms}
    facts |= {"defect_types": model.defect_types, "model_id": model.id}
    onnx.helper.set_model_props(proto, {key: json.dumps(value) for key, value in facts.items()})
    return proto.SerializeToString()


def _check(model: Detector, data: bytes, probe: np.ndarray) -> None:
    """Raises a UserError if the exported graph and the model give different scores."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    session = import_extra("onnxruntime", "onnx").InferenceSession(data, providers=["CPUExecutionProvider"])
    [score] = session.run(["score"], {INPUT: probe})
    [verdict] = model.predict(probe)
    if not abs(score / verdict.score - 1) < TOLERANCE:
        raise UserError(
            f"the exported model scores a test pattern {score:.4f}, but the original model scores it "
            f"{verdict.score:.4f}; no file was written"
        )


def export(model: Detector, file: Path, *, size: tuple[int, int] | None, grey: bool, terms: bool) -> None:
    """See `ExportableDetector.export`."""
    if not (size := size or model.image_size):
        raise UserError("this model does not know the size of its images; give it with --size WIDTHxHEIGHT")
    if not (min(size) > 0 and size[0] * size[1] <= MAX_PIXELS):
        raise UserError(f"the image size must be from 1 to {MAX_PIXELS:,} pixels, not {size[1]}x{size[0]}")
    stored = sum(x.nbytes for x in jax.tree.leaves([model.state, [c.state for c in model.classes.values()]]))
    if stored > 1.8e9:
        raise UserError(f"this model has {stored / 1e9:.1f} GB, and one ONNX file holds at most 2 GB")
    model = replace(model, config=load_config(model.config, {"precision": "float32"}))
    white = model.input_spec.white
    dtype: type = np.uint16 if white else np.uint8
    probe = np.random.default_rng(0).integers(white or 255, size=(*size, 1 if grey else 3), dtype=dtype)
    data = _translate(model, probe, terms)
    _check(model, data, probe)
    write_whole(file, data)
    log.info(
        "Wrote %s (%.0f MB). Its input '%s' is %s of the shape %s",
        file,
        len(data) / 1e6,
        INPUT,
        probe.dtype,
        probe.shape,
    )
