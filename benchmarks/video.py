"""Draws still objects, camera faults and changes of light into real normal frames, and counts the events.

python -m benchmarks.video DATA RUN/model [--trials N] [--only NAME ...] [--rates]

DATA has test videos with labels. Each trial is a stretch of their normal frames that changes after 1 s.
`--rates` instead scores the test videos with fewer frames, and at uneven times.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from itertools import islice

import cv2
import numpy as np

import cman_jax
from anomaly_jax.data.video.footage import read_footage
from anomaly_jax.data.video.footage_stats import runs
from anomaly_jax.data.video.frames import read_frames
from anomaly_jax.models.events import FAULTS

BEFORE_SECONDS, AFTER_SECONDS, FROZEN_SECONDS = 1, 4, 12
LEAST_CONTRAST = 50
"""Out of 255, in one channel, between an object and what it hides."""

Change = Callable[[np.ndarray], np.ndarray]
Random = np.random.Generator


def still_object(first: np.ndarray, random: Random) -> Change:
    """A box of one random colour, on 1% of the frame. In grey footage, it is grey."""
    height, width = first.shape[:2]
    rows = round(np.sqrt(0.01 * height * width) * random.uniform(0.75, 1.33))
    columns = round(0.01 * height * width / rows)
    top, left = random.integers(height - rows), random.integers(width - columns)
    box, is_grey = np.s_[top : top + rows, left : left + columns], np.ptp(first, axis=-1).mean() < 3
    colours = random.integers(256, size=(100, 1 if is_grey else 3))
    colour = colours[np.abs(colours - first[box].mean(axis=(0, 1))).max(axis=1) >= LEAST_CONTRAST][0]

    def change(frame: np.ndarray) -> np.ndarray:
        frame[box] = random.normal(colour, 2, frame[box].shape)
        return frame

    return change


def covered(first: np.ndarray, random: Random) -> Change:
    """Something dark or bright is before the lens, with soft folds and the sensor's noise."""
    folds = cv2.resize(random.uniform(0.7, 1, (3, 3)), first.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    cover = random.choice([5, 40, 120, 220]) * folds[..., None]
    return lambda frame: cover + random.normal(0, 2, frame.shape)


def blurred(first: np.ndarray, random: Random) -> Change:
    """By 1 to 3% of the frame's width."""
    sigma = random.uniform(0.01, 0.03) * first.shape[1]
    return lambda frame: (
        np.atleast_3d(cv2.GaussianBlur(frame, (0, 0), sigma)) + random.normal(0, 1, frame.shape)
    )


def _warp(first: np.ndarray, matrix: np.ndarray) -> Change:
    size = first.shape[1::-1]
    return lambda frame: np.atleast_3d(cv2.warpAffine(frame, matrix, size, borderMode=cv2.BORDER_REFLECT))


def shifted(first: np.ndarray, random: Random) -> Change:
    """By 4 to 20% of the frame, in any direction."""
    angle, share = random.uniform(0, 2 * np.pi), random.uniform(0.04, 0.2)
    offset = share * np.array(first.shape[1::-1]) * (np.cos(angle), np.sin(angle))
    return _warp(first, np.column_stack([np.eye(2), offset]))


def turned(first: np.ndarray, random: Random) -> Change:
    """By 15 to 345 degrees."""
    return _warp(first, cv2.getRotationMatrix2D(np.divide(first.shape[1::-1], 2), random.uniform(15, 345), 1))


def frozen(first: np.ndarray, _: Random) -> Change:
    return lambda _: first


def unchanged(_: np.ndarray, __: Random) -> Change:
    return lambda frame: frame


def exposure(_: np.ndarray, random: Random) -> Change:
    """From 30% less light to 30% more, within a few frames."""
    gains = iter(np.linspace(1, gain := random.uniform(0.7, 1.3), 10))
    return lambda frame: next(gains, gain) * frame


def shadow(first: np.ndarray, random: Random) -> Change:
    """A soft shadow over about half of the frame takes 30% of the light, within a few frames."""
    rows, columns = np.indices(first.shape[:2]) / np.reshape(first.shape[:2], (2, 1, 1)) - 0.5
    angle, depths = random.uniform(0, 2 * np.pi), iter(np.linspace(0, 0.3, 10))
    side = rows * np.sin(angle) + columns * np.cos(angle) - random.uniform(-0.3, 0.3)
    return lambda frame: frame * (1 - next(depths, 0.3) / (1 + np.exp(side / 0.03)))[..., None]


CHANGES = {
    x.__name__: x
    for x in (still_object, covered, blurred, shifted, turned, frozen, unchanged, exposure, shadow)
}


def normal_stretches(data: str, length: int, count: int) -> Iterator[list[np.ndarray]]:
    """They are evenly spaced, and may overlap."""
    videos = read_footage(data, for_testing=True).test
    starts = [
        (video, x) for video in videos for a, b in runs(~video.labels) for x in range(a, b - length + 1)
    ]
    chosen = [starts[index] for index in np.linspace(0, len(starts) - 1, count).astype(int)]
    for video in videos:
        if own := [start for other, start in chosen if other is video]:
            frames = islice(enumerate(read_frames(video.source)), own[-1] + length)
            kept = {number: frame for number, frame in frames if any(0 <= number - x < length for x in own)}
            yield from ([kept[start + offset] for offset in range(length)] for start in own)


def trial(model: cman_jax.VideoModel, frames: list[np.ndarray], name: str, random: Random) -> list[bool]:
    """Whether an event began in time and lasted to the end, and whether it was a fault of the camera."""
    onset, limit = round(BEFORE_SECONDS * model.frame_rate), 10 if name == "frozen" else 2
    change = CHANGES[name](frames[onset].astype(np.float32), random)
    later = [frames[onset]] * round(FROZEN_SECONDS * model.frame_rate) if name == "frozen" else frames[onset:]
    changed = [np.rint(change(frame.astype(np.float32))).clip(0, 255).astype(np.uint8) for frame in later]
    verdicts = model.predict(frames[:onset] + changed)
    lasting = [
        event
        for event in cman_jax.events(verdicts)
        if event.start_seconds <= BEFORE_SECONDS + limit and event.end_seconds >= verdicts[-1].seconds - 0.5
    ]
    return [bool(lasting), any(event.kind in FAULTS for event in lasting)]


def compare_rates(model: cman_jax.VideoModel, data: str) -> None:
    videos, random = read_footage(data, for_testing=True).test, np.random.default_rng(0)
    choices = {
        "all": lambda numbers: numbers,
        "every second": lambda numbers: numbers[::2],
        "every third": lambda numbers: numbers[::3],
        "a random half": lambda numbers: numbers[random.random(len(numbers)) < 0.5],
    }
    print("| Frames | False alarms | Recall | Frames a second, with decoding |\n|---|---|---|---|")
    model.warm_up()
    for name, choose in choices.items():
        alarms, labels, start = [], [], time.perf_counter()
        for video in videos:
            kept = set(choose(np.arange(len(video.labels))).tolist())
            frames = ((n / model.frame_rate, x) for n, x in enumerate(read_frames(video.source)) if n in kept)
            alarms += [verdict.anomalous for verdict in model.stream(frames)]
            labels += video.labels[sorted(kept)].tolist()
        rates = (100 * np.mean(np.array(alarms)[np.array(labels) == truth]) for truth in (False, True))
        speed = len(alarms) / (time.perf_counter() - start)
        print(f"| {name} | {' | '.join(f'{x:.1f}' for x in rates)} | {speed:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("model")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--only", nargs="+", choices=CHANGES, default=list(CHANGES))
    parser.add_argument("--rates", action="store_true")
    args = parser.parse_args()
    model = cman_jax.load(args.model)
    if args.rates:
        compare_rates(model, args.data)
        return
    length = round((BEFORE_SECONDS + AFTER_SECONDS) * model.frame_rate)
    stretches = list(normal_stretches(args.data, length, args.trials))
    print(f"| Of {args.trials} trials | An event in time, that lasts | Of those, faults |\n|---|---|---|")
    for name in args.only:
        random = np.random.default_rng(0)
        found, faults = np.sum([trial(model, frames, name, random) for frames in stretches], axis=0)
        print(f"| {name} | {found} | {faults} |", flush=True)


if __name__ == "__main__":
    main()
