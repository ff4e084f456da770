"""TensorBoard's curves of the loss terms, for the runs that ask for them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

FOLDER = "tensorboard"

_wanted = ContextVar("curves", default=False)


@contextmanager
def recording(wanted: bool) -> Iterator[None]:
    """Whether training writes curves meanwhile. It is no setting of a config, as it changes no model."""
    token = _wanted.set(wanted)
    try:
        yield
    finally:
        _wanted.reset(token)


@contextmanager
def writer(workdir: Path | None, first_epoch: int) -> Iterator[Callable[[int, Mapping[str, float]], None]]:
    """Gives a function that records an epoch's terms. Those that a killed run left after it are dropped."""
    if workdir is None or not _wanted.get():
        yield lambda epoch, terms: None
        return
    from tensorboardX import SummaryWriter  # slow to import

    with SummaryWriter(str(workdir.resolve() / FOLDER), purge_step=first_epoch, flush_secs=5) as events:

        def record(epoch: int, terms: Mapping[str, float]) -> None:
            for name, value in terms.items():
                events.add_scalar(f"train/{name}", value, epoch)

        yield record
