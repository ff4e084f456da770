"""What every trained model does, whatever it looks at: calibrate, save and load."""

import os
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.data.dataset_stats import short_digests
from anomaly_jax.data.tiling import InputSpec, TileLayout
from anomaly_jax.errors import UserError
from anomaly_jax.models import saved_model
from anomaly_jax.models.calibration import Calibration
from anomaly_jax.models.examples import EXAMPLES, Examples


@dataclass(frozen=True, eq=False)
class ProductClass:
    """What a model knows about one class."""

    calibration: Calibration
    layout: TileLayout = field(default_factory=TileLayout)
    examples_key: str = ""
    arrays: saved_model.Tree = field(default_factory=dict, repr=False)
    grey: bool | None = None
    """Whether its training images were grey. None if that is unknown, or if only some were."""


@dataclass(frozen=True, eq=False, repr=False)
class BaseModel(ABC):
    """A trained model. It never changes: `calibrate` and the like return a new one."""

    method: ClassVar[str]
    unit: ClassVar[str] = "images"
    """What it scores."""

    config: ConfigDict
    input_spec: InputSpec
    classes: dict[str, ProductClass]
    arrays: saved_model.Tree
    """What the classes share."""
    run: str
    """Identifies the config and the data that it was trained with."""
    examples: Examples | None = None
    cache: Path | None = None
    """A folder in which to keep what is slow to compute about an input."""
    image_size: tuple[int, int] | None = None
    """The usual height and width of the training images."""
    trained_on: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """The `short_digests` of the images or videos that it has learnt, by which a test can avoid them."""

    def __repr__(self) -> str:
        return f"<{self.method} model of {', '.join(self.classes)}>"

    def __getstate__(self) -> dict[str, Any]:
        # What is cached on a device is rebuilt when needed.
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}

    @property
    def terms(self) -> tuple[str, ...]:
        """The names of the parts that add up to a score, if it has any."""
        return ()

    def has_learnt(self, digest: bytes) -> bool:
        """Whether the image or video with this SHA-256 of its pixels was among the training data."""
        return bool(short_digests([digest])[0] in self.trained_on)

    @abstractmethod
    def fit_thresholds(self, data: Any) -> dict[str, float]:
        """The thresholds that best tell labelled data apart, by class."""

    def calibrate(
        self,
        *,
        false_alarm_rate: float | None = None,
        threshold: float | None = None,
        data: Any = None,
    ) -> Self:
        """A model with the same scores and other thresholds, chosen in one of three ways.

        Args:
            false_alarm_rate: the share of good images that may raise an alarm.
            threshold: one threshold for every class; 1 is a typical good image.
            data: labelled defects, and optionally good images, to be told apart as well as can be.
        """
        if sum(x is not None for x in (false_alarm_rate, threshold, data)) != 1:
            raise UserError("give exactly one of a false-alarm rate, a threshold and labelled data")
        new = self.calibrations
        if false_alarm_rate is not None:
            new = {name: old.at_rate(false_alarm_rate) for name, old in new.items()}
        elif threshold is not None:
            new = {name: old.at_threshold(float(threshold)) for name, old in new.items()}
        elif data is not None:
            new |= {name: new[name].at_threshold(value) for name, value in self.fit_thresholds(data).items()}
        return replace(
            self, classes={name: replace(c, calibration=new[name]) for name, c in self.classes.items()}
        )

    @property
    def calibrations(self) -> dict[str, Calibration]:
        return {name: product.calibration for name, product in self.classes.items()}

    def describe(self) -> list[str]:
        """A line per class, with its threshold and the false-alarm rate that stands behind it."""
        return [
            f"{name}: {product.calibration.describe(self.unit)}" for name, product in self.classes.items()
        ]

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Writes a self-contained model. Another model in `folder` is replaced only with `overwrite`."""
        classes, arrays = [], {}
        for index, (name, c) in enumerate(self.classes.items()):
            classes.append(
                {
                    "name": name,
                    "tiles": c.layout.tiles,
                    "examples_key": c.examples_key,
                    "grey": c.grey,
                    **asdict(c.calibration),
                }
            )
            arrays[str(index)] = (
                c.arrays if c.layout.ignored is None else {**c.arrays, "ignored": c.layout.ignored}
            )
        description = {"method": self.method, "run": self.run, "config": self.config.to_dict()}
        description |= {"view": asdict(self.input_spec), "image_size": self.image_size, "classes": classes}
        stored = {"shared": self.arrays, "classes": arrays, "trained_on": self.trained_on}
        saved_model.write(Path(folder), description, stored, overwrite)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Opens a saved model, and the examples of its run if they lie beside it."""
        manifest, arrays = saved_model.read(Path(folder), cls.method)
        classes = {}
        for index, entry in enumerate(manifest["classes"]):
            name = entry.pop("name")
            rows, columns = entry.pop("tiles")
            key, grey = entry.pop("examples_key"), entry.pop("grey", None)
            own = arrays.get("classes", {}).get(str(index), {})
            layout = TileLayout((rows, columns), own.pop("ignored", None))
            classes[name] = ProductClass(Calibration(**entry), layout, key, own, grey)
        config, view = ConfigDict(manifest["config"]).lock(), InputSpec(**manifest["view"])
        beside = Examples(Path(folder).resolve().parent / EXAMPLES)
        size = manifest.get("image_size")
        model = cls(
            config, view, classes, arrays["shared"], manifest["run"], beside, None, size and tuple(size)
        )
        return replace(model, trained_on=arrays.get("trained_on", model.trained_on))
