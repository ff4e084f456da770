"""Progress bars."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")


def progress(items: Iterable[T], label: str, total: int | None = None, unit: str = "image") -> Iterable[T]:
    """Iterates over `items`, with a bar on standard error once that has taken a second."""
    return tqdm(items, desc=label, total=total, unit=unit, delay=1, mininterval=1, leave=False)
