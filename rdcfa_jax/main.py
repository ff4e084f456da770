"""The command line: `python -m rdcfa_jax.main --help`."""

import sys
from collections.abc import Sequence
from importlib import import_module

from anomaly_jax import cli

_PROGRAM = cli.Program(package="rdcfa_jax", subject="images", default_config="inspection", by_patches=True)


def main(argv: Sequence[str] | None = None) -> int:
    return cli.main(_PROGRAM, lambda: import_module("rdcfa_jax.api").COMMANDS, argv)


if __name__ == "__main__":
    sys.exit(main())
