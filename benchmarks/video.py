"""Times a video model on some videos, warm and with decoding. Keep the machine otherwise idle.

python -m benchmarks.video MODEL VIDEO...
"""

import sys
import time

import cman_jax


def main(folder: str, *videos: str) -> None:
    model = cman_jax.load(folder)
    model.predict(videos[0])
    start = time.perf_counter()
    frames = len(model.predict(videos))
    print(f"{frames} frames, {frames / (time.perf_counter() - start):.0f} a second")


if __name__ == "__main__":
    main(*sys.argv[1:])
