"""The scores of a report, counted by level, so that the page stays small however many there are."""

from collections import Counter, defaultdict
from decimal import ROUND_CEILING, Context
from typing import TypedDict

_UPWARDS = Context(prec=3, rounding=ROUND_CEILING)
_LOWEST = 0.01
_KINDS = {False: "good", True: "defective", None: "unlabelled"}


def level_of(score: float) -> float:
    """Rounded up to three digits, so that it exceeds a threshold of three digits exactly if the score does.

    >>> level_of(1.2301), level_of(1.23), level_of(0.0)
    (1.24, 1.23, 0.01)
    """
    return float(_UPWARDS.create_decimal(repr(max(float(score), _LOWEST))))


class HistogramGroup(TypedDict):
    """The scores of one kind of input (good, defective or unlabelled) in one class."""

    name: str
    kind: str
    alarms: int
    """At the saved threshold."""
    levels: list[tuple[float, int]]
    """Each rounded score, and how many inputs have it."""


class ScoreHistogram:
    """Counts rounded scores, by class and kind of input."""

    def __init__(self) -> None:
        self._levels: dict[tuple[str, str], Counter[float]] = defaultdict(Counter)
        self._alarms = Counter[tuple[str, str]]()

    def add(self, name: str, score: float, alarm: bool, defective: bool | None = None) -> None:
        self._levels[name, _KINDS[defective]][level_of(score)] += 1
        if alarm:
            self._alarms[name, _KINDS[defective]] += 1

    @property
    def total(self) -> int:
        return sum(levels.total() for levels in self._levels.values())

    @property
    def alarms(self) -> int:
        return self._alarms.total()

    def groups(self) -> list[HistogramGroup]:
        """The counts, in the form that the page draws."""
        return [
            {"name": name, "kind": kind, "alarms": self._alarms[name, kind], "levels": sorted(levels.items())}
            for (name, kind), levels in sorted(self._levels.items())
        ]
