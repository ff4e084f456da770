"""What every trained model does, whatever it looks at: calibrate, save and load."""

import os
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.config import Schema
from anomaly_jax.data.dataset_stats import short_digests
from anomaly_jax.data.tiling import InputSpec, TileLayout
from anomaly_jax.errors import UserError
from anomaly_jax.models import saved_model
from anomaly_jax.models.calibration import Calibration
from anomaly_jax.models.examples import EXAMPLES, Examples
from anomaly_jax.models.state import ArrayTree, from_tree, to_tree
from anomaly_jax.models.terms import ExtraTerms, TermState

State = TypeVar("State")
ClassState = TypeVar("ClassState")


@dataclass(frozen=True, eq=False)
class ProductClass(Generic[ClassState]):
    """What a model knows about one class."""

    calibration: Calibration
    state: ClassState = field(repr=False)
    """The method's arrays for this class."""
    terms: dict[str, TermState] = field(default_factory=dict, repr=False)
    """The extra terms of its score."""
    layout: TileLayout = field(default_factory=TileLayout)
    examples_key: str = ""
    grey: bool | None = None
    """Whether its training images were grey. None if that is unknown, or if only some were."""


def _write_class(name: str, product: ProductClass) -> tuple[dict[str, object], ArrayTree]:
    """Its entry in the manifest, and its arrays."""
    entry = {"name": name, "tiles": product.layout.tiles, "examples_key": product.examples_key}
    mask = {"ignored": product.layout.ignored, "fill": product.layout.fill}
    arrays = to_tree(product.state) | to_tree({"terms": product.terms} | mask)
    return entry | {"grey": product.grey} | asdict(product.calibration), arrays


def _read_class(entry: dict[str, Any], arrays: ArrayTree, state_type: object) -> ProductClass:
    rows, columns = entry.pop("tiles")
    return ProductClass(
        layout=TileLayout((rows, columns), arrays.pop("ignored", None), arrays.pop("fill", None)),
        terms=from_tree(dict[str, TermState], arrays.pop("terms", {})),
        state=from_tree(state_type, arrays),
        examples_key=entry.pop("examples_key"),
        grey=entry.pop("grey", None),
        calibration=Calibration(**entry),
    )


@dataclass(frozen=True, eq=False, repr=False)
class BaseModel(ABC, Generic[State, ClassState]):
    """A trained model. It never changes: `calibrate` and the like return a new one."""

    schema: ClassVar[Schema]
    state_type: ClassVar[object]
    class_state_type: ClassVar[object]
    unit: ClassVar[str] = "images"
    """What it scores."""

    config: ConfigDict
    input_spec: InputSpec
    classes: dict[str, ProductClass[ClassState]]
    state: State
    """The arrays that the classes share."""
    run: str
    """Identifies the config and the data that it was trained with."""
    examples: Examples | None = None
    cache: Path | None = None
    """A folder in which to keep what is slow to compute about an input."""
    image_size: tuple[int, int] | None = None
    """The usual height and width of the training images."""
    trained_on: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """The `short_digests` of the images or videos that it has learnt, so that a test can leave them out."""

    def __repr__(self) -> str:
        return f"<{self.schema.method} model of {', '.join(self.classes)}>"

    def __getstate__(self) -> dict[str, object]:
        # What is cached on a device is rebuilt when needed.
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}

    @property
    @abstractmethod
    def base_terms(self) -> dict[str, float]:
        """The name and the weight of each of the method's own terms, which add up to its base score."""

    @cached_property
    def extra_terms(self) -> ExtraTerms:
        return ExtraTerms(self.schema.terms_package, self.config)

    @property
    def terms(self) -> tuple[str, ...]:
        """The names of all the terms of a score."""
        return (*self.base_terms, *self.extra_terms.names)

    @property
    def calibrations(self) -> dict[str, Calibration]:
        return {name: product.calibration for name, product in self.classes.items()}

    def has_learnt(self, digest: bytes) -> bool:
        """Whether the image or video with this SHA-256 of its pixels was among the training data."""
        return bool(short_digests([digest])[0] in self.trained_on)

    @abstractmethod
    def fit_thresholds(self, data: Any) -> dict[str, float]:
        """The thresholds that best tell labelled data apart, by class."""

    def calibrate(
        self, *, false_alarm_rate: float | None = None, threshold: float | None = None, data: object = None
    ) -> Self:
        """Chooses other thresholds, in one of three ways.

        Args:
            false_alarm_rate: the share of good images that may raise an alarm.
            threshold: one threshold for every class; 1 is a typical good image.
            data: labelled defects, and optionally good images, which the thresholds should tell apart.

        Returns:
            A new model that gives the same scores.
        """
        if [false_alarm_rate is None, threshold is None, data is None].count(False) != 1:
            raise UserError("give exactly one of a false-alarm rate, a threshold and labelled data")
        new = self.calibrations
        if false_alarm_rate is not None:
            new = {name: old.at_rate(false_alarm_rate) for name, old in new.items()}
        elif threshold is not None:
            new = {name: old.at_threshold(float(threshold)) for name, old in new.items()}
        else:
            new |= {name: new[name].at_threshold(value) for name, value in self.fit_thresholds(data).items()}
        classes = {name: replace(product, calibration=new[name]) for name, product in self.classes.items()}
        return replace(self, classes=classes)

    def describe(self) -> list[str]:
        """A line for each class, with its threshold and the false-alarm rate that its images support."""
        return [f"{name}: {own.describe(self.unit)}" for name, own in self.calibrations.items()]

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Writes the model, with everything that it needs to run.

        Args:
            folder: where to write it.
            overwrite: whether to replace another model in that folder.
        """
        entries, arrays = zip(*(_write_class(*item) for item in self.classes.items()), strict=True)
        description = {
            "method": self.schema.method,
            "run": self.run,
            "config": self.config.to_dict(),
            "view": asdict(self.input_spec),
            "image_size": self.image_size,
            "classes": entries,
        }
        stored = to_tree({"shared": self.state, "classes": arrays, "trained_on": self.trained_on})
        saved_model.write(Path(folder), description, stored, overwrite)

    @classmethod
    def migrate(cls, arrays: ArrayTree, format_version: int) -> ArrayTree:
        """The arrays of a saved model, under the names that they have in the present format."""
        return arrays

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Opens a saved model, and the examples of its run if they lie beside it."""
        manifest, arrays = saved_model.read(Path(folder), cls.schema.method)
        arrays = cls.migrate(arrays, manifest["format_version"])
        classes = {}
        for index, entry in enumerate(manifest["classes"]):
            name, own = entry.pop("name"), arrays.get("classes", {}).get(str(index), {})
            classes[name] = _read_class(entry, own, cls.class_state_type)
        size = manifest.get("image_size")
        return cls(
            config=cls.schema.complete(ConfigDict(manifest["config"])),
            input_spec=InputSpec(**manifest["view"]),
            classes=classes,
            state=from_tree(cls.state_type, arrays["shared"]),
            run=manifest["run"],
            examples=Examples(Path(folder).resolve().parent / EXAMPLES),
            image_size=size and tuple(size),
            trained_on=arrays.get("trained_on", short_digests([])),
        )
