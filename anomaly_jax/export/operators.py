"""The ONNX operators for each primitive of JAX that the models use.

A rule takes the graph, the equation and its operands. Each covers the forms that the models produce.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from anomaly_jax.extras import import_extra

onnx = import_extra("onnx", "onnx")

OPSET = 18
Value = Any
"""The name of a tensor in the graph, or a constant array."""


def tensor_type(dtype: Any) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _ints(values: Any) -> np.ndarray:
    return np.array(list(values), np.int64)


def _shape(equation: Any) -> tuple[int, ...]:
    return equation.outvars[0].aval.shape


def _reshape(g: Any, x: Value, shape: Sequence[int]) -> Value:
    return g("Reshape", x, _ints(shape), allowzero=1) if isinstance(x, str) else x.reshape(shape)


def _transpose(g: Any, x: Value, order: Sequence[int]) -> Value:
    if list(order) == sorted(order):
        return x
    return g("Transpose", x, perm=list(order)) if isinstance(x, str) else x.transpose(order)


def _broadcast(g: Any, e: Any, x: Value) -> Value:
    sizes = dict(zip(e.params["broadcast_dimensions"], e.invars[0].aval.shape, strict=True))
    shape = tuple(sizes.get(axis, 1) for axis in range(len(_shape(e))))
    return (
        _reshape(g, x, shape) if shape == _shape(e) else g("Expand", _reshape(g, x, shape), _ints(_shape(e)))
    )


def _dot(g: Any, e: Any, a: Value, b: Value) -> Value:
    summed, batch = e.params["dimension_numbers"]
    matrices = []
    for side, x in enumerate((a, b)):
        shape = e.invars[side].aval.shape
        free = [axis for axis in range(len(shape)) if axis not in (*summed[side], *batch[side])]
        groups = (summed[side], free) if side else (free, summed[side])
        sizes = [
            *(shape[axis] for axis in batch[side]),
            *(math.prod(shape[i] for i in axes) for axes in groups),
        ]
        matrices.append(_reshape(g, _transpose(g, x, [*batch[side], *groups[0], *groups[1]]), sizes))
    if e.invars[0].aval.size == 0:
        return np.zeros(_shape(e), np.float32)
    return _reshape(g, g("MatMul", *matrices), _shape(e))


def _pads(padding: Sequence[Sequence[int]]) -> list[int]:
    return [sides[end] for end in (0, 1) for sides in padding]


def _convolution(g: Any, e: Any, x: Value, kernel: Value) -> Value:
    inputs, weights, outputs = e.params["dimension_numbers"]
    operands = _transpose(g, x, inputs), _transpose(g, kernel, weights)
    y = g("Conv", *operands, strides=e.params["window_strides"], pads=_pads(e.params["padding"]))
    return _transpose(g, y, np.argsort(outputs).tolist())


def _pool(operator: str, g: Any, e: Any, x: Value) -> Value:
    """Over the sides of (height, width) or of (n, height, width, channels)."""
    shape, flat = e.invars[0].aval.shape, len(_shape(e)) == 2
    window, strides, padding = (
        e.params[key] if flat else e.params[key][1:3]
        for key in ("window_dimensions", "window_strides", "padding")
    )
    x = _transpose(g, _reshape(g, x, (1, *shape, 1)) if flat else x, (0, 3, 1, 2))
    options = {"kernel_shape": window, "strides": strides, "pads": _pads(padding)}
    if operator == "sum":
        y = g("Mul", g("AveragePool", x, count_include_pad=1, **options), np.float32(math.prod(window)))
    else:
        y = g("MaxPool", x, **options)
    return _reshape(g, _transpose(g, y, (0, 2, 3, 1)), _shape(e))


def _slice(g: Any, e: Any, x: Value) -> Value:
    starts, ends = e.params["start_indices"], e.params["limit_indices"]
    return g(
        "Slice", x, *map(_ints, (starts, ends, range(len(ends)), e.params["strides"] or [1] * len(ends)))
    )


def _gather(g: Any, e: Any, x: Value, indices: Value) -> Value:
    """`take_along_axis`, on the last axis."""
    rows = math.prod(e.invars[0].aval.shape[:-1])
    picked = g("GatherElements", _reshape(g, x, (rows, -1)), _reshape(g, indices, (rows, -1)), axis=1)
    return _reshape(g, picked, _shape(e))


def _top_k(g: Any, e: Any, x: Value) -> list[Value]:
    values, indices = g.nodes("TopK", [x, _ints([e.params["k"]])], 2)
    return [values, g("Cast", indices, to=tensor_type("int32"))]


def _position(operator: str, g: Any, e: Any, x: Value) -> Value:
    return g("Cast", g(operator, x, axis=e.params["axes"][0], keepdims=0), to=tensor_type("int32"))


def _reduce(operator: str, g: Any, e: Any, x: Value) -> Value:
    return g(operator, x, _ints(e.params["axes"]), keepdims=0, noop_with_empty_axes=1)


def _power(g: Any, e: Any, x: Value) -> Value:
    return g("Mul", x, x) if e.params["y"] == 2 else g("Pow", x, np.float32(e.params["y"]))


def _plain(operator: str, g: Any, e: Any, *operands: Value) -> Value:
    return g(operator, *operands)


_SAME_NAME = "abs", "add", "and", "div", "erf", "exp", "floor", "log", "max", "min", "mul", "neg", "not", "or"
_SAME_NAME += "round", "sign", "sqrt", "sub", "tanh"  # type: ignore[assignment]
_RENAMED = {"eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less"}
_RENAMED |= {"logistic": "Sigmoid", **{name: name.capitalize() for name in _SAME_NAME}}

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: partial(_plain, operator) for name, operator in _RENAMED.items()},
    **{f"reduce_{name}": partial(_reduce, f"Reduce{name.capitalize()}") for name in ("max", "min", "sum")},
    **{f"reduce_window_{name}": partial(_pool, name) for name in ("max", "sum")},
    **dict.fromkeys(("reshape", "squeeze"), lambda g, e, x: _reshape(g, x, _shape(e))),
    "argmax": partial(_position, "ArgMax"),
    "argmin": partial(_position, "ArgMin"),
    "broadcast_in_dim": _broadcast,
    "clamp": lambda g, e, low, x, high: g("Min", g("Max", x, low), high),
    "concatenate": lambda g, e, *xs: g("Concat", *xs, axis=e.params["dimension"]),
    "conv_general_dilated": _convolution,
    "convert_element_type": lambda g, e, x: g("Cast", x, to=tensor_type(e.params["new_dtype"])),
    "dot_general": _dot,
    "erfc": lambda g, e, x: g("Sub", np.float32(1), g("Erf", x)),
    "gather": _gather,
    "integer_pow": _power,
    "is_finite": lambda g, e, x: g("Less", g("Abs", x), np.float32("inf")),
    "ne": lambda g, e, a, b: g("Not", g("Equal", a, b)),
    "pad": lambda g, e, x, fill: g("Pad", x, _ints(_pads(e.params["padding_config"])), fill),
    "rsqrt": lambda g, e, x: g("Reciprocal", g("Sqrt", x)),
    "select_n": lambda g, e, which, no, yes: g("Where", which, yes, no),
    "slice": _slice,
    "split": lambda g, e, x: g.nodes(
        "Split", [x, _ints(e.params["sizes"])], len(e.outvars), axis=e.params["axis"]
    ),
    "square": lambda g, e, x: g("Mul", x, x),
    "stack": lambda g, e, *xs: g(
        "Concat", *(g("Unsqueeze", x, _ints([e.params["axis"]])) for x in xs), axis=e.params["axis"]
    ),
    "top_k": _top_k,
    "transpose": lambda g, e, x: _transpose(g, x, e.params["permutation"]),
    "unstack": lambda g, e, x: [
        g("Gather", x, np.int64(i), axis=e.params["axis"]) for i in range(len(e.outvars))
    ],
}
