"""The command line of the experiments."""

import logging
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from anomaly_jax.allocator import keep_freed_memory
from anomaly_jax.cli import runner
from anomaly_jax.config import run_config, shipped
from anomaly_jax.errors import UserError
from anomaly_jax.experiments.plan import Experiment

log = logging.getLogger(__package__)

_FOLDER = "experiments"


def _load(source: str, args: Namespace) -> Experiment:
    experiment = run_config(source, Experiment, _FOLDER)
    labels = [variant.label for variant in experiment.variants]
    if unknown := [label for label in args.only or () if label not in labels]:
        raise UserError(f"{source} has no variant '{unknown[0]}'; its variants are: {'; '.join(labels)}")
    if args.seeds is not None and args.seeds < 1:
        raise UserError("--seeds must be at least 1")
    variants = [variant for variant in experiment.variants if variant.label in (args.only or labels)]
    if args.config not in (None, experiment.recipe) and not experiment.by_class:
        # The paper's figures are for the experiment's own data set.
        variants = [replace(variant, paper={}) for variant in variants]
    return replace(
        experiment,
        variants=variants,
        seeds=args.seeds or experiment.seeds,
        recipe=args.config or experiment.recipe,
    )


def _execute(args: Namespace) -> list[str]:
    from anomaly_jax.cli.commands import keep_compilations
    from anomaly_jax.experiments.runner import run_experiment  # slow to import

    keep_compilations()
    for name, experiment in [(Path(source).stem, _load(source, args)) for source in args.experiments]:
        text = run_experiment(experiment, name, args.data, args.workdir, args.changes)
        log.info("\n%s\nWrote %s.md and .png", text, args.workdir / name)
    return []


def main(argv: Sequence[str] | None = None) -> int:
    parser = runner.Parser(
        prog="python -m anomaly_jax.experiments",
        description="Runs each variant of an experiment with several seeds, and writes its table\n"
        "and its plot. Run it again to resume. --config.KEY=VALUE changes every run.",
        epilog="shipped experiments:" + "".join(f"\n  {name}" for name in shipped(_FOLDER)),
    )
    parser.add_argument(
        "experiments", metavar="EXPERIMENT", nargs="+", help="the name of a shipped experiment, or a file"
    )
    parser.add_argument(
        "--config", help="use this config instead of the experiment's own, for example for another data set"
    )
    parser.add_argument("--data", metavar="DIR", help="default: download the config's data set")
    parser.add_argument("--workdir", type=Path, default=Path("runs/experiments"), help="default: %(default)s")
    parser.add_argument(
        "--seeds", metavar="N", type=int, help="the number of seeds (default: set by the experiment)"
    )
    parser.add_argument("--only", metavar="LABEL", action="append", help="a variant to run; may be repeated")
    return runner.run(parser, _execute, [], argv)


if __name__ == "__main__":
    keep_freed_memory()
    sys.exit(main())
