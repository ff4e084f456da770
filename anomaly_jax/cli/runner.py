"""What every command line does: settings, logging and errors. It is light, so `--help` is instant."""

import argparse
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from anomaly_jax.errors import UserError
from anomaly_jax.system.out_of_memory import is_out_of_memory

_CHANGE = "--config."
_NO_MEMORY = (
    "there is not enough memory; use smaller images or a smaller batch, or close other programs "
    "that use this computer or its GPU"
)


class Parser(argparse.ArgumentParser):
    """A parser that reports a mistake in one line, and keeps the line breaks of its examples."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        # The message may repeat a URL, and a stream's URL may hold a password.
        raise UserError(re.sub(r"://\S+", "://…", f"{message} (see --help)"))


def _parse(parser: Parser, argv: Sequence[str]) -> argparse.Namespace:
    """Parses the arguments, and collects all `--config.KEY=VALUE` in the attribute `changes`."""
    changes, rest, words = {}, [], iter(argv)
    for word in words:
        if word.startswith(_CHANGE):
            key, equals, value = word.removeprefix(_CHANGE).partition("=")
            changes[key] = value if equals else next(words, "")
        else:
            rest.append(word)
    return parser.parse_args(rest, argparse.Namespace(changes=changes))


def run(
    parser: Parser,
    execute: Callable[[argparse.Namespace], list[str]],
    packages: Iterable[str],
    argv: Sequence[str] | None,
) -> int:
    """Parses the arguments, runs the command, and prints its errors.

    Args:
        parser: the program's parser.
        execute: runs the command, and returns a message for each input that it could not read.
        packages: the packages whose log is printed, in addition to this one.
        argv: the arguments, or None for those of the process.

    Returns:
        The exit status.
    """
    handler, args = logging.StreamHandler(sys.stdout), None
    for logger in map(logging.getLogger, ("anomaly_jax", *packages)):
        logger.setLevel(logging.INFO)
        logger.handlers, logger.propagate = [handler], False
    # This program has its own limit, which is higher than the size that Pillow warns about.
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")
    try:
        errors = execute(args := _parse(parser, sys.argv[1:] if argv is None else argv))
        stopped = False
    except UserError as error:
        errors, stopped = [str(error)], True
    except Exception as error:
        if is_out_of_memory(error):
            errors = [_NO_MEMORY]
        elif isinstance(error, OSError):
            errors = [f"{error.filename}: {error.strerror}" if error.filename else str(error)]
        else:
            raise
        stopped = True
    except KeyboardInterrupt:
        return 130
    for message in errors:
        print(f"error: {message}", file=sys.stderr, flush=True)
    if (
        stopped
        and getattr(args, "coordinator", None)
        and "jax" in sys.modules
        and sys.modules["jax"].distributed.is_initialized()
    ):
        # An orderly exit would wait for the other hosts, which are waiting for this one.
        os._exit(1)
    return 1 if errors else 0
