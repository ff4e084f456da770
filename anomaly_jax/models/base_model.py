"""What every trained model does, whatever it looks at: calibrate, save and load."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.config import Schema
from anomaly_jax.data.dataset_stats import short_digests
from anomaly_jax.data.picture_quality import Quality, UsualQuality
from anomaly_jax.data.tiling import InputSpec, TileLayout
from anomaly_jax.errors import UserError
from anomaly_jax.models import saved_model
from anomaly_jax.models.calibration import Calibration
from anomaly_jax.models.examples import EXAMPLES, Examples
from anomaly_jax.models.history import Change, next_change, trained
from anomaly_jax.models.state import ArrayTree, from_tree, to_tree
from anomaly_jax.models.terms import ExtraTerms, TermState
from anomaly_jax.models.trade_off import Labelled, before_and_after, best_threshold, trade_off_table

log = logging.getLogger(__name__)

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
    defect_types: tuple[str, ...] = ()
    """The types of defect that it was taught."""
    quality: UsualQuality | None = None
    """Of its training images, if that is known."""


def _write_class(name: str, product: ProductClass) -> tuple[dict[str, object], ArrayTree]:
    """Its entry in the manifest, and its arrays."""
    entry = {"name": name, "tiles": product.layout.tiles, "examples_key": product.examples_key}
    mask = {"ignored": product.layout.ignored, "fill": product.layout.fill}
    arrays = to_tree(product.state) | to_tree({"terms": product.terms} | mask)
    return entry | {
        "grey": product.grey,
        "defect_types": product.defect_types,
        "quality": product.quality,
    } | asdict(product.calibration), arrays


def _read_class(
    entry: dict[str, Any], arrays: ArrayTree, state_type: object, calibration_type: type[Calibration]
) -> ProductClass:
    (rows, columns), quality = entry.pop("tiles"), entry.pop("quality", None)
    return ProductClass(
        layout=TileLayout((rows, columns), arrays.pop("ignored", None), arrays.pop("fill", None)),
        terms=from_tree(dict[str, TermState], arrays.pop("terms", {})),
        state=from_tree(state_type, arrays),
        examples_key=entry.pop("examples_key"),
        grey=entry.pop("grey", None),
        defect_types=tuple(entry.pop("defect_types", ())),
        quality=quality and UsualQuality(*(Quality(*values) for values in quality)),
        calibration=calibration_type(**entry),
    )


@dataclass(frozen=True, eq=False, repr=False)
class BaseModel(ABC, Generic[State, ClassState]):
    """A trained model. It never changes: `calibrate` and the like return a new one."""

    schema: ClassVar[Schema]
    state_type: ClassVar[object]
    class_state_type: ClassVar[object]
    calibration_type: ClassVar[type[Calibration]] = Calibration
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
    taught_on: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """The same for the defects that it was taught."""
    folder: Path | None = None
    """Where it was loaded from. A changed model has none until it is loaded again."""
    changes: tuple[Change, ...] = ()
    """Its `history`. A model that was just trained needs none."""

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

    @property
    def history(self) -> tuple[Change, ...]:
        """Its training, and each `extend`, `teach` and `calibrate` since."""
        return self.changes or (trained(self.run),)

    @property
    def id(self) -> str:
        """Twelve digits that differ after every change."""
        return self.history[-1].id

    @property
    def defect_types(self) -> list[str]:
        """The types of defect that any class was taught, in alphabetical order."""
        return sorted({name for product in self.classes.values() for name in product.defect_types})

    def was_taught(self, digest: bytes) -> bool:
        """Whether the image with this SHA-256 of its pixels was taught as a defect."""
        return bool(short_digests([digest])[0] in self.taught_on)

    def has_learnt(self, digest: bytes) -> bool:
        """Whether the image or video with this SHA-256 of its pixels was among the training data."""
        return bool(short_digests([digest])[0] in self.trained_on)

    @abstractmethod
    def labelled_scores(self, data: Any) -> dict[str, Labelled]:
        """By class, the scores of those labelled inputs that it has not learnt. Some must be defective."""

    def with_classes(self, classes: Mapping[str, ProductClass[ClassState]]) -> Self:
        """With these classes added, or in place of those of the same names."""
        return replace(self, classes={**self.classes, **classes})

    def changed_to(
        self,
        new: Self,
        action: str,
        added: str,
        *,
        allow_misses: bool,
        before: Mapping[str, Calibration] | None = None,
        measured: Mapping[str, Labelled] | None = None,
        content: str = "",
    ) -> Self:
        """Logs what a change does, checks that no taught defect passes by it, and adds it to the history.

        Args:
            new: this model after the change.
            added: what the change added or set.
            before: its calibrations to compare with, if more is now known of them.
            measured: by class, more scores to estimate from.
            content: tells this change from others, if nothing else in the model does.

        Returns:
            `new`, with its own id.
        """
        changed = {name: own for name, own in new.classes.items() if own is not self.classes.get(name)}
        estimates = []
        for name, product in changed.items():
            old, after = (before or self.calibrations).get(name), product.calibration
            estimates.append(
                f"{name}: {before_and_after(old, after, (measured or {}).get(name, Labelled()))}"
            )
            log.info("%s", estimates[-1])
            known = self.calibrations[name].passing_examples if name in self.classes else 0
            if after.passing_examples > known and not allow_misses:
                raise UserError(
                    f"after this {action}, {after.passing_examples} of the {len(after.example_scores)} "
                    f"taught defects of '{name}' would pass as good, so nothing was changed. To accept that, "
                    "pass --allow-misses"
                )
        facts = [
            content,
            new.trained_on.tolist(),
            new.taught_on.tolist(),
            [asdict(product.calibration) for product in changed.values()],
        ]
        return replace(
            new,
            folder=None,
            changes=(*self.history, next_change(self.id, action, added, ". ".join(estimates), facts)),
        )

    def _fitted_thresholds(
        self, measured: Mapping[str, Labelled], names: list[str], **limits: float | None
    ) -> dict[str, float]:
        thresholds = {}
        for name in names:
            if not measured.get(name, Labelled()).defective:
                log.warning("%s: keeps its threshold, as none of the defects is of this class", name)
                continue
            scores = measured[name].with_known(self.calibrations[name])
            thresholds[name] = best_threshold(scores, **limits)
            log.info("%s:\n%s", name, trade_off_table(scores, thresholds[name]))
        if not thresholds:
            raise UserError(f"none of the defects is of the class {' or '.join(map(repr, names))}")
        return thresholds

    def calibrate(
        self,
        *,
        false_alarm_rate: float | None = None,
        threshold: float | Mapping[str, float] | None = None,
        data: object = None,
        class_name: str | None = None,
        max_false_alarms: float | None = None,
        min_recall: float | None = None,
        allow_misses: bool = False,
    ) -> Self:
        """Chooses other thresholds, in one of three ways.

        Args:
            false_alarm_rate: the share of good images that may raise an alarm.
            threshold: one threshold, or one for each of some classes; 1 is a typical good image.
            data: labelled defects, and optionally good images, which the thresholds should tell apart.
            class_name: the only class to change. By default, all are changed.
            max_false_alarms: with `data`, the highest false-alarm rate to accept.
            min_recall: with `data`, the share of the defects that must be found.
            allow_misses: whether a taught defect may pass from now on.

        Returns:
            A new model that gives the same scores.
        """
        if [false_alarm_rate is None, threshold is None, data is None].count(False) != 1:
            raise UserError("give exactly one of a false-alarm rate, a threshold and labelled data")
        if data is None and (max_false_alarms is not None or min_recall is not None):
            raise UserError("a limit on the false alarms or the recall needs labelled data (--data)")
        if class_name is not None and isinstance(threshold, Mapping):
            raise UserError("name the class either with its threshold or with --class, not both")
        old, measured = self.calibrations, {}
        names = list(old) if class_name is None else [class_name]
        self.check_classes([*names, *(threshold if isinstance(threshold, Mapping) else ())])
        if false_alarm_rate is not None:
            new = {name: old[name].at_rate(false_alarm_rate) for name in names}
        else:
            if threshold is None:
                measured = self.labelled_scores(data)
                threshold = self._fitted_thresholds(
                    measured, names, max_false_alarms=max_false_alarms, min_recall=min_recall
                )
            chosen = threshold if isinstance(threshold, Mapping) else dict.fromkeys(names, threshold)
            new = {name: old[name].at_threshold(float(value)) for name, value in chosen.items()}
        classes = {name: replace(self.classes[name], calibration=own) for name, own in new.items()}
        added = "; ".join(f"{name}: threshold {own.threshold:.3f}" for name, own in new.items())
        model = self.with_classes(classes)
        return self.changed_to(model, "calibrate", added, allow_misses=allow_misses, measured=measured)

    def check_classes(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.classes:
                raise UserError(f"'{name}' is not a class of this model; it has {', '.join(self.classes)}")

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
            "history": [change._asdict() for change in self.history],
            "config": self.config.to_dict(),
            "view": asdict(self.input_spec),
            "image_size": self.image_size,
            "classes": entries,
        }
        digests = {"trained_on": self.trained_on, "taught_on": self.taught_on}
        stored = to_tree({"shared": self.state, "classes": arrays} | digests)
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
            classes[name] = _read_class(entry, own, cls.class_state_type, cls.calibration_type)
        size = manifest.get("image_size")
        return cls(
            config=cls.schema.complete(ConfigDict(manifest["config"])),
            input_spec=InputSpec(**manifest["view"]),
            classes=classes,
            state=from_tree(cls.state_type, arrays["shared"]),
            run=manifest["run"],
            examples=Examples(Path(folder).resolve().parent / EXAMPLES),
            folder=Path(folder),
            image_size=size and tuple(size),
            trained_on=arrays.get("trained_on", short_digests([])),
            taught_on=arrays.get("taught_on", short_digests([])),
            changes=tuple(Change(**x) for x in manifest.get("history", ())) or (trained(manifest["sha256"]),),
        )
