"""anomalib's inferencer for OpenVINO, in a module that imports nothing else, for the cold start."""

from contextlib import chdir
from pathlib import Path
from typing import Any

from anomalib.deploy import OpenVINOInferencer


class Inferencer(OpenVINOInferencer):
    def __init__(self, path: str | Path, device: str) -> None:
        # It keeps compiled models in the working directory.
        with chdir(Path(path).parent):
            super().__init__(path, device)

    @staticmethod
    def post_process(predictions: Any) -> dict[str, Any]:
        """By order, as compiling can give an output more names than the one that anomalib expects."""
        return dict(zip(("pred_score", "anomaly_map"), predictions.to_tuple(), strict=True))
