"""Imports what only an extra installs."""

from importlib import import_module
from types import ModuleType

from anomaly_jax.errors import UserError


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports `module`, or raises a UserError that names the extra to install."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{module} is missing: install rdcfa-jax with its extra, as in pip install '.[{extra}]'"
        ) from error
