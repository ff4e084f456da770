"""Work that several hosts share through `jax.distributed`. With one host, each function is a plain call.

Every host runs the same command, so all reach these functions in the same order. Only the first writes
a run's files. Values travel as MessagePack: arrays, numbers, text, lists and dicts, and never code.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

import jax
import numpy as np
from flax import serialization

T = TypeVar("T")
U = TypeVar("U")


def join(coordinator: str, count: int | None, index: int | None) -> None:
    """Call it before any computation. "auto" leaves all three to a cluster that JAX knows, such as Slurm."""
    if coordinator == "auto":
        jax.distributed.initialize()
    else:
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator,
        )


def is_first() -> bool:
    return jax.process_index() == 0


def are_several() -> bool:
    return jax.process_count() > 1


def _gather(value: T) -> list[T]:
    from jax.experimental.multihost_utils import process_allgather

    data = np.frombuffer(serialization.msgpack_serialize([value], in_place=True), np.uint8)
    lengths = process_allgather(np.array(len(data))).tolist()
    # Powers of two leave few shapes to compile.
    rows = process_allgather(np.pad(data, (0, (1 << max(lengths).bit_length()) - len(data))))
    messages = (row[:length].tobytes() for row, length in zip(rows, lengths, strict=True))
    return [serialization.msgpack_restore(message)[0] for message in messages]  # type: ignore[index]


def broadcast_from_first(compute: Callable[[], Any]) -> Any:
    """What the first host computes, on every host."""
    return _gather(compute() if is_first() else None)[0] if are_several() else compute()


def map_over_hosts(
    work: Callable[[Sequence[T]], Iterable[U]], items: Sequence[T], block: int = 8
) -> Iterator[U]:
    """`work(items)`, which gives a result an item. Each host works on every n-th, and gets all the results.

    Args:
        block: how many results a host collects before it sends them.
    """
    if not are_several():
        yield from work(items)
        return
    count = jax.process_count()
    own = iter(work(items[jax.process_index() :: count]))
    for start in range(0, len(items), count * block):
        shares = _gather(list(islice(own, block)))
        for index in range(min(count * block, len(items) - start)):
            yield shares[index % count][index // count]
