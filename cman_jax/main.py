"""The command line: `python -m cman_jax.main --help`."""

import sys
from collections.abc import Sequence

from anomaly_jax.allocator import keep_freed_memory
from anomaly_jax.cli import parser

_PROGRAM = parser.Program(
    package="cman_jax",
    subject="images or video",
    default_config="cman_images, or cman_video for video files",
    demo_config="cman_demo",
    by_patches=False,
    watches_video=True,
)


def main(argv: Sequence[str] | None = None) -> int:
    return parser.main(_PROGRAM, argv)


def script() -> int:
    """The `cman` command. It owns its process, and so may tune the allocator."""
    keep_freed_memory()
    return main()


if __name__ == "__main__":
    sys.exit(script())
