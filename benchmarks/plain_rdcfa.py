"""RD-CFA's published and default networks as they are usually written in PyTorch, with random weights."""

from collections.abc import Callable

import timm
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.plain import DEVICE, contenders, mixed
from benchmarks.timing import EPOCH_IMAGES, GPU_BATCH, Work

WIDTH, LATENT, SIDE, BATCH = 1792, 50, 56, 4


def _stages(name: str, stages: tuple[int, ...]) -> nn.Module:
    return timm.create_model(name, features_only=True, out_indices=stages).to(
        memory_format=torch.channels_last
    )


def _pooled(x: torch.Tensor) -> torch.Tensor:
    return F.avg_pool2d(F.leaky_relu(x), 3, 1, 1)


def _distances(queries: torch.Tensor, bank: torch.Tensor) -> torch.Tensor:
    return queries.float().square().sum(-1, keepdim=True) - 2 * queries @ bank.T + bank.square().sum(-1)


class Head(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.phi, self.q = nn.Linear(WIDTH + 2, WIDTH), nn.Linear(WIDTH, 2 * LATENT)
        self.class_means = nn.Parameter(torch.randn(BATCH, LATENT))
        self.register_buffer("bank", torch.randn(SIDE**2, WIDTH + 2 * LATENT))
        self.register_buffer("places", torch.rand(1, 2, SIDE, SIDE))

    def forward(self, stages: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        grids = [F.interpolate(x, SIDE, mode="bilinear") for x in stages]
        phi = self.phi(torch.cat([self.places.expand(len(grids[0]), -1, -1, -1), *grids], 1).flatten(2).mT)
        mean, log_variance = self.q(phi).float().chunk(2, -1)
        queries = torch.cat([phi, mean, log_variance.exp()], -1)
        return _distances(queries, self.bank).topk(3, largest=False).values, mean, log_variance


def epoch() -> dict[str, Work]:
    """On cached features, as ours is. Eq. 9 costs nothing beside the rest, and is left out."""
    head, count = Head().to(DEVICE), 4 * EPOCH_IMAGES
    optimiser = torch.optim.AdamW(head.parameters(), 5e-5, weight_decay=5e-4, amsgrad=True, fused=True)
    stages = [torch.randn(count, 256 << i, SIDE >> i, SIDE >> i, dtype=torch.float16) for i in range(3)]

    def loss(batch: list[torch.Tensor]) -> torch.Tensor:
        with mixed():
            nearest, mean, log_variance = head([x.float() for x in batch])
        kld = (mean - head.class_means[:, None]) ** 2 + log_variance.exp() - log_variance - 1
        return 1000 * nearest.mean() + 0.5 * kld.sum(-1).mean()

    def use(version: Callable[..., torch.Tensor]) -> None:
        for start in range(0, count, BATCH):
            optimiser.zero_grad()
            version([x[start : start + BATCH].to(DEVICE, non_blocking=True) for x in stages]).backward()
            optimiser.step()

    return contenders(loss, use, count)


class Published(nn.Module):
    side = 224

    def __init__(self) -> None:
        super().__init__()
        self.backbone, self.head = _stages("wide_resnet50_2", (1, 2, 3)), Head()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        nearest = self.head([_pooled(stage) for stage in self.backbone(x)])[0].clamp(min=0).sqrt()
        return (nearest * (-nearest).softmax(-1))[..., 0]


class Default(nn.Module):
    side = 448

    def __init__(self) -> None:
        super().__init__()
        self.main = timm.create_model("vit_small_patch14_reg4_dinov2", img_size=self.side, depth=8)
        self.texture = _stages("resnet18", (2, 3))
        self.phis = nn.ModuleList(nn.Linear(384, 384) for _ in range(3))
        self.register_buffer("banks", torch.randn(3, 9216, 384))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        blocks = self.main.forward_intermediates(x, [*range(2, 8)], output_fmt="NLC", intermediates_only=True)
        blocks = [F.layer_norm(block, (384,)).mT.unflatten(2, (32, 32)) for block in blocks]
        fine, coarse = map(_pooled, self.texture(x))
        grids = (
            sum(blocks[:4]) / 4,
            F.avg_pool2d(sum(blocks[4:]) / 2, 2),
            torch.cat([F.avg_pool2d(fine, 2), coarse], 1),
        )
        maps = [
            _distances(phi(grid.flatten(2).mT), bank)
            .amin(-1)
            .clamp(min=0)
            .sqrt()
            .view(-1, 1, *grid.shape[2:])
            for grid, phi, bank in zip(grids, self.phis, self.banks, strict=True)
        ]
        return sum(F.interpolate(values, 32, mode="bilinear") for values in maps) / 3


def inference(recipe: str) -> dict[str, Work]:
    network = (Published if recipe == "mvtec" else Default)().to(DEVICE).eval()
    x = torch.rand(GPU_BATCH, 3, network.side, network.side, device=DEVICE).to(
        memory_format=torch.channels_last
    )

    def use(version: Callable[..., torch.Tensor]) -> None:
        with torch.no_grad(), mixed():
            version(x).cpu()

    return contenders(network, use, GPU_BATCH)
