"""The plot of an experiment."""

import io
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from anomaly_jax.errors import UserError
from anomaly_jax.evaluation.metrics import title
from anomaly_jax.experiments.plan import Experiment, Result
from anomaly_jax.experiments.results import FAILED, ROC_RATES, Runs, measured, rows

_VIDEOS = 4


def _panels(
    figure: Figure, count: int, columns: int, size: tuple[float, float], **shared: bool
) -> list[Axes]:
    columns = min(columns, count)
    figure.set_size_inches(size[0] * columns, size[1] * math.ceil(count / columns) + 0.4)
    panels = figure.subplots(math.ceil(count / columns), columns, squeeze=False, **shared).ravel().tolist()  # type: ignore[call-overload]
    for spare in panels[count:]:
        spare.remove()
    return panels[:count]


def _finished(runs: Runs) -> list[tuple[str, list[Result]]]:
    """The label and the successful results of each variant that has any."""
    variants = []
    for variant, results in runs:
        if successful := [result for result in results if FAILED not in result]:
            variants.append((variant.label, successful))
    return variants


def _metrics(figure: Figure, experiment: Experiment, runs: Runs) -> None:
    found, names = list(rows(experiment, runs)), measured(experiment, runs)
    panels = _panels(figure, len(names), 4, (4.2, 0.9 + 0.3 * len(found)), sharey=True)
    for axes, name in zip(panels, names, strict=True):
        for y, row in enumerate(found):
            if values := row.values[name]:
                spread = np.std(values, ddof=1) if len(values) > 1 else None
                axes.errorbar(np.mean(values), y, xerr=spread, fmt="o", color="C0", capsize=3)
            if name in row.paper:
                axes.plot(row.paper[name], y, "D", color="C1", fillstyle="none")
        axes.set(xlabel=f"{title(name)}, %", ylim=(len(found) - 0.5, -0.5))
        axes.set_yticks(range(len(found)), [row.label for row in found])
        axes.grid(alpha=0.3)
    figure.supxlabel("Blue: mean and deviation over the seeds. Orange: the paper.", fontsize="small")


def _roc(figure: Figure, _: Experiment, runs: Runs) -> None:
    variants = _finished(runs)
    for axes, (label, results) in zip(_panels(figure, len(variants), 3, (4.4, 3.8)), variants, strict=True):
        for name in results[0]["roc"]:
            recall = np.mean([result["roc"][name] for result in results], axis=0)
            axes.plot(ROC_RATES, recall, label=f"{name}, {100 * np.trapezoid(recall, ROC_RATES):.1f}")
        axes.set(title=label, xlabel="False-alarm rate", ylabel="Recall", xlim=(-0.01, 1), ylim=(0, 1.01))
        axes.legend(loc="lower right")


def _timelines(figure: Figure, _: Experiment, runs: Runs) -> None:
    """Plots the first seed's scores over time, for a few videos spread over the test set."""
    shown = []
    for label, [first, *_others] in _finished(runs):
        plots = first["timelines"]
        shown += [(label, plot) for plot in plots[:: max(1, len(plots) // _VIDEOS)][:_VIDEOS]]
    if not shown:
        raise UserError("this experiment plots scores over time, so it needs video")
    for axes, (label, plot) in zip(_panels(figure, len(shown), _VIDEOS, (3, 2.2)), shown, strict=True):
        axes.plot(plot["span"] * (np.arange(len(plot["peaks"])) + 0.5), plot["peaks"])
        axes.axhline(plot["threshold"], color="C3", linestyle="--", linewidth=1)
        for start, stop in plot["labelled"]:
            axes.axvspan(start, stop, color="C3", alpha=0.15, linewidth=0)
        axes.set(title=f"{label}: {Path(plot['name']).name}", xlabel="Frame", xlim=(0, plot["frames"]))
    figure.supxlabel("Shaded: labelled anomalous. Dashed: the threshold.", fontsize="small")


def _latents(figure: Figure, _: Experiment, runs: Runs) -> None:
    """Plots the first seed's latent codes on their two principal axes."""
    variants = _finished(runs)
    for axes, (label, results) in zip(_panels(figure, len(variants), 3, (4.6, 4.0)), variants, strict=True):
        classes = results[0]["latents"]
        points = np.concatenate([entry["points"] for entry in classes.values()])
        centre = points.mean(axis=0)
        plane = np.linalg.svd(points - centre, full_matrices=False)[2][:2].T
        for index, (name, entry) in enumerate(classes.items()):
            x, y = ((entry["points"] - centre) @ plane).T
            mean = (entry["mean"] - centre) @ plane
            axes.scatter(x, y, 5, f"C{index}", alpha=0.5, linewidths=0)
            axes.scatter(
                mean[0], mean[1], 130, f"C{index}", marker="*", edgecolors="black", zorder=3, label=name
            )
        axes.set(title=label)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), title="Class means")


_PLOTS: dict[str, Callable[[Figure, Experiment, Runs], None]] = {
    "metrics": _metrics,
    "roc": _roc,
    "timelines": _timelines,
    "latents": _latents,
}


def plot(experiment: Experiment, runs: Runs) -> bytes:
    """Returns the experiment's plot as the bytes of a PNG file."""
    figure = Figure(layout="constrained")
    figure.suptitle(experiment.title)
    _PLOTS[experiment.plot if _finished(runs) else "metrics"](figure, experiment, runs)
    figure.savefig(file := io.BytesIO(), dpi=90, metadata={"Software": None})
    return file.getvalue()
