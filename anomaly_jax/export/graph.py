"""Turns a traced JAX function into an ONNX graph, and computes its constant parts in advance.

jax2onnx holds Orbax below the version that this project needs, and does not run on the newest JAX.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from anomaly_jax.export.operators import Value, aval_of, onnx, refuse_if, tensor_type, translate

if TYPE_CHECKING:
    from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto

_CALLS = {
    "jit": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_UNCHANGED = {"copy", "stop_gradient"}
_SMALL = 4096
"""A constant may grow to this many values when it is broadcast. Larger ones are left to the runtime."""


def declared(name: str, aval: ShapedArray | np.ndarray) -> ValueInfoProto:
    """Declares an input or an output of a graph, with the shape and the dtype of `aval`."""
    return onnx.helper.make_tensor_value_info(name, tensor_type(aval.dtype), aval.shape)


class Graph:
    """Nodes in order. The branches of a choice share the names and the constants of their `outer` graph."""

    def __init__(self, outer: "Graph | None" = None) -> None:
        self._root: Graph = outer._root if outer else self
        self._numbers = count()
        self._nodes: list[NodeProto] = []
        self._constant_casts: list[NodeProto] = []
        self._constants: dict[bytes, str] = {}
        self._tensors: list[TensorProto] = []

    def _new_name(self) -> str:
        return f"v{next(self._root._numbers)}"

    def _constant(self, value: np.ndarray) -> str:
        """Returns a constant's name. It is stored only once, and in float16 if that loses nothing."""
        key = hashlib.sha256(f"{value.dtype}{value.shape}".encode() + value.tobytes()).digest()
        if key not in self._constants:
            name = self._constants[key] = self._new_name()
            narrow = value.dtype == np.float32 and value.size > _SMALL and np.abs(value).max() < 65504
            if narrow and np.array_equal(half := value.astype(np.float16), value):
                value, name = half, f"{name}_half"
                cast = onnx.helper.make_node(
                    "Cast", [name], [self._constants[key]], to=tensor_type("float32")
                )
                self._constant_casts.append(cast)
            self._tensors.append(onnx.numpy_helper.from_array(value, name))
        return self._constants[key]

    def nodes(
        self, operator: str, inputs: Sequence[Value], outputs: int | list[str], **attributes: Any
    ) -> list[str]:
        """Adds a node with this many outputs, or with these. Returns their names."""
        names = [self._new_name() for _ in range(outputs)] if isinstance(outputs, int) else outputs
        sources = [x if isinstance(x, str) else self._root._constant(np.asarray(x)) for x in inputs]
        self._nodes.append(onnx.helper.make_node(operator, sources, names, **attributes))
        return names

    def __call__(self, operator: str, *inputs: Value, **attributes: Any) -> str:
        return self.nodes(operator, inputs, 1, **attributes)[0]

    def finish(
        self,
        inputs: list[ValueInfoProto],
        results: Sequence[Value],
        names: Sequence[str],
        avals: Sequence[ShapedArray],
    ) -> GraphProto:
        """Returns the ONNX graph, whose outputs are `results` under the given names."""
        for result, name in zip(results, names, strict=True):
            self.nodes("Identity", [result], [name])
        outputs = list(map(declared, names, avals))
        return onnx.helper.make_graph(
            self._constant_casts + self._nodes, self._new_name(), inputs, outputs, self._tensors
        )

    def _choose(
        self, index: Value, branches: Sequence[ClosedJaxpr], operands: list[Value], first: int = 0
    ) -> list[Value]:
        """Halves the branches at each choice, as protobuf limits how deep messages nest.

        An index out of range takes the nearest branch, as it does in `lax.switch`.
        """
        if len(branches) == 1:
            return self.run(branches[0], operands)
        middle, avals, graphs = len(branches) // 2, branches[0].out_avals, {}
        for side, some, start in (
            ("then_branch", branches[:middle], 0),
            ("else_branch", branches[middle:], middle),
        ):
            inner = Graph(self)
            results = inner._choose(index, some, operands, first + start)
            graphs[side] = inner.finish([], results, [self._new_name() for _ in avals], avals)
        return list(self.nodes("If", [self("Less", index, np.int32(first + middle))], len(avals), **graphs))

    def _unroll(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        """A `lax.map`, which is a scan that carries nothing. Its direction therefore does not matter."""
        body = equation.params["jaxpr"]
        # Only a carry leaves the loop without a new first axis.
        results = zip(equation.outvars, body.out_avals, strict=True)
        refuse_if(any(aval_of(outer).ndim == inner.ndim for outer, inner in results), equation, "has a carry")
        refuse_if(equation.params["length"] == 0, equation, "has no steps")
        mapped = [
            aval_of(outer).ndim > inner.ndim
            for outer, inner in zip(equation.invars, body.in_avals, strict=True)
        ]

        def part(x: Value, index: int) -> Value:
            return self("Gather", x, np.int64(index)) if isinstance(x, str) else np.asarray(x)[index]

        def stack(values: Sequence[Value]) -> Value:
            return self("Concat", *(self("Unsqueeze", x, np.zeros(1, int)) for x in values), axis=0)

        steps = []
        for index in range(equation.params["length"]):
            inputs = [part(x, index) if cut else x for x, cut in zip(operands, mapped, strict=True)]
            steps.append(self.run(body, inputs))
        return [stack(values) for values in zip(*steps, strict=True)]

    def _apply(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        primitive, name = equation.primitive, equation.primitive.name
        if name in _UNCHANGED:
            return operands
        if name in _CALLS:
            return self.run(equation.params[_CALLS[name]], operands)
        if name == "cond":
            return self._choose(operands[0], equation.params["branches"], operands[1:])
        if name == "scan":
            return self._unroll(equation, operands)
        inflates = name == "broadcast_in_dim" and aval_of(equation.outvars[0]).size > max(
            _SMALL, aval_of(equation.invars[0]).size
        )
        if inflates or any(isinstance(x, str) for x in operands):
            return translate(self, equation, operands)
        results = primitive.bind(*operands, **equation.params)
        return [np.asarray(x) for x in (results if primitive.multiple_results else [results])]

    def run(self, closed: ClosedJaxpr, operands: Sequence[Value]) -> list[Value]:
        """Adds a closed jaxpr, and returns its results."""
        jaxpr = closed.jaxpr
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *operands], strict=True))

        def read(atom: Var | Literal) -> Value:
            value = atom.val if isinstance(atom, Literal) else values[atom]
            return value if isinstance(value, str) else np.asarray(value, aval_of(atom).dtype)

        for equation in jaxpr.eqns:
            types = [aval_of(x).dtype for x in (*equation.invars, *equation.outvars)]
            is_random = any(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) for dtype in types)
            refuse_if(is_random, equation, "draws random numbers")
            values.update(
                zip(equation.outvars, self._apply(equation, list(map(read, equation.invars))), strict=True)
            )
        return list(map(read, jaxpr.outvars))
