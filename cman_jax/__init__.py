"""CMAN: an autoencoder, a density estimator and a memory that learn what is normal in images or video."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cman_jax.api import (
        ImageModel,
        Prediction,
        UserError,
        VectorModel,
        VideoModel,
        events,
        fit,
        live_events,
        load,
    )
    from cman_jax.outliers import CMAN

__all__ = [
    "CMAN",
    "ImageModel",
    "Prediction",
    "UserError",
    "VectorModel",
    "VideoModel",
    "events",
    "fit",
    "live_events",
    "load",
]


def __getattr__(name: str) -> Any:
    # Importing on first use keeps `cman_jax.losses` and `--help` light.
    if name in __all__:
        return getattr(import_module("cman_jax.outliers" if name == "CMAN" else "cman_jax.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
