"""Turns a model's typed state into the nested dicts of a saved model, and back."""

from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Any, TypeAlias, get_args, get_origin

from flax import serialization

ArrayTree: TypeAlias = dict[str, Any]
"""Nested dicts with arrays as their leaves, such as Flax's parameters."""


def _is_record(kind: object) -> bool:
    return isinstance(kind, type) and hasattr(kind, "_fields")


def _without_none(tree: object) -> object:
    if not isinstance(tree, Mapping):
        return tree
    return {key: _without_none(value) for key, value in tree.items() if value is not None}


def to_tree(state: object) -> Any:
    """A named tuple becomes a dict of its fields, and a list a dict of its indices. None is left out."""
    return _without_none(serialization.to_state_dict(state)) if state is not None else {}


def from_tree(kind: Any, tree: Any) -> Any:
    """The inverse of `to_tree`.

    Args:
        kind: the type of the result. Of a union of named tuples, it is the one with the tree's fields.

    >>> from_tree(list[int], {"1": 7, "0": 5})
    [5, 7]
    """
    if isinstance(kind, UnionType):
        options = [option for option in get_args(kind) if option is not NoneType]
        fitting = (x for x in options if not _is_record(x) or tree.keys() <= set(x._fields))
        return from_tree(next(fitting), tree)
    if _is_record(kind):
        return kind(**{name: from_tree(kind.__annotations__[name], value) for name, value in tree.items()})
    if get_origin(kind) is list:
        return [from_tree(get_args(kind)[0], tree[str(index)]) for index in range(len(tree))]
    if get_origin(kind) is dict:
        return {key: from_tree(get_args(kind)[1], value) for key, value in tree.items()}
    return None if kind is NoneType else tree
