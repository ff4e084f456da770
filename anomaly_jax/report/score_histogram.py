"""The scores of a report, counted by level, so that the page stays small however many there are."""

from collections import Counter, defaultdict
from decimal import ROUND_CEILING, Context
from typing import Any

_UPWARDS = Context(prec=3, rounding=ROUND_CEILING)
_LOWEST = 0.01
_KINDS = {False: "good", True: "defective", None: "unlabelled"}


def level_of(score: float) -> float:
    """Rounded up to three digits, so that it exceeds a threshold of three digits exactly if the score does.

    >>> level_of(1.2301), level_of(1.23), level_of(0.0)
    (1.24, 1.23, 0.01)
    """
    return float(_UPWARDS.create_decimal(repr(max(float(score), _LOWEST))))


class ScoreHistogram:
    def __init__(self) -> None:
        self._levels: dict[tuple[str, str], Counter[float]] = defaultdict(Counter)
        self._alarms = Counter[tuple[str, str]]()

    def add(self, name: str, score: float, alarm: bool, defective: bool | None = None) -> None:
        self._levels[name, _KINDS[defective]][level_of(score)] += 1
        self._alarms[name, _KINDS[defective]] += bool(alarm)

    @property
    def total(self) -> int:
        return sum(levels.total() for levels in self._levels.values())

    @property
    def alarms(self) -> int:
        return self._alarms.total()

    def groups(self) -> list[dict[str, Any]]:
        """By class and kind of input: the alarms at the saved threshold, and the count at each level."""
        return [
            {"name": name, "kind": kind, "alarms": self._alarms[name, kind], "levels": sorted(levels.items())}
            for (name, kind), levels in sorted(self._levels.items())
        ]
