"""A method's command line: its commands, their options and their help texts."""

import argparse
import math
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
_FRAME_RATE = "frames a second, in place of the timestamps. Without any, the default is the training's rate"

# For each command: a summary, a description, and the end of an example.
_HELP = {
    "predict": (
        "give a verdict on each input",
        "Writes OUT/predictions.csv, with a row for each input, and OUT/report.html, with the most anomalous "
        "inputs first. For images, it also writes OUT/overlays and OUT/masks. A typical good input scores 1. "
        "A file that cannot be read gets an error message and no row, and the exit status is then 1.",
        "--out results new_parts/",
    ),
    "evaluate": (
        "measure a model on labelled data",
        "Writes OUT/metrics.json and OUT/report.html. A slider there shows the effect of other thresholds. "
        "Masks in ground_truth/ add pixel metrics. The model is not changed.",
        "--data labelled/ --out results",
    ),
    "calibrate": (
        "save the model with other thresholds",
        "The scores do not change. A higher false-alarm rate, or a lower threshold, finds more defects. "
        "With --data, it prints the false alarms and the recall of several thresholds.",
        "--false-alarm-rate 0.05 --out RUN/strict",
    ),
    "extend": (
        "add good images or new classes to a model",
        "Use it on the images that raised false alarms. It does not need the old images, and it does not "
        "change the other classes.",
        "--data false_alarms/ --out RUN/model-2",
    ),
    "extend video": (
        "treat a false alarm in a video as normal",
        "Give the video, and the stretch that was a false alarm, as events.csv has it. It does not need the "
        "training videos.",
        "--data today.mp4 --start 61.5 --end 68 --out RUN/model-2",
    ),
    "teach": (
        "learn a missed defect from a few examples",
        "The model then finds defects like those, names their type, and still finds the others. Masks, and "
        "LabelMe or COCO files, are used if there are any. It does not need the images of earlier lessons.",
        "--data rejects/ --out RUN/model-2",
    ),
    "export": (
        "write an image model as one ONNX file",
        "The file takes the raw pixels of one camera, as (height, width, channels), and gives score, "
        "threshold, anomalous, class_index and anomaly_map. It runs without JAX. This needs the onnx extra.",
        "--size 1920x1080 --out model.onnx",
    ),
    "serve": (
        "run an inspection station",
        "It inspects uploads to /predict, the files of a folder, or the frames of a camera, and saves each "
        "verdict. The page / shows the line, and /docs describes the API. This needs the serve extra.",
        "--watch camera/ --store station/",
    ),
}


class Program(NamedTuple):
    """What differs between the methods' command lines."""

    package: str
    subject: str
    default_config: str
    demo_config: str
    by_patches: bool
    """Whether a model is a bank of patches, which can be taught and whose regions can be filtered."""
    watches_video: bool = False


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # slower than all the rest of --help

        print(f"rdcfa-jax {version('rdcfa-jax')}")
        parser.exit()


def _size(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"([1-9]\d*)[xX×]([1-9]\d*)", text)):
        raise argparse.ArgumentTypeError(f"expected WIDTHxHEIGHT, such as 1920x1080, not {text!r}")
    return int(found[2]), int(found[1])


def _class_threshold(text: str) -> tuple[str | None, float]:
    name, equals, number = text.rpartition("=")
    try:
        return name if equals else None, float(number)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number, or CLASS=NUMBER, not {text!r}") from None


def _add_hosts(parser: argparse.ArgumentParser, **options: str) -> None:
    group = parser.add_argument_group("options for several hosts (run the same command on each)", **options)  # type: ignore[arg-type]
    group.add_argument("--coordinator", metavar="HOST:PORT", help="the first host's address, or auto")
    group.add_argument("--num-processes", metavar="N", type=int, help="the number of hosts")
    group.add_argument("--process-id", metavar="I", type=int, help="this host's number, counted from 0")


