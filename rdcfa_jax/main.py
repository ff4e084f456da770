"""The command line: `python -m rdcfa_jax.main --help`."""

import sys
from collections.abc import Sequence

from anomaly_jax.cli import parser

_PROGRAM = parser.Program(
    package="rdcfa_jax", subject="images", default_config="inspection", demo_config="demo", by_patches=True
)


def main(argv: Sequence[str] | None = None) -> int:
    return parser.main(_PROGRAM, argv)


if __name__ == "__main__":
    sys.exit(main())
