"""anomalib's models. Their time does not depend on their weights, so those stay random."""

import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import openvino
import timm
import torch
import torchvision
from anomalib.models.image.cfa.loss import CfaLoss
from anomalib.models.image.cfa.torch_model import CfaModel
from anomalib.models.image.dinomaly.torch_model import DinomalyModel
from anomalib.models.image.patchcore.torch_model import PatchcoreModel

from benchmarks import inputs
from benchmarks.inferencer import Inferencer
from benchmarks.timing import EPOCH_IMAGES, Work, python

SIDES = {"CFA": 224, "PatchCore": 256, "Dinomaly-S": 392, "Dinomaly-B": 392}
_FOLDER_IMAGES = 20
_COLD = """
import sys
from benchmarks.inferencer import Inferencer
Inferencer(sys.argv[1], "CPU").predict(sys.argv[2])
"""


def _model(name: str) -> torch.nn.Module:
    if name == "CFA":
        with mock.patch.object(
            torchvision.models, "wide_resnet50_2", return_value=torchvision.models.wide_resnet50_2()
        ):
            model = CfaModel("wide_resnet50_2", 1, 1, 3, 3, 1e-5)
        model.initialize_centroid([SimpleNamespace(image=torch.rand(4, 3, 224, 224))])
    elif name == "PatchCore":
        model = PatchcoreModel(["layer2", "layer3"], pre_trained=False)
        # Its default coreset: a tenth of the patches of as many images as our models learn from.
        model.memory_bank = torch.rand(inputs.SIZES["small"] * 32 * 32 // 10, 1536)
    else:
        create = timm.create_model
        with mock.patch.object(timm, "create_model", lambda *a, **k: create(*a, **k | {"pretrained": False})):
            model = DinomalyModel(f"vit_{'small' if name[-1] == 'S' else 'base'}_patch14_reg4_dinov2")
    return model.eval()


class _Deployed(torch.nn.Module):
    """With the scaling that anomalib puts into an exported model, so that it takes images of any size."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model, self.side = _model(name), SIDES[name]

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        result = self.model(torch.nn.functional.interpolate(image, self.side, mode="bilinear"))
        return result.pred_score, result.anomaly_map


def _exported(work: Path, name: str, side: int) -> Path:
    def fill(folder: Path) -> None:
        example, outputs = (torch.rand(1, 3, side, side),), ["pred_score", "anomaly_map"]
        torch.onnx.export(
            _Deployed(name).eval(),
            example,
            folder / "model.onnx",
            output_names=outputs,
            opset_version=17,
            dynamo=False,
        )

    return inputs.once(work / f"{name}-{side}", fill) / "model.onnx"


def _deployed(work: Path, name: str) -> Path:
    """For images of 1024 pixels, in OpenVINO's own format."""

    def fill(folder: Path) -> None:
        openvino.save_model(openvino.Core().read_model(_exported(work, name, 1024)), folder / "model.xml")

    return inputs.once(work / f"{name}-openvino", fill) / "model.xml"


def start(_work: Path) -> dict[str, Work]:
    return {
        "anomalib, --help": Work(
            partial(python, Path(sys.executable).with_name("anomalib"), "--help"), 1, 1, 0
        ),
        "anomalib, import": Work(partial(python, "-c", "import anomalib.models"), 1, 1, 0),
    }


def cold(work: Path, name: str) -> dict[str, Work]:
    """With OpenVINO's cache of compiled models filled."""
    image = inputs.pngs(work, "small") / "0.png"
    return {f"{name}, OpenVINO": Work(partial(python, "-c", _COLD, _deployed(work, name), image), 1, 1, 1)}


def warm(work: Path, name: str) -> dict[str, Work]:
    """The model alone, on a tensor that is already decoded and scaled."""
    image = torch.rand(1, 3, SIDES[name], SIDES[name])
    compiled = openvino.Core().compile_model(_exported(work, name, SIDES[name]), "CPU")
    precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    return {
        f"{name}, OpenVINO {precision}": Work(partial(compiled, image.numpy()), 1, 20),
        f"{name}, PyTorch": Work(partial(torch.no_grad()(_model(name)), image), 1, 3, 1),
    }


def pngs(work: Path, name: str) -> dict[str, Work]:
    """Warm, and with nothing written. Its time for an image does not depend on their number."""
    inferencer = Inferencer(_deployed(work, name), "CPU")
    files = sorted(inputs.pngs(work, "small").iterdir())[:_FOLDER_IMAGES]
    inferencer.predict(files[0])
    return {
        f"{name}, OpenVINO": Work(
            lambda: [inferencer.predict(file).pred_score for file in files], len(files), 1, 0
        )
    }


def cfa_epoch() -> dict[str, Work]:
    model, loss, count = _model("CFA").train(), CfaLoss(3, 3, 1e-5), EPOCH_IMAGES // 4
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=5e-4, amsgrad=True)

    def epoch(images: int) -> None:
        for batch in torch.rand(images, 3, 224, 224).split(4):
            optimiser.zero_grad()
            loss(model(batch)).backward(retain_graph=True)
            optimiser.step()

    epoch(4)
    return {"anomalib's CFA, PyTorch": Work(partial(epoch, count), count, 1, 0)}


def pixel_metrics(_work: Path) -> dict[str, Work]:
    from anomalib.metrics import AUPR, AUPRO, AUROC

    maps, masks = map(torch.from_numpy, inputs.maps_and_masks(inputs.SIZES["small"]))

    def call() -> None:
        values = {}
        for name, kind in {"pixel_auroc": AUROC, "pixel_ap": AUPR, "aupro": AUPRO}.items():
            metric = kind(fields=["anomaly_map", "gt_mask"])
            metric.update(SimpleNamespace(anomaly_map=maps, gt_mask=masks))
            values[name] = metric.compute().item()
        print("anomalib:", *(f"{name} {value:.5f}" for name, value in values.items()))

    return {"anomalib": Work(call, len(maps), 1, 0)}
