"""The false-alarm rate that is asked for, against the one that is got on good test images.

python -m benchmarks.rates DATA RUN/model [DATA RUN/model ...]
"""

import sys

import numpy as np

import rdcfa_jax
from anomaly_jax.data.dataset import by_class
from anomaly_jax.data.sources import read_dataset

RATES = 0.01, 0.02, 0.05, 0.1


def main(pairs: list[str]) -> None:
    rows = {}
    for folder, path in zip(pairs[::2], pairs[1::2], strict=True):
        model = rdcfa_jax.load(path)
        good = [sample for sample in read_dataset(folder).test if not sample.anomalous]
        thresholds = [model.calibrate(false_alarm_rate=rate).calibrations for rate in RATES]
        for name, samples in by_class(good).items():
            verdicts = model.predict([sample.image for sample in samples])
            alarms = [[v.score > own[v.class_name].threshold for own in thresholds] for v in verdicts]
            rows[f"{name} ({len(samples)})"] = 100 * np.mean(alarms, axis=0)
    print("| Asked for |", " | ".join(f"{100 * rate:g}" for rate in RATES), "|")
    for name, row in (rows | {"mean": np.mean(list(rows.values()), axis=0)}).items():
        print(f"| {name} |", " | ".join(f"{x:.1f}" for x in row), "|")


if __name__ == "__main__":
    main(sys.argv[1:])
