"""CMAN's networks for MNIST and Ped2 as they are usually written in PyTorch."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.plain import DEVICE, ON_GPU, contenders, mixed
from benchmarks.timing import CMAN_BATCH, Work

CODE, BINS = 64, 100


class Block(nn.Module):
    def __init__(self, first: nn.Module, second: nn.Module, skip: nn.Module, norm: type, width: int) -> None:
        super().__init__()
        self.main = nn.Sequential(first, norm(width), nn.LeakyReLU(), second, norm(width))
        self.skip = nn.Sequential(skip, norm(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.leaky_relu(self.main(x) + self.skip(x))


class CausalConv(nn.Conv3d):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(F.pad(x, (0, 0, 0, 0, 1, 0)))


def down(a: int, b: int) -> Block:
    first = nn.Conv2d(a, b, 3, 2, 1, bias=False)
    skip = nn.Conv2d(a, b, 1, 2, bias=False)
    return Block(first, nn.Conv2d(b, b, 3, 1, 1, bias=False), skip, nn.BatchNorm2d, b)


def up(a: int, b: int) -> Block:
    first, skip = (nn.ConvTranspose2d(a, b, k, 2, k // 2, 1, bias=False) for k in (5, 1))
    return Block(first, nn.Conv2d(b, b, 3, 1, 1, bias=False), skip, nn.BatchNorm2d, b)


def down3d(a: int, b: int, stride: tuple[int, int, int]) -> Block:
    first, second = (CausalConv(i, b, (2, 3, 3), s, (0, 1, 1), bias=False) for i, s in ((a, stride), (b, 1)))
    return Block(first, second, nn.Conv3d(a, b, 1, stride, bias=False), nn.BatchNorm3d, b)


def up3d(a: int, b: int, stride: tuple[int, int, int]) -> Block:
    extra = tuple(s - 1 for s in stride)
    first, skip = (nn.ConvTranspose3d(a, b, 5, stride, 2, extra, bias=False) for _ in range(2))
    return Block(first, nn.Conv3d(b, b, 3, 1, 1, bias=False), skip, nn.BatchNorm3d, b)


class Masked(nn.Linear):
    """On (batch, time, position × channel). With `temporal`, the step before is visible too."""

    def __init__(self, a: int, b: int, strict: bool, temporal: bool) -> None:
        super().__init__(CODE * a, CODE * b)
        order = torch.ones(CODE, CODE).tril(-int(strict))
        self.register_buffer("mask", torch.kron(order, torch.ones(b, a)))
        self.before = nn.Linear(CODE * a, CODE * b, bias=False) if temporal else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = F.linear(x, self.weight * self.mask, self.bias)
        return y + self.before(F.pad(x, (0, 0, 1, -1))) if self.before else y


class Swap(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.transpose(1, 2)


def _dense(a: int, b: int) -> list[nn.Module]:
    return [nn.Linear(a, b), nn.BatchNorm1d(b), nn.LeakyReLU()]


def _mnist() -> tuple[list[nn.Module], list[nn.Module]]:
    encoder = [down(1, 32), down(32, 64), nn.Flatten(), *_dense(3136, 64), nn.Linear(64, CODE)]
    decoder = [nn.Flatten(), *_dense(CODE, 64), *_dense(64, 3136), nn.Unflatten(1, (64, 7, 7))]
    return [*encoder, nn.Unflatten(1, (1, CODE))], [*decoder, up(64, 32), up(32, 16), nn.Conv2d(16, 1, 1)]


def _ped2() -> tuple[list[nn.Module], list[nn.Module]]:
    space, time = (1, 2, 2), (2, 1, 1)
    downs = map(down3d, (1, 8, 12, 18, 27), (8, 12, 18, 27, 40), (space, time, space, time, space))
    ups = map(up3d, (40, 40, 27, 18, 12), (40, 27, 18, 12, 8), (space, space, time, space, time))
    decoder = [nn.Linear(CODE, 640), nn.LeakyReLU(), nn.Unflatten(2, (40, 4, 4)), Swap()]
    return [*downs, Swap(), nn.Flatten(2), nn.Linear(640, CODE)], [*decoder, *ups, nn.Conv3d(8, 1, 1)]


NETWORKS = {
    "cman_mnist": (_mnist, (1, 28, 28), (32, 32, 32, 32), 100, 0.005),
    "cman_ped2": (_ped2, (1, 8, 32, 32), (4, 4, 4, 4), 2000, 0.002),
}


class Network(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        build, self.shape, channels, slots, self.threshold = NETWORKS[name]
        encoder, decoder = build()
        self.encoder = nn.Sequential(*encoder, nn.Sigmoid())
        self.decoder = nn.Sequential(*decoder)
        layers: list[nn.Module] = []
        for index, (a, b) in enumerate(pairwise((1, *channels, BINS))):
            layers += [Masked(a, b, index == 0, len(self.shape) == 4), nn.LeakyReLU()]
        self.estimator = nn.Sequential(*layers[:-1])
        self.slots = nn.Parameter(torch.rand(slots, CODE))

    def recall(self, z: torch.Tensor) -> torch.Tensor:
        weights = (z @ self.slots.T).softmax(-1)
        return F.normalize(weights * (weights > self.threshold), p=1, dim=-1) @ self.slots

    def forward(self, x: torch.Tensor, memory: bool) -> tuple[torch.Tensor, torch.Tensor]:
        with mixed():
            z = self.encoder(x + 0.025 * torch.randn_like(x) if self.training else x).float()
        bins = (z.detach() * BINS).long().clamp(max=BINS - 1)
        density = F.cross_entropy(self.estimator(z).reshape(-1, BINS), bins.flatten(), reduction="none")
        recalled = self.recall(z) if memory else z
        with mixed():
            x_hat = self.decoder(recalled)
        return ((x - x_hat) ** 2).flatten(1).sum(1), density.reshape(len(x), -1).sum(1)


def _batches(network: Network) -> torch.Tensor:
    return torch.rand(40 if ON_GPU else 1, CMAN_BATCH, *network.shape)


def step(name: str) -> dict[str, Work]:
    """Steps of the first stage, which trains the autoencoder and the estimator."""
    network = Network(name).to(DEVICE)
    optimiser = torch.optim.Adam(network.parameters(), 2e-4, (0.5, 0.999), fused=ON_GPU or None)
    batches = _batches(network)

    def use(version: Callable[..., tuple[torch.Tensor, torch.Tensor]]) -> None:
        for x in batches:
            optimiser.zero_grad()
            reconstruction, density = version(x.to(DEVICE, non_blocking=True), memory=False)
            (reconstruction + 0.1 * density).mean().backward()
            optimiser.step()

    return contenders(network, use, CMAN_BATCH * len(batches))


def scoring(name: str) -> dict[str, Work]:
    network = Network(name).to(DEVICE).eval()
    batches = _batches(network)

    @torch.no_grad()
    def use(version: Callable[..., tuple[torch.Tensor, torch.Tensor]]) -> None:
        torch.cat([sum(version(x.to(DEVICE, non_blocking=True), memory=True)) for x in batches]).cpu()

    return contenders(network, use, CMAN_BATCH * len(batches))
