"""What an experiment keeps of a run, and the table that it makes of many."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from anomaly_jax.errors import UserError
from anomaly_jax.evaluation import metrics
from anomaly_jax.evaluation.results import Evaluation
from anomaly_jax.experiments.plan import Experiment, Result, Variant

ROC_RATES = np.linspace(0, 1, 201)
FAILED = "failed"
"""The key of the reason, in the result of a run whose training failed."""

Runs = list[tuple[Variant, list[Result]]]
"""Each variant, with its result for each seed."""


def result_of(evaluation: Evaluation) -> Result:
    """Its metrics, its timelines, and the ROC curve of each score, averaged over the classes."""
    if evaluation.errors:
        raise UserError(evaluation.errors[0])
    curves: dict[str, list[np.ndarray]] = {}
    for scores, terms, _, anomalous in evaluation.outcomes.values():
        if anomalous.all() or not anomalous.any():
            continue
        for name, values in {"combined": scores, **terms}.items():
            curves.setdefault(name, []).append(metrics.roc_curve(values, anomalous, ROC_RATES))
    if not curves:
        raise UserError("an experiment needs test data, both normal and anomalous")
    roc = {name: np.mean(some, axis=0).tolist() for name, some in curves.items()}
    return evaluation.metrics | {"roc": roc, "timelines": evaluation.timelines}


class Row(NamedTuple):
    label: str
    values: dict[str, list[float]]
    """For each metric, its percentage with each seed."""
    paper: dict[str, float]
    failures: list[str]


def _paper(experiment: Experiment, figures: Sequence[Sequence[float | None]]) -> dict[str, float]:
    columns = zip(experiment.metrics, zip(*figures, strict=True), strict=False)
    return {name: float(np.mean(column)) for name, column in columns if None not in column}  # type: ignore[arg-type]


def rows(experiment: Experiment, runs: Runs) -> Iterator[Row]:
    """The table's rows. The paper's mean covers the classes that were run, if it has a figure for each."""
    for variant, results in runs:
        finished = [result for result in results if FAILED not in result]
        names = list(finished[0]["classes"]) if finished else []
        known = variant.paper
        overall = (
            [known[x] for x in names] if names and known.keys() >= set(names) else [known.get("all", ())]
        )
        failures = [result[FAILED] for result in results if FAILED in result]
        entries = []
        if experiment.by_class:
            for name in names:
                per_seed = [result["classes"][name] for result in finished]
                entries.append((f"{variant.label}: {name}", per_seed, [known.get(name, ())]))
        entries.append((variant.label, [result["mean"] for result in finished], overall))
        for label, found, figures in entries:
            values = {name: [100 * x[name] for x in found if name in x] for name in experiment.metrics}
            yield Row(label, values, _paper(experiment, figures), failures)


def _cell(values: list[float], paper: float | None) -> str:
    """
    >>> _cell([90.0, 92.0, 94.0], 96.9), _cell([90.0], None), _cell([], None)
    ('92.00 ± 2.00 (96.9)', '90.00', '-')
    """
    text = f"{np.mean(values):.2f}" if values else "-"
    text += f" ± {np.std(values, ddof=1):.2f}" if len(values) > 1 else ""
    return text if paper is None else f"{text} ({paper:.1f})"


def measured(experiment: Experiment, runs: Runs) -> list[str]:
    """The experiment's metrics that apply to its data."""
    keys = {key for _, results in runs for result in results for key in result.get("mean", ())}
    return [key for key in experiment.metrics if key in keys] or list(experiment.metrics)


def table(experiment: Experiment, runs: Runs) -> str:
    """The experiment's table, in Markdown."""
    names = measured(experiment, runs)
    lines, notes = [["", *map(metrics.title, names)], ["---"] * (1 + len(names))], {}
    for row in rows(experiment, runs):
        lines.append([row.label, *(_cell(row.values[name], row.paper.get(name)) for name in names)])
        if row.failures:
            notes[row.label] = f"\n{row.label}: {len(row.failures)} of the runs failed: {row.failures[0]}\n"
    return "".join([*(f"| {' | '.join(line)} |\n" for line in lines), *notes.values()])
