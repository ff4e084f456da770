"""A method's command line: its verbs and flags, and the help that teaches them."""

import argparse
import re
import sys
import textwrap
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from anomaly_jax.cli import runner
from anomaly_jax.cli.runner import Parser
from anomaly_jax.errors import UserError

_DATA = "DIR/*.png, DIR/<class>/*.png, DIR/[<class>/]train/good, a benchmark's own layout, or tfds:NAME"

_LESSONS = {
    "predict": (
        "give a verdict on each input",
        "Writes OUT/predictions.csv with a row for each input, OUT/report.html with the worst first, and "
        "for images OUT/overlays and OUT/masks. A typical good input scores 1. An unreadable file is named, "
        "gets no row, and makes the exit status 1.",
        "--out results new_parts/",
    ),
    "evaluate": (
        "measure a model on labelled data",
        "Writes OUT/metrics.json and OUT/report.html, whose slider shows what another threshold would do. "
        "Masks in ground_truth/ add pixel metrics. The model is left as it is.",
        "--data labelled/ --out results",
    ),
    "calibrate": (
        "save the model with other thresholds",
        "Scores stay as they are. A higher false-alarm rate, or a lower threshold, finds more defects.",
        "--false-alarm-rate 0.05 --out RUN/strict",
    ),
    "extend": (
        "add good images or new classes to a model",
        "Use it on the images that raised false alarms. It needs none of the old images, and leaves other "
        "classes as they are.",
        "--data false_alarms/ --out RUN/model-2",
    ),
    "export": (
        "write an image model as one ONNX file",
        "The file takes the raw pixels of one camera, as (height, width, channels), and gives score, "
        "threshold, anomalous, class_index and anomaly_map. It runs without JAX. This needs the onnx extra.",
        "--size 1920x1080 --out model.onnx",
    ),
    "serve": (
        "answer over HTTP with an image model",
        "POST an image to /predict, as the form field 'file'. / is a page to drop images on, /docs describes "
        "the API, and /health answers once the model is warm. This needs the serve extra.",
        "--port 8000",
    ),
}


class Program(NamedTuple):
    """What differs between the methods' command lines."""

    package: str
    subject: str
    default_config: str
    demo_config: str
    by_patches: bool
    """Whether a model is a bank of patches, which can be extended and whose regions can be filtered."""


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # slower than all the rest of --help

        print(f"rdcfa-jax {version('rdcfa-jax')}")
        parser.exit()


def _size(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"([1-9]\d*)[xX×]([1-9]\d*)", text)):
        raise argparse.ArgumentTypeError(f"expected WIDTHxHEIGHT, such as 1920x1080, not {text!r}")
    return int(found[2]), int(found[1])


def _add_hosts(parser: argparse.ArgumentParser, **options: str) -> None:
    group = parser.add_argument_group("several hosts, each running the same command", **options)  # type: ignore[arg-type]
    group.add_argument("--coordinator", metavar="HOST:PORT", help="the first host's address, or auto")
    group.add_argument("--num-processes", metavar="N", type=int)
    group.add_argument("--process-id", metavar="I", type=int, help="from 0")


