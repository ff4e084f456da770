"""Exported models against the models themselves, on a data set whose test images all have one size.

python -m benchmarks.exported DATA_DIR RUN/model ...

onnxruntime runs in a process in which JAX cannot be imported. Beside the run's own AUROC, the last column
shows what bfloat16 costs.
"""

import json
import sys
import tempfile
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np

from anomaly_jax.config import load_config
from anomaly_jax.data.sources import read_dataset
from anomaly_jax.evaluation.metrics import image_metrics
from anomaly_jax.models.saved_model import read_manifest
from benchmarks.timing import python

_RUNTIME = """
import json, os, sys
sys.modules["jax"], os.environ["ORT_DISABLE_TELEMETRY"] = None, "1"
import numpy, onnxruntime
from PIL import Image

session = onnxruntime.InferenceSession("model.onnx")
images = (numpy.asarray(Image.open(path).convert("RGB")) for path in json.load(open("paths.json")))
numpy.save("results.npy", [session.run(["score", "anomalous"], {"image": image}) for image in images])
"""


def main(data: str, *folders: str) -> None:
    samples = read_dataset(data, for_testing=True).test
    paths = [str(Path(sample.image).resolve()) for sample in samples]
    anomalous = np.array([s.anomalous for s in samples])
    classes = np.array([s.class_name for s in samples])
    print("| Model | Verdicts that agree | Largest difference | Float32 AUROC |\n|---|---|---|---|")
    for folder in folders:
        model = import_module(f"{read_manifest(Path(folder))['method']}_jax").load(folder)
        verdicts = replace(model, config=load_config(model.config, {"precision": "float32"})).predict(paths)
        with tempfile.TemporaryDirectory() as scratch:
            model.export(Path(scratch, "model.onnx"), verdicts[0].size)
            Path(scratch, "paths.json").write_text(json.dumps(paths))
            python("-c", _RUNTIME, cwd=scratch)
            scores, alarms = np.load(Path(scratch, "results.npy")).T
        expected = np.array([v.score for v in verdicts])
        agree = np.sum(alarms == [v.anomalous for v in verdicts])
        auroc = np.mean(
            [
                image_metrics(expected[classes == x], anomalous[classes == x])["image_auroc"]
                for x in set(classes)
            ]
        )
        cells = (
            folder,
            f"{agree} of {len(paths)}",
            f"{np.abs(scores / expected - 1).max():.3%}",
            f"{100 * auroc:.2f}",
        )
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
