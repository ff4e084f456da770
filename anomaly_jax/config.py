"""Loads a recipe by name or from a file, and applies a user's changes to it."""

import ast
import difflib
import math
import os
import runpy
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from numbers import Integral
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from ml_collections import ConfigDict

from anomaly_jax.errors import UserError

Config = TypeVar("Config")
ConfigSource: TypeAlias = str | os.PathLike[str] | ConfigDict

# A wheel holds the configs inside this package, and a checkout beside it.
_SHIPPED = next(p / "configs" for p in Path(__file__).parents[:2] if (p / "configs").is_dir())


def flatten(config: Mapping[str, Any] | ConfigDict, prefix: str = "") -> dict[str, Any]:
    """Every setting under its dotted name."""
    flat = {}
    for key, value in config.items():
        nested = isinstance(value, Mapping | ConfigDict)
        flat.update(flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value})
    return flat


def shipped(folder: str = "") -> dict[str, Path]:
    """The config files that come with the package, by name."""
    return {path.stem: path for path in sorted((_SHIPPED / folder).glob("*.py"))}


def run_config(source: str | os.PathLike[str], kind: type[Config], folder: str = "") -> Config:
    """Calls `get_config()` of a config file, or of the shipped config that has this name."""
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
    """A value as short text for a message. For an array or an image, only its type is shown."""
    text = repr(value)
    fits = len(text) <= 80 and "\n" not in text
    return text if fits or isinstance(value, str) else f"a value of type {type(value).__name__}"


def _as_text(key: str, value: object) -> str:
    """Converts a value to text. None becomes the empty string, which switches a setting off."""
    if value is None:
        return ""
    if isinstance(value, str | os.PathLike):
        return str(os.fsdecode(value))
    # Many benchmarks number their classes.
    if key.endswith("classes") and isinstance(value, Integral) and not isinstance(value, bool):
        return str(value)
    raise UserError(f"config.{key} takes text (a name, or the path of a file or folder), not {_shown(value)}")


def _convert(key: str, value: Any, current: object) -> object:
    """Converts `value` to the type of the setting that it replaces. Text is parsed."""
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
    return type(current)(parsed)  # type: ignore[call-arg]


def load_config(source: ConfigSource, changes: Mapping[str, object] | None = None) -> ConfigDict:
    """Loads a config and applies changes to it.

    Args:
        source: the name of a shipped config, a Python file with `get_config()`, or a config.
        changes: new values by dotted name, such as `{"view.size": 336}`.

    Returns:
        A new config. `source` is not changed.
    """
    if not isinstance(source, str | os.PathLike | ConfigDict):
        raise UserError(f"config takes a name, a file or a ConfigDict, not {_shown(source)}")
    base = source if isinstance(source, ConfigDict) else run_config(source, ConfigDict)
    config = ConfigDict(base.to_dict())
    settings = flatten(config)
    for key, value in flatten(changes or {}).items():
        if key not in settings:
            close = difflib.get_close_matches(key, settings, n=1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise UserError(f"config.{key} is not a setting{hint}")
        config.update_from_flattened_dict({key: _convert(key, value, settings[key])})
    return config


def require(condition: bool, message: str) -> None:
    """Raises a UserError unless `condition` holds. `message` starts with the name of the wrong setting."""
    if not condition:
        raise UserError(f"config.{message}")


def check_settings(
    config: ConfigDict, known: ConfigDict, choices: Mapping[str, tuple[object, ...]], positive: Container[str]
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


def _nested(settings: Mapping[str, object]) -> ConfigDict:
    """The inverse of `flatten`."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *groups, name = key.split(".")
        reduce(lambda node, group: node.setdefault(group, {}), groups, tree)[name] = value
    return ConfigDict(tree)


@dataclass(frozen=True)
class Schema:
    """The settings of a method, and which of them each of its recipes reads."""

    method: str
    defaults: Callable[[ConfigDict], ConfigDict]
    """Returns every setting with its default. A new setting's default must not change older models."""
    recipe_key: str
    """The setting that chooses the recipe."""
    read_only_by: Mapping[str, tuple[str, ...]]
    """For a setting or a group of them, the recipes that read it. All recipes read the others."""
    check: Callable[[ConfigDict], None]
    """Takes every setting, and raises a UserError for one that cannot work."""
    input_files: Callable[[ConfigDict], Iterable[Path]]
    """The files, other than the data, whose content decides the model."""
    terms_package: str

    def _filled(self, config: ConfigDict) -> ConfigDict:
        return _nested(flatten(self.defaults(config)) | flatten(config))

    def _unread(self, config: ConfigDict) -> set[str]:
        settings = flatten(config)
        recipe = settings[self.recipe_key]
        groups = [group for group, recipes in self.read_only_by.items() if recipe not in recipes]
        return {key for key in settings if any(f"{key}.".startswith(f"{group}.") for group in groups)}

    def _refuse_unread(self, config: ConfigDict, changed: Iterable[str]) -> None:
        recipe = f"{self.recipe_key} is '{flatten(config)[self.recipe_key]}'"
        for key in sorted(self._unread(config).intersection(changed)):
            raise UserError(f"config.{key} is not a setting of this recipe, in which {recipe}; remove it")

    def complete(self, config: ConfigDict) -> ConfigDict:
        """Exactly the settings that its recipe reads, with defaults for those that it lacks.

        This also migrates the config of a model that was saved before a setting was added.
        """
        filled = self._filled(config)
        unread = self._unread(filled)
        result = _nested({key: value for key, value in flatten(filled).items() if key not in unread})
        result.terms = result.get("terms", {})
        return result

    def configure(self, source: ConfigSource, changes: Mapping[str, object]) -> ConfigDict:
        """A user's config, checked and completed.

        Args:
            source: the name of a shipped config, a config file, or a config.
            changes: new values by dotted name. One that the recipe would ignore is refused.
        """
        given = load_config(source)
        if given.get("method") != self.method:
            raise UserError(f"the config's method is {given.get('method')!r}, not {self.method!r}")
        base, defaults = self._filled(given), flatten(self.defaults(given))
        config = load_config(base, changes)
        self.check(config)
        altered = [key for key, value in flatten(given).items() if value != defaults[key]]
        self._refuse_unread(base, altered)
        self._refuse_unread(config, flatten(changes))
        return self.complete(config).lock()
