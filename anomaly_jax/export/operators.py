"""The ONNX operators for each primitive of JAX that the models use.

A rule takes the graph, the equation and its operands. Each covers the forms that the models produce,
and refuses every other form.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from anomaly_jax.errors import UserError
from anomaly_jax.system.extras import import_extra

onnx = import_extra("onnx", "onnx")

OPSET = 18
Value = Any
"""The name of a tensor in the graph, or a constant array."""
Rule = Callable[..., Any]


def tensor_type(dtype: Any) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def refuse_if(condition: bool, equation: Any, form: str) -> None:
    """Stops the export at a form of an operation that would be translated wrongly."""
    if condition:
        raise UserError(f"cannot export to ONNX: the operation '{equation.primitive.name}' {form}")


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


def _new_shape(g: Any, e: Any, x: Value) -> Value:
    refuse_if(e.params["dimensions"] is not None, e, "also transposes")
    return _reshape(g, x, _shape(e))


def _squeeze(g: Any, e: Any, x: Value) -> Value:
    return _reshape(g, x, _shape(e))


def _permute(g: Any, e: Any, x: Value) -> Value:
    return _transpose(g, x, e.params["permutation"])


def _concatenate(g: Any, e: Any, *xs: Value) -> Value:
    return g("Concat", *xs, axis=e.params["dimension"])


def _split(g: Any, e: Any, x: Value) -> list[Value]:
    return g.nodes("Split", [x, _ints(e.params["sizes"])], len(e.outvars), axis=e.params["axis"])


def _stack(g: Any, e: Any, *xs: Value) -> Value:
    axis = e.params["axis"]
    return g("Concat", *(g("Unsqueeze", x, _ints([axis])) for x in xs), axis=axis)


def _unstack(g: Any, e: Any, x: Value) -> list[Value]:
    """JAX 0.12 traces a loop over an array as this."""
    return [g("Gather", x, np.int64(i), axis=e.params["axis"]) for i in range(len(e.outvars))]


def _cast(g: Any, e: Any, x: Value) -> Value:
    new = e.params["new_dtype"]
    # ONNX does not define the result for a value that an integer cannot hold.
    refuse_if(new.kind != "f" and e.invars[0].aval.dtype.kind == "f", e, f"turns floats into {new}")
    return g("Cast", x, to=tensor_type(new))


def _broadcast(g: Any, e: Any, x: Value) -> Value:
    axes = list(e.params["broadcast_dimensions"])
    refuse_if(axes != sorted(axes), e, "also transposes")
    sizes = dict(zip(axes, e.invars[0].aval.shape, strict=True))
    shape = tuple(sizes.get(axis, 1) for axis in range(len(_shape(e))))
    return (
        _reshape(g, x, shape) if shape == _shape(e) else g("Expand", _reshape(g, x, shape), _ints(_shape(e)))
    )


def _dot(g: Any, e: Any, a: Value, b: Value) -> Value:
    refuse_if(e.outvars[0].aval.dtype != np.float32, e, "does not give float32")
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


def _pads(e: Any, padding: Sequence[Sequence[int]]) -> list[int]:
    pads = [sides[end] for end in (0, 1) for sides in padding]
    refuse_if(any(pad < 0 for pad in pads), e, "has negative padding")
    return pads


def _require_ones(e: Any, *names: str) -> None:
    for name in names:
        refuse_if(any(x != 1 for x in np.ravel(e.params[name])), e, f"has a {name} other than 1")


def _pad(g: Any, e: Any, x: Value, fill: Value) -> Value:
    padding = e.params["padding_config"]
    refuse_if(any(interior for _, _, interior in padding), e, "has interior padding")
    return g("Pad", x, _ints(_pads(e, padding)), fill)


def _convolution(g: Any, e: Any, x: Value, kernel: Value) -> Value:
    refuse_if(len(_shape(e)) != 4, e, "is not two-dimensional")
    refuse_if(e.outvars[0].aval.dtype != np.float32, e, "does not give float32")
    _require_ones(e, "lhs_dilation", "rhs_dilation", "feature_group_count", "batch_group_count")
    inputs, weights, outputs = e.params["dimension_numbers"]
    operands = _transpose(g, x, inputs), _transpose(g, kernel, weights)
    y = g("Conv", *operands, strides=e.params["window_strides"], pads=_pads(e, e.params["padding"]))
    return _transpose(g, y, np.argsort(outputs).tolist())


def _pool(operator: str, g: Any, e: Any, x: Value) -> Value:
    """Over the sides of (height, width) or of (n, height, width, channels)."""
    shape, flat = e.invars[0].aval.shape, len(_shape(e)) == 2
    sides = (0, 1) if flat else (1, 2)
    window, strides, padding = (e.params[key] for key in ("window_dimensions", "window_strides", "padding"))
    others = [(window[i], strides[i], *padding[i]) for i in range(len(shape)) if i not in sides]
    only_sides = len(shape) in (2, 4) and all(other == (1, 1, 0, 0) for other in others)
    refuse_if(not only_sides, e, "is not over an image's height and width")
    refuse_if(any(max(padding[i]) >= window[i] for i in sides), e, "has padding as wide as its window")
    refuse_if(0 in _shape(e), e, "has a window that is larger than its input")
    _require_ones(e, "base_dilation", "window_dilation")
    window, strides, padding = ([values[i] for i in sides] for values in (window, strides, padding))
    x = _transpose(g, _reshape(g, x, (1, *shape, 1)) if flat else x, (0, 3, 1, 2))
    options = {"kernel_shape": window, "strides": strides, "pads": _pads(e, padding)}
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
    *leading, _ = e.invars[0].aval.shape
    axes = e.params["dimension_numbers"]
    batched = [axis for axis, size in enumerate(leading) if size > 1 or axis in axes.operand_batching_dims]
    along_last_axis = (
        axes.start_index_map == (len(leading),)
        and set(e.params["slice_sizes"]) == {1}
        and axes.operand_batching_dims == tuple(batched)
        and axes.start_indices_batching_dims == tuple(range(len(batched)))
    )
    refuse_if(not along_last_axis, e, "is not a take_along_axis on the last axis")
    refuse_if(e.params["mode"] != GatherScatterMode.PROMISE_IN_BOUNDS, e, "allows indices out of bounds")
    rows = math.prod(leading)
    picked = g("GatherElements", _reshape(g, x, (rows, -1)), _reshape(g, indices, (rows, -1)), axis=1)
    return _reshape(g, picked, _shape(e))


def _top_k(g: Any, e: Any, x: Value) -> list[Value]:
    axis = e.params.get("axis", -1)  # JAX 0.7 has only the last
    values, indices = g.nodes("TopK", [x, _ints([e.params["k"]])], 2, axis=axis)
    return [values, g("Cast", indices, to=tensor_type("int32"))]


def _position(operator: str, g: Any, e: Any, x: Value) -> Value:
    return g(
        "Cast", g(operator, x, axis=e.params["axes"][0], keepdims=0), to=tensor_type(e.params["index_dtype"])
    )


def _reduce(operator: str, g: Any, e: Any, x: Value) -> Value:
    return g(operator, x, _ints(e.params["axes"]), keepdims=0, noop_with_empty_axes=1)


def _power(g: Any, e: Any, x: Value) -> Value:
    refuse_if(e.params["y"] != 2, e, "has an exponent other than 2")
    return g("Mul", x, x)


def _select(g: Any, e: Any, which: Value, *cases: Value) -> Value:
    refuse_if(e.invars[0].aval.dtype != bool or len(cases) != 2, e, "is not a choice of two by true or false")
    refuse_if(e.invars[1].aval.dtype == bool, e, "has values of type bool")
    return g("Where", which, cases[1], cases[0])


def _plain(operator: str, g: Any, e: Any, *operands: Value) -> Value:
    types = {x.aval.dtype for x in e.invars}
    refuse_if(len(types) > 1 or e.outvars[0].aval.dtype not in (*types, bool), e, "mixes types")
    return g(operator, *operands)


def _same_name(*names: str) -> dict[str, Rule]:
    return {name: partial(_plain, name.capitalize()) for name in names}


_ON_FLOATS: dict[str, Rule] = {
    **_same_name("abs", "div", "exp", "floor", "log", "neg", "sign", "sqrt"),
    "argmax": partial(_position, "ArgMax"),
    "argmin": partial(_position, "ArgMin"),
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "erfc": lambda g, e, x: g("Sub", np.float32(1), g("Erf", x)),
    "is_finite": lambda g, e, x: g("Less", g("Abs", x), np.float32("inf")),
    "logistic": partial(_plain, "Sigmoid"),
    "reduce_sum": partial(_reduce, "ReduceSum"),
    "reduce_window_max": partial(_pool, "max"),
    "reduce_window_sum": partial(_pool, "sum"),
    "rsqrt": lambda g, e, x: g("Reciprocal", g("Sqrt", x)),
}
_ON_NUMBERS: dict[str, Rule] = {
    **_same_name("add", "max", "min", "mul", "sub"),
    "clamp": lambda g, e, low, x, high: g("Min", g("Max", x, low), high),
    "eq": partial(_plain, "Equal"),
    "gather": _gather,
    "ge": partial(_plain, "GreaterOrEqual"),
    "gt": partial(_plain, "Greater"),
    "integer_pow": _power,
    "lt": partial(_plain, "Less"),  # JAX 0.12 looks for negative indices before a gather
    "pad": _pad,
    "reduce_max": partial(_reduce, "ReduceMax"),
    "reduce_min": partial(_reduce, "ReduceMin"),
    "square": lambda g, e, x: g("Mul", x, x),
    "top_k": _top_k,
}
_ON_ANY_TYPE: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "convert_element_type": _cast,
    "reshape": _new_shape,
    "slice": _slice,
    "split": _split,
    "squeeze": _squeeze,
    "stack": _stack,
    "transpose": _permute,
    "unstack": _unstack,
}

_ANY_TYPE = {"bool", "float16", "float32", "int32", "uint8", "uint16"}
OPERATORS: dict[str, tuple[Rule, set[str]]] = {
    **{name: (rule, {"float32"}) for name, rule in _ON_FLOATS.items()},
    **{name: (rule, {"float32", "int32"}) for name, rule in _ON_NUMBERS.items()},
    **{name: (rule, _ANY_TYPE) for name, rule in _ON_ANY_TYPE.items()},
    "or": (partial(_plain, "Or"), {"bool"}),
    "select_n": (_select, {"bool", "float32", "int32"}),
}
"""Each rule, and the types of operand that it takes."""


def translate(graph: Any, equation: Any, operands: Sequence[Value]) -> list[Value]:
    """Adds one equation to a graph, or raises a UserError that names its operation.

    Args:
        graph: a `Graph`.
        equation: of a jaxpr.
        operands: its inputs.

    Returns:
        Its results.
    """
    refuse_if(equation.primitive.name not in OPERATORS, equation, "has no translation")
    rule, types = OPERATORS[equation.primitive.name]
    for x in equation.invars:
        refuse_if(str(x.aval.dtype) not in types, equation, f"has values of type {x.aval.dtype}")
    for x in equation.outvars:
        refuse_if(str(x.aval.dtype) not in _ANY_TYPE, equation, f"gives values of type {x.aval.dtype}")
    results = rule(graph, equation, *operands)
    return results if equation.primitive.multiple_results else [results]
