"""Keeps a fixed number of the most interesting verdicts, for the report."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from anomaly_jax.data.images import ImageSource
from anomaly_jax.models.prediction import Prediction
from anomaly_jax.report.figures import Figure, figure

FALSE_ALARMS, MISSES = "Worst false alarms", "Worst misses"
FOUND, PASSED = "Defects found", "Good ones passed"
ANOMALOUS, NEAR = "Most anomalous", "Passed, nearest to the threshold"
LEAST_NORMAL = "Training images that look least normal"
LEFT_OUT = "Left out of training, as they look least normal by far"
ADDED = "Now treated as good, with their earlier verdicts, the worst first"
TAUGHT_DEFECTS = "Taught as defects, with their earlier verdicts"
NOT_TAUGHT = "Left out, as they look like good images"
OF_VERDICTS = FALSE_ALARMS, MISSES, FOUND, PASSED, ANOMALOUS, NEAR
"""A report that has a row for each image shows these sections' figures in its list."""
_PER_CLASS = {FALSE_ALARMS: 3, MISSES: 3, FOUND: 3, PASSED: 1, ANOMALOUS: 12, NEAR: 2}
_PER_CLASS |= {ADDED: 30, LEFT_OUT: 30, LEAST_NORMAL: 5, NOT_TAUGHT: 100, TAUGHT_DEFECTS: 100}
_PER_SECTION = 30


def section_of(defective: bool, alarm: bool) -> str:
    """The section for a labelled input."""
    if defective:
        return FOUND if alarm else MISSES
    return FALSE_ALARMS if alarm else PASSED


class _Entry(NamedTuple):
    rank: float
    verdict: Prediction
    source: ImageSource
    truth: np.ndarray | None


class Gallery:
    """Sections of figures, in which each class has its share."""

    def __init__(self, white: int | None = None, per_class: int | None = None) -> None:
        self._white = white
        self._capacity = {section: per_class or usual for section, usual in _PER_CLASS.items()}
        self._entries: dict[str, dict[str, list[_Entry]]] = {section: {} for section in _PER_CLASS}

    def add(
        self, section: str, verdict: Prediction, source: ImageSource, truth: np.ndarray | None = None
    ) -> None:
        rank = verdict.score / verdict.threshold * (1 if section == MISSES else -1)
        entries = self._entries[section].setdefault(verdict.class_name, [])
        if len(entries) == self._capacity[section] and rank >= entries[-1].rank:
            return
        # A copy holds none of the full-size arrays that the verdict may have cached.
        entries.append(_Entry(rank, replace(verdict), source, truth))
        entries.sort(key=lambda entry: entry.rank)
        del entries[self._capacity[section] :]

    def merge(self, other: "Gallery") -> None:
        for section, classes in other._entries.items():
            for entry in (entry for entries in classes.values() for entry in entries):
                self.add(section, *entry[1:])

    def figures(self) -> dict[str, list[Figure]]:
        """The figures of each section that is not empty, the worst first."""
        sections = {}
        for section, classes in self._entries.items():
            entries = sorted(
                (e for entries in classes.values() for e in entries), key=lambda entry: entry.rank
            )
            sections[section] = [
                figure(e.verdict, e.source, self._white, e.truth, is_taught=section == TAUGHT_DEFECTS)
                for e in entries[: max(_PER_SECTION, self._capacity[section])]
            ]
        return {section: figures for section, figures in sections.items() if figures}
