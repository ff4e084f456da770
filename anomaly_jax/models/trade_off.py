"""False alarms against recall: estimates them, and chooses a threshold from labelled scores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anomaly_jax.errors import UserError
from anomaly_jax.models.calibration import Calibration, check_rate

_SHOWN_RATES = 0.0, 0.01, 0.02, 0.05, 0.1, 0.2


class Labelled(NamedTuple):
    """The scores of inputs that the model has not learnt."""

    good: Sequence[float] = ()
    defective: Sequence[float] = ()

    def with_known(self, calibration: Calibration) -> "Labelled":
        """Together with the scores that a calibration keeps."""
        return Labelled(
            [*calibration.good_scores, *self.good], [*calibration.held_out_scores, *self.defective]
        )

    def false_alarms(self, threshold: float) -> str:
        return _share_above(self.good, threshold)

    def recall(self, threshold: float) -> str:
        return _share_above(self.defective, threshold)


def _share_above(scores: Sequence[float], threshold: float) -> str:
    """
    >>> _share_above([1, 2, 3, 4], 3), _share_above([], 3)
    ('25.0% (1 of 4)', 'unknown')
    """
    count = sum(score > threshold for score in scores)
    return f"{count / len(scores):.1%} ({count} of {len(scores)})" if len(scores) else "unknown"


def _candidates(scores: Labelled) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The thresholds midway between two scores in ascending order, with the false alarms and the recall."""
    values = np.unique([*scores.good, *scores.defective])
    cuts = np.array([0.999 * values[0], *(values[:-1] + values[1:]) / 2, values[-1]])
    above = (len(x) - np.searchsorted(np.sort(x), cuts, side="right") for x in scores)
    return cuts, next(above) / len(scores.good), next(above) / len(scores.defective)


def best_threshold(
    scores: Labelled, *, max_false_alarms: float | None = None, min_recall: float | None = None
) -> float:
    """The threshold with the highest recall minus false-alarm rate, unless a limit decides.

    Args:
        max_false_alarms: alone, it asks for the highest recall at up to this rate.
        min_recall: asks for the fewest false alarms with at least this recall.
    """
    if max_false_alarms is not None:
        check_rate(max_false_alarms)
    if min_recall is not None and not 0 < min_recall <= 1:
        raise UserError(f"the recall is a fraction above 0 and up to 1, such as 0.95, not {min_recall}")
    cuts, false_alarms, recall = _candidates(scores)
    if min_recall is not None:
        fewest = false_alarms[recall >= min_recall].min()
        if max_false_alarms is not None and fewest > max_false_alarms:
            raise UserError(
                f"a recall of {min_recall:.1%} costs {fewest:.1%} false alarms, "
                f"which is more than {max_false_alarms:.1%}"
            )
        return float(cuts[false_alarms == fewest][0])
    if max_false_alarms is not None:
        allowed = false_alarms <= max_false_alarms
        return float(cuts[allowed & (recall == recall[allowed].max())][-1])
    return float(cuts[1:][np.argmax((recall - false_alarms)[1:])])


def trade_off_table(scores: Labelled, chosen: float) -> str:
    """What several thresholds would give, as lines of text."""
    cuts, false_alarms, _ = _candidates(scores)
    shown = {chosen, *(float(cuts[false_alarms <= rate][0]) for rate in _SHOWN_RATES)}
    lines = [f"  {'threshold':<11}{'false alarms':<24}recall"]
    for cut in sorted(shown, reverse=True):
        mark = "  <- chosen" if cut == chosen else ""
        lines.append(f"  {cut:<11.3f}{scores.false_alarms(cut):<24}{scores.recall(cut)}{mark}")
    return "\n".join(lines)


def before_and_after(before: Calibration | None, after: Calibration, more: Labelled) -> str:
    """Estimates what a change does, from scores that owe nothing to a model that learnt their image.

    Args:
        before: None for a new class.
        more: scores that are the same before and after.
    """
    states = [(more.with_known(own), own.threshold) for own in (before, after) if own]
    false_alarms = " -> ".join(scores.false_alarms(threshold) for scores, threshold in states)
    if not states[-1][0].defective:
        return f"false alarms {false_alarms}; the recall is unknown, because it knows no defects"
    recall = " -> ".join(scores.recall(threshold) for scores, threshold in states)
    return f"false alarms {false_alarms}; recall {recall}"
