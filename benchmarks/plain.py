"""How the plain PyTorch networks are run: on a GPU, both eagerly and compiled, in our precision."""

from collections.abc import Callable

import torch

from benchmarks.timing import Work

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


def mixed() -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU)


def contenders(
    forward: Callable[..., object], use: Callable[[Callable[..., object]], object], items: int
) -> dict[str, Work]:
    """`use` does the work, with a version of `forward`."""
    torch.backends.cudnn.benchmark = True
    versions = {"PyTorch": forward} | ({"PyTorch, compiled": torch.compile(forward)} if ON_GPU else {})

    def call(version: Callable[..., object]) -> None:
        use(version)
        if ON_GPU:
            torch.cuda.synchronize()

    return {
        label: Work(lambda version=version: call(version), items, 5) for label, version in versions.items()
    }
