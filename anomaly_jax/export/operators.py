"""The ONNX operators for each primitive of JAX that the models use.

A rule takes the graph, the equation and its operands. Each covers the forms that the models produce,
and refuses every other form.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeAlias, cast

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Var
from jax.lax import GatherScatterMode
from numpy.typing import DTypeLike

from anomaly_jax.errors import UserError
from anomaly_jax.system.extras import import_extra

if TYPE_CHECKING:
    import onnx

    from anomaly_jax.export.graph import Graph
else:
    onnx = import_extra("onnx", "onnx")

OPSET = 18
Value: TypeAlias = str | np.ndarray | np.generic
"""The name of a tensor in the graph, or a constant array."""
Rule = Callable[..., Value | Sequence[Value]]


def aval_of(variable: Var | Literal) -> ShapedArray:
    """The shape and the dtype of an input or an output of an eqn."""
    return cast(ShapedArray, variable.aval)


def tensor_type(dtype: DTypeLike) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def refuse_if(condition: bool, eqn: JaxprEqn, form: str) -> None:
    """Stops the export at a form of an operation that would be translated wrongly."""
    if condition:
        raise UserError(f"cannot export to ONNX: the operation '{eqn.primitive.name}' {form}")


def _ints(values: Iterable[int]) -> np.ndarray:
    return np.array(list(values), np.int64)


def _shape(eqn: JaxprEqn) -> tuple[int, ...]:
    return aval_of(eqn.outvars[0]).shape


def _reshape(graph: Graph, x: Value, shape: Sequence[int]) -> Value:
    return graph("Reshape", x, _ints(shape), allowzero=1) if isinstance(x, str) else x.reshape(shape)


def _transpose(graph: Graph, x: Value, order: Sequence[int]) -> Value:
    if list(order) == sorted(order):
        return x
    return graph("Transpose", x, perm=list(order)) if isinstance(x, str) else np.transpose(x, order)


def _new_shape(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    refuse_if(eqn.params["dimensions"] is not None, eqn, "also transposes")
    return _reshape(graph, x, _shape(eqn))


def _squeeze(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    return _reshape(graph, x, _shape(eqn))


def _permute(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    return _transpose(graph, x, eqn.params["permutation"])


def _concatenate(graph: Graph, eqn: JaxprEqn, *xs: Value) -> Value:
    return graph("Concat", *xs, axis=eqn.params["dimension"])


def _split(graph: Graph, eqn: JaxprEqn, x: Value) -> Sequence[Value]:
    return graph.nodes("Split", [x, _ints(eqn.params["sizes"])], len(eqn.outvars), axis=eqn.params["axis"])


def _stack(graph: Graph, eqn: JaxprEqn, *xs: Value) -> Value:
    axis = eqn.params["axis"]
    return graph("Concat", *(graph("Unsqueeze", x, _ints([axis])) for x in xs), axis=axis)


def _unstack(graph: Graph, eqn: JaxprEqn, x: Value) -> list[Value]:
    """JAX 0.12 traces a loop over an array as this."""
    return [graph("Gather", x, np.int64(i), axis=eqn.params["axis"]) for i in range(len(eqn.outvars))]


def _cast(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    new = eqn.params["new_dtype"]
    # ONNX does not define the result for a value that an integer cannot hold.
    refuse_if(new.kind != "f" and aval_of(eqn.invars[0]).dtype.kind == "f", eqn, f"turns floats into {new}")
    return graph("Cast", x, to=tensor_type(new))


def _broadcast(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    axes = list(eqn.params["broadcast_dimensions"])
    refuse_if(axes != sorted(axes), eqn, "also transposes")
    sizes = dict(zip(axes, aval_of(eqn.invars[0]).shape, strict=True))
    shape = tuple(sizes.get(axis, 1) for axis in range(len(_shape(eqn))))
    return (
        _reshape(graph, x, shape)
        if shape == _shape(eqn)
        else graph("Expand", _reshape(graph, x, shape), _ints(_shape(eqn)))
    )


def _dot(graph: Graph, eqn: JaxprEqn, a: Value, b: Value) -> Value:
    refuse_if(aval_of(eqn.outvars[0]).dtype != np.float32, eqn, "does not give float32")
    summed, batch = eqn.params["dimension_numbers"]
    matrices = []
    for side, x in enumerate((a, b)):
        shape = aval_of(eqn.invars[side]).shape
        free = [axis for axis in range(len(shape)) if axis not in (*summed[side], *batch[side])]
        groups = (summed[side], free) if side else (free, summed[side])
        sizes = [
            *(shape[axis] for axis in batch[side]),
            *(math.prod(shape[i] for i in axes) for axes in groups),
        ]
        matrices.append(_reshape(graph, _transpose(graph, x, [*batch[side], *groups[0], *groups[1]]), sizes))
    if aval_of(eqn.invars[0]).size == 0:
        return np.zeros(_shape(eqn), np.float32)
    return _reshape(graph, graph("MatMul", *matrices), _shape(eqn))


def _pads(eqn: JaxprEqn, padding: Sequence[Sequence[int]]) -> list[int]:
    pads = [sides[end] for end in (0, 1) for sides in padding]
    refuse_if(any(pad < 0 for pad in pads), eqn, "has negative padding")
    return pads


def _require_ones(eqn: JaxprEqn, *names: str) -> None:
    for name in names:
        refuse_if(any(x != 1 for x in np.ravel(eqn.params[name])), eqn, f"has a {name} other than 1")


def _pad(graph: Graph, eqn: JaxprEqn, x: Value, fill: Value) -> Value:
    padding = eqn.params["padding_config"]
    refuse_if(any(interior for _, _, interior in padding), eqn, "has interior padding")
    return graph("Pad", x, _ints(_pads(eqn, padding)), fill)


def _convolution(graph: Graph, eqn: JaxprEqn, x: Value, kernel: Value) -> Value:
    refuse_if(len(_shape(eqn)) != 4, eqn, "is not two-dimensional")
    refuse_if(aval_of(eqn.outvars[0]).dtype != np.float32, eqn, "does not give float32")
    _require_ones(eqn, "lhs_dilation", "rhs_dilation", "feature_group_count", "batch_group_count")
    inputs, weights, outputs = eqn.params["dimension_numbers"]
    operands = _transpose(graph, x, inputs), _transpose(graph, kernel, weights)
    y = graph("Conv", *operands, strides=eqn.params["window_strides"], pads=_pads(eqn, eqn.params["padding"]))
    return _transpose(graph, y, np.argsort(outputs).tolist())


def _pool(operator: str, graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    """Over the sides of (height, width) or of (n, height, width, channels)."""
    shape, flat = aval_of(eqn.invars[0]).shape, len(_shape(eqn)) == 2
    sides = (0, 1) if flat else (1, 2)
    window, strides, padding = (eqn.params[key] for key in ("window_dimensions", "window_strides", "padding"))
    others = [(window[i], strides[i], *padding[i]) for i in range(len(shape)) if i not in sides]
    only_sides = len(shape) in (2, 4) and all(other == (1, 1, 0, 0) for other in others)
    refuse_if(not only_sides, eqn, "is not over an image's height and width")
    refuse_if(any(max(padding[i]) >= window[i] for i in sides), eqn, "has padding as wide as its window")
    refuse_if(0 in _shape(eqn), eqn, "has a window that is larger than its input")
    _require_ones(eqn, "base_dilation", "window_dilation")
    window, strides, padding = ([values[i] for i in sides] for values in (window, strides, padding))
    x = _transpose(graph, _reshape(graph, x, (1, *shape, 1)) if flat else x, (0, 3, 1, 2))
    options = {"kernel_shape": window, "strides": strides, "pads": _pads(eqn, padding)}
    if operator == "sum":
        y = graph(
            "Mul", graph("AveragePool", x, count_include_pad=1, **options), np.float32(math.prod(window))
        )
    else:
        y = graph("MaxPool", x, **options)
    return _reshape(graph, _transpose(graph, y, (0, 2, 3, 1)), _shape(eqn))


def _slice(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    starts, ends = eqn.params["start_indices"], eqn.params["limit_indices"]
    return graph(
        "Slice", x, *map(_ints, (starts, ends, range(len(ends)), eqn.params["strides"] or [1] * len(ends)))
    )


def _gather(graph: Graph, eqn: JaxprEqn, x: Value, indices: Value) -> Value:
    """`take_along_axis`, on the last axis."""
    *leading, _ = aval_of(eqn.invars[0]).shape
    axes = eqn.params["dimension_numbers"]
    batched = [axis for axis, size in enumerate(leading) if size > 1 or axis in axes.operand_batching_dims]
    along_last_axis = (
        axes.start_index_map == (len(leading),)
        and set(eqn.params["slice_sizes"]) == {1}
        and axes.operand_batching_dims == tuple(batched)
        and axes.start_indices_batching_dims == tuple(range(len(batched)))
    )
    refuse_if(not along_last_axis, eqn, "is not a take_along_axis on the last axis")
    refuse_if(eqn.params["mode"] != GatherScatterMode.PROMISE_IN_BOUNDS, eqn, "allows indices out of bounds")
    rows = math.prod(leading)
    picked = graph(
        "GatherElements", _reshape(graph, x, (rows, -1)), _reshape(graph, indices, (rows, -1)), axis=1
    )
    return _reshape(graph, picked, _shape(eqn))


def _top_k(graph: Graph, eqn: JaxprEqn, x: Value) -> list[Value]:
    axis = eqn.params.get("axis", -1)  # JAX 0.7 has only the last
    values, indices = graph.nodes("TopK", [x, _ints([eqn.params["k"]])], 2, axis=axis)
    return [values, graph("Cast", indices, to=tensor_type("int32"))]


def _position(operator: str, graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    return graph(
        "Cast",
        graph(operator, x, axis=eqn.params["axes"][0], keepdims=0),
        to=tensor_type(eqn.params["index_dtype"]),
    )


def _reduce(operator: str, graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    return graph(operator, x, _ints(eqn.params["axes"]), keepdims=0, noop_with_empty_axes=1)


def _power(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    refuse_if(eqn.params["y"] != 2, eqn, "has an exponent other than 2")
    return graph("Mul", x, x)


def _select(graph: Graph, eqn: JaxprEqn, which: Value, *cases: Value) -> Value:
    refuse_if(
        aval_of(eqn.invars[0]).dtype != bool or len(cases) != 2,
        eqn,
        "is not a choice of two by true or false",
    )
    refuse_if(aval_of(eqn.invars[1]).dtype == bool, eqn, "has values of type bool")
    return graph("Where", which, cases[1], cases[0])


def _plain(operator: str, graph: Graph, eqn: JaxprEqn, *operands: Value) -> Value:
    types = {aval_of(x).dtype for x in eqn.invars}
    refuse_if(len(types) > 1 or aval_of(eqn.outvars[0]).dtype not in (*types, bool), eqn, "mixes types")
    return graph(operator, *operands)


def _same_name(*names: str) -> dict[str, Rule]:
    return {name: partial(_plain, name.capitalize()) for name in names}


_ON_FLOATS: dict[str, Rule] = {
    **_same_name("abs", "div", "exp", "floor", "log", "neg", "sign", "sqrt"),
    "argmax": partial(_position, "ArgMax"),
    "argmin": partial(_position, "ArgMin"),
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "erfc": lambda graph, eqn, x: graph("Sub", np.float32(1), graph("Erf", x)),
    "is_finite": lambda graph, eqn, x: graph("Less", graph("Abs", x), np.float32("inf")),
    "logistic": partial(_plain, "Sigmoid"),
    "reduce_sum": partial(_reduce, "ReduceSum"),
    "reduce_window_max": partial(_pool, "max"),
    "reduce_window_sum": partial(_pool, "sum"),
    "rsqrt": lambda graph, eqn, x: graph("Reciprocal", graph("Sqrt", x)),
}
_ON_NUMBERS: dict[str, Rule] = {
    **_same_name("add", "max", "min", "mul", "sub"),
    "clamp": lambda graph, eqn, low, x, high: graph("Min", graph("Max", x, low), high),
    "eq": partial(_plain, "Equal"),
    "gather": _gather,
    "ge": partial(_plain, "GreaterOrEqual"),
    "gt": partial(_plain, "Greater"),
    "integer_pow": _power,
    "lt": partial(_plain, "Less"),  # JAX 0.12 looks for negative indices before a gather
    "pad": _pad,
    "reduce_max": partial(_reduce, "ReduceMax"),
    "reduce_min": partial(_reduce, "ReduceMin"),
    "square": lambda graph, eqn, x: graph("Mul", x, x),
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


def translate(graph: Graph, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
    """Adds one equation to a graph, or raises a UserError that names its operation.

    Args:
        graph: the graph to add to.
        eqn: an equation of a jaxpr.
        operands: its inputs.

    Returns:
        Its results.
    """
    refuse_if(eqn.primitive.name not in OPERATORS, eqn, "has no translation")
    rule, types = OPERATORS[eqn.primitive.name]
    for x in eqn.invars:
        refuse_if(str(aval_of(x).dtype) not in types, eqn, f"has values of type {aval_of(x).dtype}")
    for x in eqn.outvars:
        refuse_if(str(aval_of(x).dtype) not in _ANY_TYPE, eqn, f"gives values of type {aval_of(x).dtype}")
    results = rule(graph, eqn, *operands)
    return results if isinstance(results, list) else [cast(Value, results)]
