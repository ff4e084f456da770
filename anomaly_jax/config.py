"""Loads a recipe by name or from a file, and applies a user's changes to it."""

import ast
import difflib
import math
import os
import runpy
from collections.abc import Container, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from ml_collections import ConfigDict

from anomaly_jax.errors import UserError

Config = TypeVar("Config")
ConfigSource: TypeAlias = str | os.PathLike[str] | ConfigDict

# A wheel holds the configs inside this package, and a checkout beside it.
_SHIPPED = next(p / "configs" for p in Path(__file__).parents[:2] if (p / "configs").is_dir())
_CLASS_NAMES = {"normal_classes"}
"""Text settings that take a whole number too, as many benchmarks number their classes."""


def flatten(config: Mapping[str, Any] | ConfigDict, prefix: str = "") -> dict[str, Any]:
    """Every setting under its dotted name."""
    flat = {}
    for key, value in config.items():
        nested = isinstance(value, Mapping | ConfigDict)
        flat.update(flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value})
    return flat


def shipped(folder: str = "") -> dict[str, Path]:
    return {path.stem: path for path in sorted((_SHIPPED / folder).glob("*.py"))}


def run_config(source: str | os.PathLike[str], kind: type[Config], folder: str = "") -> Config:
    """What `get_config()` returns, in a file or in the config of this name among the `shipped` ones."""
    path, known = Path(source), shipped(folder)
    if not path.is_file():
        name = path.stem if path.parent in (Path(), Path("configs", folder)) else None
        if name not in known:
            raise UserError(f"{source}: no such config file; the shipped configs are {', '.join(known)}")
        path = known[name]
    try:
        config = runpy.run_path(str(path))["get_config"]()
    except Exception as error:  # a config is the user's own code
        reason = f"{type(error).__name__}: {' '.join(str(error).split())}"
        raise UserError(f"{path}: its get_config() must return a {kind.__name__} ({reason})") from error
    if not isinstance(config, kind):
        raise UserError(f"{path}: its get_config() must return a {kind.__name__}")
    return config


def _shown(value: object) -> str:
    """On one short line, which an array or an image is not."""
    text = repr(value)
    fits = len(text) <= 80 and "\n" not in text
    return text if fits or isinstance(value, str) else f"a value of type {type(value).__name__}"


def _as_text(key: str, value: object) -> str:
    """None is the empty text, which switches a setting off."""
    if value is None:
        return ""
    if isinstance(value, str | os.PathLike):
        return str(os.fsdecode(value))
    if key in _CLASS_NAMES and isinstance(value, Integral) and not isinstance(value, bool):
        return str(value)
    raise UserError(f"config.{key} takes text (a name, or the path of a file or folder), not {_shown(value)}")


def _convert(key: str, value: Any, current: Any) -> Any:
    """`value` as the type of the setting that it replaces. Text is parsed."""
    if isinstance(current, str):
        return _as_text(key, value)
    try:
        parsed = ast.literal_eval(value.capitalize()) if isinstance(value, str) else value
    except (ValueError, SyntaxError, TypeError):
        parsed = value
    allowed = {float: (int, float), tuple: (tuple, list)}.get(type(current), (type(current),))
    parsed = parsed.item() if hasattr(parsed, "item") and math.prod(parsed.shape) == 1 else parsed
    if type(parsed) not in allowed:
        raise UserError(f"config.{key} takes a value like {current!r}, not {_shown(value)}")
    return type(current)(parsed)


def load_config(source: ConfigSource, changes: Mapping[str, Any] | None = None) -> ConfigDict:
    """A locked copy of a config.

    Args:
        source: the name of a shipped config, a Python file with `get_config()`, or a config.
        changes: new values by dotted name, such as `{"view.size": 336}`.
    """
    if not isinstance(source, str | os.PathLike | ConfigDict):
        raise UserError(f"config takes a name, a file or a ConfigDict, not {_shown(source)}")
    base = source if isinstance(source, ConfigDict) else run_config(source, ConfigDict)
    config = ConfigDict(base.to_dict()).lock()
    settings = flatten(config)
    for key, value in flatten(changes or {}).items():
        if key not in settings:
            close = difflib.get_close_matches(key, settings, n=1)
            raise UserError(f"config.{key} is not a setting" + "".join(f"; did you mean {x}?" for x in close))
        config.update_from_flattened_dict({key: _convert(key, value, settings[key])})
    return config


def require(condition: bool, message: str) -> None:
    """`message` starts with the name of the setting at fault."""
    if not condition:
        raise UserError(f"config.{message}")


def check_settings(
    config: ConfigDict, known: ConfigDict, choices: Mapping[str, tuple[Any, ...]], positive: Container[str]
) -> None:
    """Requires the settings of `known` and no others, each among its choices, and no negative number.

    `choices` and `positive` name a setting by its dotted name, or the last part of that.
    """
    settings, expected = flatten(config), flatten(known)
    for key in sorted(settings.keys() ^ expected.keys()):
        require(False, f"{key} is {'not a setting' if key in settings else 'missing'}")
    for key, value in settings.items():
        name = key.rpartition(".")[2]
        # A config file can put anything in a setting, as it does not pass through `_convert`.
        fits = value is not None and isinstance(value, str) == isinstance(expected[key], str)
        require(fits, f"{key} takes a value like {expected[key]!r}, not {_shown(value)}")
        if allowed := choices.get(key) or choices.get(name):
            require(value in allowed, f"{key} must be one of {', '.join(map(str, allowed))}, not {value!r}")
        elif isinstance(value, int | float):
            require(0 < value < math.inf or (value == 0 and name not in positive), f"{key} cannot be {value}")
