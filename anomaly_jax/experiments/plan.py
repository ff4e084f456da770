"""What an experiment is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

Result = dict[str, Any]
"""What one run measured, as JSON: `mean` and `classes` as in metrics.json, and whatever is to be plotted."""

Trial = Callable[[ConfigDict, str | None, Path], Result]
"""Trains and tests one model. It takes a config, the value of `--data`, and a folder to resume from."""


@dataclass(frozen=True)
class Variant:
    label: str
    changes: Mapping[str, object] = field(default_factory=dict)
    paper: Mapping[str, Sequence[float | None]] = field(default_factory=dict)
    """The paper's percentages, in the order of the experiment's metrics: by class, or under "all"."""


@dataclass(frozen=True)
class Experiment:
    title: str
    recipe: str
    """The config that the variants change."""
    trial: Trial
    variants: Sequence[Variant]
    metrics: Sequence[str]
    plot: str = "metrics"
    """One of "metrics", "roc", "timelines" and "latents"."""
    by_class: bool = False
    seeds: int = 5
