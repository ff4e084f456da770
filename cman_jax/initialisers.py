"""Flax initialisers that NumPy can run too.

In `module.init` they are ordinary initialisers. But JAX compiles a program for every array that it draws.
For the MNIST network that takes 6 seconds on a CPU, even with its cheapest random generator, so training
runs the same initialisers through `init_with_numpy`, which compiles nothing.
"""

import math
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

Tree = TypeVar("Tree")
Shape = tuple[int, ...]
Uniform = Callable[[Shape], Array | np.ndarray]
"""Draws an array of values from 0 to 1, with JAX or with NumPy."""
Distribution = Callable[[Uniform, Shape], Array | np.ndarray]
Initialiser = Callable[[Array | None, Shape], Array]

_declared: ContextVar[list[tuple[Array, Distribution]]] = ContextVar("declared")
"""While `init_with_numpy` runs: each array that was initialised, with its distribution."""


def _initialiser(distribution: Distribution) -> Initialiser:
    def init(key: Array | None, shape: Shape) -> Array:
        value = jnp.asarray(distribution(partial(jax.random.uniform, key), shape))  # type: ignore[arg-type]
        _declared.get([]).append((value, distribution))
        return value

    return init


zeros = _initialiser(lambda _, shape: np.zeros(shape, np.float32))
ones = _initialiser(lambda _, shape: np.ones(shape, np.float32))
unit_uniform = _initialiser(lambda uniform, shape: uniform(shape))


def pytorch_uniform(fan_in: float) -> Initialiser:
    """Uniform between ±1/sqrt(fan_in). This is PyTorch's default, which the published settings assume."""
    return _initialiser(lambda uniform, shape: (2 * uniform(shape) - 1) / math.sqrt(fan_in))


def init_with_numpy(init: Callable[[Array], Tree], seed: int) -> Tree:
    """Traces an initialisation to learn the distribution of each array, and draws the arrays with NumPy.

    Args:
        init: takes a random key and returns variables. It may use only this file's initialisers.
        seed: for NumPy's random generator.

    Returns:
        The tree that `init` returns, with NumPy arrays.
    """
    declared: list[tuple[Array, Distribution]] = []
    traced: list[Tree] = []
    token = _declared.set(declared)
    try:
        jax.eval_shape(lambda: traced.append(init(jax.random.key(0))))
    finally:
        _declared.reset(token)
    distributions = {id(array): distribution for array, distribution in declared}
    random = np.random.default_rng(seed)

    def uniform(shape: Shape) -> np.ndarray:
        return random.random(shape, dtype=np.float32)

    return jax.tree.map(lambda array: distributions[id(array)](uniform, array.shape), traced[0])
