"""Writes the loss terms for TensorBoard, if a run asks for it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

FOLDER = "tensorboard"

_enabled = ContextVar("tensorboard", default=False)


@contextmanager
def recording(wanted: bool) -> Iterator[None]:
    """Turns TensorBoard logging on or off inside a `with` block.

    This is not a setting in the config, because it does not change the model.
    """
    token = _enabled.set(wanted)
    try:
        yield
    finally:
        _enabled.reset(token)


@contextmanager
def writer(workdir: Path | None, first_epoch: int) -> Iterator[Callable[[int, Mapping[str, float]], None]]:
    """Opens the TensorBoard log of a run.

    Args:
        workdir: the run's folder, or None to write nothing.
        first_epoch: the first epoch that will be recorded. If an interrupted run logged this epoch or
            later ones, those entries are dropped.

    Yields:
        A function that records the loss terms of an epoch.
    """
    if workdir is None or not _enabled.get():
        yield lambda epoch, terms: None
        return
    from tensorboardX import SummaryWriter  # slow to import

    with SummaryWriter(str(workdir.resolve() / FOLDER), purge_step=first_epoch, flush_secs=5) as events:

        def record(epoch: int, terms: Mapping[str, float]) -> None:
            for name, value in terms.items():
                events.add_scalar(f"train/{name}", value, epoch)

        yield record