def _add_video_options(predict: argparse.ArgumentParser) -> None:
    group = predict.add_argument_group("options for video", argument_default=argparse.SUPPRESS)
    group.add_argument("--frame-rate", metavar="FPS", type=float, help=_FRAME_RATE)
    group.add_argument(
        "--seconds", metavar="S", type=float, help="stop after so much of each video or stream"
    )
    group.add_argument(
        "--pause", metavar="S", type=float, help="the quiet time that ends an event (default: 2)"
    )
    group.add_argument("--min-duration", metavar="S", type=float, help="of an event (default: 0.3)")


def _add_commands(parser: Parser, program: Program) -> None:
    commands = parser.add_subparsers(
        dest="command", metavar="COMMAND", title="commands (each has its own --help)", prog=parser.prog
    )

    def add_command(
        name: str, out: str = "", overwrite: str = "", topic: str = ""
    ) -> argparse.ArgumentParser:
        summary, details, example = _HELP[topic or name]
        description = textwrap.fill(f"{summary[0].upper()}{summary[1:]}. {details}", 79)
        epilog = f"example:\n  {parser.prog} {name} --model RUN/model {example}"
        sub = commands.add_parser(name, help=summary, description=description, epilog=epilog)
        sub.add_argument("--model", required=True, type=Path, help="a saved model, such as RUN/model")
        if out:
            sub.add_argument("--out", required=True, type=Path, help=out)
        if overwrite:
            sub.add_argument("--overwrite", action="store_true", help=overwrite)
        return sub

    results = "the folder of the results"
    new_model = "the folder of the new model", "replace a model in OUT"
    predict = add_command("predict", results)
    predict.add_argument(
        "paths",
        metavar="PATH",
        nargs="+",
        help="files, or folders of them"
        + (". For video, also a stream's URL or a camera's number" if program.watches_video else ""),
    )
    predict.add_argument(
        "--overlay",
        action=argparse.BooleanOptionalAction,
        help="write heat map overlays, and a defect mask for each image (default: for images only)",
    )
    predict.add_argument(
        "--ignore-mask",
        metavar="FILE",
        help="an image in which white marks the areas to ignore, or a folder of <class>.png",
    )
    if program.watches_video:
        _add_video_options(predict)
    if program.by_patches:
        predict.add_argument(
            "--min-defect-area",
            metavar="PIXELS",
            type=float,
            help="ignore defects that are smaller than this",
        )

    evaluate = add_command("evaluate", results)
    evaluate.add_argument(
        "--data", metavar="DIR", required=True, help="[<class>/]test/<label>/, or good/ and bad/"
    )
    for shared in (predict, evaluate):
        _add_hosts(shared, argument_default=argparse.SUPPRESS)

    calibrate = add_command("calibrate", *new_model)
    how = calibrate.add_mutually_exclusive_group(required=True)
    how.add_argument(
        "--false-alarm-rate", metavar="R", type=float, help="the share of good images that may raise an alarm"
    )
    how.add_argument(
        "--threshold",
        metavar="[CLASS=]T",
        type=_class_threshold,
        action="append",
        help="a threshold; a typical good image scores 1. With CLASS=, you can give one for each class",
    )
    how.add_argument("--data", metavar="DIR", help="labelled defects to fit the thresholds to")
    calibrate.add_argument("--class", dest="class_name", metavar="NAME", help="change only this class")
    calibrate.add_argument(
        "--max-false-alarms", metavar="R", type=float, help="with --data: find the most at up to this rate"
    )
    calibrate.add_argument(
        "--min-recall", metavar="R", type=float, help="with --data: find at least this share of the defects"
    )

    changing = [calibrate]
    if program.by_patches:
        for name, data in (("extend", _DATA), ("teach", "DIR/[<class>/]good/, and <defect type>/ beside it")):
            changing.append(add_command(name, *new_model))
            changing[-1].add_argument("--data", metavar="DIR", required=True, help=data)
    for shared in changing:
        shared.add_argument(
            "--allow-misses", action="store_true", help="accept that a taught defect then passes as good"
        )
    if program.watches_video:
        extend = add_command("extend", *new_model, topic="extend video")
        extend.add_argument("--data", metavar="PATH", required=True, help="a video, or a folder of them")
        extend.add_argument("--start", metavar="S", type=float, default=0, help="of the stretch, in seconds")
        extend.add_argument(
            "--end", metavar="S", type=float, default=math.inf, help="default: the video's end"
        )
        extend.add_argument("--frame-rate", metavar="FPS", type=float, help=_FRAME_RATE)

    export = add_command("export", "the file to write, such as model.onnx", "replace that file")
    export.add_argument(
        "--size",
        metavar="WxH",
        type=_size,
        help="the camera's image size (default: the size of the training images)",
    )
    export.add_argument("--grey", action="store_true", help="the camera has one channel, not three")
    export.add_argument("--terms", action="store_true", help="add an output with the terms of the score")

    serve = add_command("serve")
    serve.add_argument(
        "--port", metavar="N", type=int, default=8000, help="default: 8000; 0 chooses a free port"
    )
    serve.add_argument(
        "--host",
        default="127.0.0.1",
        help="default: 127.0.0.1, which only this machine reaches. With another, requests need the token",
    )
    serve.add_argument(
        "--max-upload", metavar="MB", type=float, default=100, help="the largest upload (default: 100)"
    )
    source = serve.add_mutually_exclusive_group()
    source.add_argument(
        "--watch", metavar="DIR", type=Path, help="inspect each image file that appears there"
    )
    source.add_argument("--source", metavar="URL", help="a stream's URL, a camera's number, or a video file")
    serve.add_argument("--product", metavar="CLASS", default="", help="reject every other class")
    serve.add_argument(
        "--store", metavar="DIR", type=Path, help="keep the verdicts there (default: until it stops)"
    )
    serve.add_argument(
        "--max-pictures", metavar="GB", type=float, default=2, help="the room for pictures (default: 2)"
    )
    serve.add_argument(
        "--mqtt", metavar="URL", help="publish to mqtt[s]://[user:password@]host[:port][/topic]"
    )
    serve.add_argument(
        "--no-token", action="store_true", help="with --host: let anybody inspect images and see the page"
    )


