"""The command line: `python -m cman_jax.main --help`."""

import sys
from collections.abc import Sequence
from importlib import import_module

from anomaly_jax import cli
from anomaly_jax.allocator import keep_freed_memory

_PROGRAM = cli.Program(
    package="cman_jax",
    subject="images or video",
    default_config="cman_images, or cman_video for video files",
    by_patches=False,
)


def main(argv: Sequence[str] | None = None) -> int:
    return cli.main(_PROGRAM, lambda: import_module("cman_jax.api").COMMANDS, argv)


if __name__ == "__main__":
    keep_freed_memory()
    sys.exit(main())