def _add_verbs(parser: Parser, program: Program) -> None:
    verbs = parser.add_subparsers(
        dest="verb", metavar="VERB", title="verbs (each has its own --help)", prog=parser.prog
    )

    def verb(name: str, out: str = "", overwrite: str = "") -> argparse.ArgumentParser:
        summary, lesson, example = _LESSONS[name]
        description = textwrap.fill(f"{summary[0].upper()}{summary[1:]}. {lesson}", 79)
        epilog = f"example:\n  {parser.prog} {name} --model RUN/model {example}"
        sub = verbs.add_parser(name, help=summary, description=description, epilog=epilog)
        sub.add_argument("--model", required=True, type=Path, help="a saved model, such as RUN/model")
        if out:
            sub.add_argument("--out", required=True, type=Path, help=out)
        if overwrite:
            sub.add_argument("--overwrite", action="store_true", help=overwrite)
        return sub

    results = "the folder of the results"
    new_model = "the folder of the new model", "replace a model in OUT"
    predict = verb("predict", results)
    predict.add_argument("paths", metavar="PATH", nargs="+", help="files, or folders of them")
    predict.add_argument(
        "--overlay",
        action=argparse.BooleanOptionalAction,
        help="write each input under its heat map, and each image's mask (default: for images only)",
    )
    if program.by_patches:
        predict.add_argument(
            "--ignore-mask", metavar="FILE", help="white where nothing counts; or a folder of <class>.png"
        )
        predict.add_argument(
            "--min-defect-area", metavar="PIXELS", type=float, help="smaller regions raise no alarm"
        )

    evaluate = verb("evaluate", results)
    evaluate.add_argument(
        "--data", metavar="DIR", required=True, help="[<class>/]test/<label>/, or good/ and bad/"
    )
    for shared in (predict, evaluate):
        _add_hosts(shared, argument_default=argparse.SUPPRESS)

    how = verb("calibrate", *new_model).add_mutually_exclusive_group(required=True)
    how.add_argument(
        "--false-alarm-rate", metavar="R", type=float, help="the share of good images that may alarm"
    )
    how.add_argument(
        "--threshold", metavar="T", type=float, help="for all classes; 1 is a typical good image"
    )
    how.add_argument("--data", metavar="DIR", help="labelled defects to fit the thresholds to")

    if program.by_patches:
        verb("extend", *new_model).add_argument("--data", metavar="DIR", required=True, help=_DATA)

    export = verb("export", "the file to write, such as model.onnx", "replace that file")
    export.add_argument(
        "--size", metavar="WxH", type=_size, help="the camera's (default: the training images')"
    )
    export.add_argument("--grey", action="store_true", help="the camera has one channel, not three")
    export.add_argument("--terms", action="store_true", help="add an output with the terms of the score")

    serve = verb("serve")
    serve.add_argument(
        "--port", metavar="N", type=int, default=8000, help="default: 8000; 0 takes a free one"
    )
    serve.add_argument(
        "--host", default="127.0.0.1", help="default: 127.0.0.1, this machine only. There is no login"
    )
    serve.add_argument("--max-upload", metavar="MB", type=float, default=100, help="default: 100")


def build_parser(program: Program) -> Parser:
    script = program.package.removesuffix("_jax")
    name = script if Path(sys.argv[0]).stem == script else f"python -m {program.package}.main"
    description = (
        f"Learns from good {program.subject}, and says what is wrong with others and where. "
        "With no verb it trains, calibrates, evaluates if there is test data, and writes RUN/model, "
        "RUN/metrics.json and RUN/report.html. Running it again resumes. "
        "Change any setting with --config.KEY=VALUE, such as --config.false_alarm_rate=0.01."
    )
    examples = (
        f"--config {program.demo_config}",
        "--data good/ --workdir RUN",
        "predict --model RUN/model --out results new/",
    )
    epilog = "examples:" + "".join(f"\n  {name} {example}" for example in examples)
    parser = Parser(
        prog=name, description=textwrap.fill(description, 79, break_on_hyphens=False), epilog=epilog
    )
    parser.add_argument("--config", help=f"a shipped name or a file (default: {program.default_config})")
    parser.add_argument("--data", metavar="DIR", help=_DATA)
    parser.add_argument("--workdir", metavar="RUN", type=Path, help="default: runs/<config>")
    parser.add_argument("--overwrite", action="store_true", help="replace another run's model in RUN")
    parser.add_argument(
        "--tensorboard", action="store_true", help="write the losses' curves to RUN/tensorboard"
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version, and exit")
    _add_verbs(parser, program)
    _add_hosts(parser)
    return parser


def _check(args: argparse.Namespace) -> None:
    """What argparse cannot say."""
    if args.verb and args.changes:
        raise UserError(
            f"{args.verb} takes its settings from the model, not from --config.{next(iter(args.changes))}"
        )
    if args.coordinator and args.verb not in (None, "predict", "evaluate"):
        raise UserError(f"{args.verb} runs on one host, without --coordinator")
    given = [x is not None for x in (args.coordinator, args.num_processes, args.process_id)]
    if (
        args.coordinator != "auto"
        and any(given)
        and not (all(given) and 0 <= args.process_id < args.num_processes)
    ):
        raise UserError("several hosts need --coordinator, --num-processes, and a --process-id below that")


def main(program: Program, argv: Sequence[str] | None) -> int:
    """Runs one command of a method, which is imported only when needed. Returns the exit status."""

    def execute(args: argparse.Namespace) -> list[str]:
        _check(args)
        commands = import_module(f"{program.package}.api").COMMANDS
        return import_module("anomaly_jax.cli.commands").execute(commands, args)

    return runner.run(build_parser(program), execute, [program.package], argv)
