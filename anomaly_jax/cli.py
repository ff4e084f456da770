"""The command line's grammar and error handling. It imports nothing heavy, so `--help` is instant."""

import argparse
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from anomaly_jax.errors import UserError

if TYPE_CHECKING:
    from anomaly_jax.verbs import Commands

_CHANGE = "--config."
_DATA = "a benchmark's own layout, DIR/*.png, DIR/<class>/*.png or DIR/[<class>/]train/good"


class Program(NamedTuple):
    """What differs between the methods' command lines."""

    package: str
    subject: str
    default_config: str
    by_patches: bool
    """Whether a model is a bank of patches, which can be extended and whose regions can be filtered."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def _parser(program: Program) -> argparse.ArgumentParser:
    parser = _Parser(
        prog=f"python -m {program.package}.main",
        description=f"Learns from good {program.subject}, and says what is wrong with others and where. "
        "With no verb it trains, calibrates, evaluates if there is test data, and writes RUN/model, "
        "RUN/metrics.json and RUN/report.html. Running it again resumes.",
        epilog="Change any setting with --config.KEY=VALUE, such as --config.false_alarm_rate=0.01.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", help=f"a shipped name or a file (default: {program.default_config})")
    parser.add_argument("--data", metavar="DIR", help=_DATA)
    parser.add_argument("--workdir", metavar="RUN", type=Path, help="default: runs/<config>")
    parser.add_argument("--overwrite", action="store_true", help="replace another run's model in RUN")
    verbs = parser.add_subparsers(dest="verb", metavar="VERB")

    def verb(name: str, summary: str, writes_model: bool) -> argparse.ArgumentParser:
        sub = verbs.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
        )
        sub.add_argument("--model", required=True, type=Path, help="a saved model, such as RUN/model")
        sub.add_argument(
            "--out",
            required=True,
            type=Path,
            help=f"the folder of the {'new model' if writes_model else 'results'}",
        )
        if writes_model:
            sub.add_argument("--overwrite", action="store_true", help="replace a model that is in OUT")
        return sub

    predict = verb("predict", f"inspect {program.subject}, and write predictions.csv and report.html", False)
    predict.add_argument("paths", metavar="PATH", nargs="+", help="files, or folders of them")
    if program.by_patches:
        predict.add_argument(
            "--ignore-mask", metavar="FILE", help="white where nothing counts; or a folder of <class>.png"
        )
        predict.add_argument(
            "--min-defect-area", metavar="PIXELS", type=float, help="smaller regions raise no alarm"
        )
    else:
        predict.add_argument("--overlay", action="store_true", help="also write each video with its heat map")

    evaluate = verb(
        "evaluate", "measure a model on labelled data, and write metrics.json and report.html", False
    )
    evaluate.add_argument(
        "--data", metavar="DIR", required=True, help="[<class>/]test/<label>/, or good/ and bad/"
    )

    how = verb("calibrate", "save the model with other thresholds", True).add_mutually_exclusive_group(
        required=True
    )
    how.add_argument(
        "--false-alarm-rate", metavar="R", type=float, help="the share of good images that may alarm"
    )
    how.add_argument(
        "--threshold", metavar="T", type=float, help="for all classes; 1 is a typical good image"
    )
    how.add_argument("--data", metavar="DIR", help="labelled defects to fit the thresholds to")

    if program.by_patches:
        extend = verb("extend", "add good images, or new classes, without the old images", True)
        extend.add_argument("--data", metavar="DIR", required=True, help=_DATA)
    return parser


def _parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    changes, rest, words = {}, [], iter(argv)
    for word in words:
        if word.startswith(_CHANGE):
            key, equals, value = word.removeprefix(_CHANGE).partition("=")
            changes[key] = value if equals else next(words, "")
        else:
            rest.append(word)
    args = parser.parse_args(rest, argparse.Namespace(changes=changes))
    if args.verb and changes:
        raise UserError(
            f"{args.verb} takes its settings from the model, not from {_CHANGE}{next(iter(changes))}"
        )
    return args


def main(program: Program, commands: Callable[[], "Commands"], argv: Sequence[str] | None) -> int:
    """Runs one command. The method's `commands` are imported only when needed. Returns the exit status."""
    handler = logging.StreamHandler(sys.stdout)
    loggers = [logging.getLogger(name) for name in (__package__, program.package)]
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.handlers, logger.propagate = [handler], False
    try:
        args = _parse(_parser(program), sys.argv[1:] if argv is None else argv)
        from anomaly_jax import verbs

        errors = verbs.execute(commands(), args)
    except UserError as error:
        errors = [str(error)]
    except OSError as error:
        errors = [f"{error.filename}: {error.strerror}" if error.filename else str(error)]
    except KeyboardInterrupt:
        return 130
    for message in errors:
        print(f"error: {message}", file=sys.stderr)
    return int(bool(errors))