def build_parser(program: Program) -> Parser:
    script = program.package.removesuffix("_jax")
    name = script if Path(sys.argv[0]).stem == script else f"python -m {program.package}.main"
    description = (
        f"Learns from good {program.subject}, and then finds and locates anomalies in new inputs. "
        "Without a command, it trains, calibrates, evaluates if there is test data, and writes RUN/model, "
        "RUN/metrics.json and RUN/report.html. Run it again to resume training. "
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
    parser.add_argument(
        "--config", help=f"the name of a shipped config, or a config file (default: {program.default_config})"
    )
    parser.add_argument("--data", metavar="DIR", help=_DATA)
    parser.add_argument("--workdir", metavar="RUN", type=Path, help="default: runs/<config>")
    parser.add_argument("--overwrite", action="store_true", help="replace another run's model in RUN")
    parser.add_argument("--tensorboard", action="store_true", help="write the loss curves to RUN/tensorboard")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version, and exit")
    _add_commands(parser, program)
    _add_hosts(parser)
    return parser


def _check(args: argparse.Namespace) -> None:
    """Refuses the combinations of options that argparse cannot check."""
    if args.command and args.changes:
        raise UserError(
            f"{args.command} takes its settings from the model, not from --config.{next(iter(args.changes))}"
        )
    if args.coordinator and args.command not in (None, "predict", "evaluate"):
        raise UserError(f"{args.command} runs on one host; remove --coordinator")
    given = [x is not None for x in (args.coordinator, args.num_processes, args.process_id)]
    if (
        args.coordinator != "auto"
        and any(given)
        and not (all(given) and 0 <= args.process_id < args.num_processes)
    ):
        raise UserError(
            "several hosts need --coordinator, --num-processes N, and a --process-id from 0 to N-1"
        )


def main(program: Program, argv: Sequence[str] | None) -> int:
    """Runs one command of a method, which is imported only when needed. Returns the exit status."""

    def execute(args: argparse.Namespace) -> list[str]:
        _check(args)
        commands = import_module(f"{program.package}.api").COMMANDS
        return import_module("anomaly_jax.cli.commands").execute(commands, args)

    return runner.run(build_parser(program), execute, [program.package], argv)
