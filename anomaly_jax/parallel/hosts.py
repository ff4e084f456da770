"""Work that several hosts share through `jax.distributed`. With one host, each function is a plain call.

Every host runs the same command, so all hosts call these functions in the same order. Only the first host
writes the files of a run. Values are sent as MessagePack, which holds arrays, numbers, text, lists and
dicts, but never code.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar, cast

import jax
import numpy as np
from flax import serialization

T = TypeVar("T")
U = TypeVar("U")


def join(coordinator: str, count: int | None, index: int | None) -> None:
    """Connects this host to the others. Call it before any computation.

    Args:
        coordinator: the first host's "address:port". With "auto", JAX reads all three arguments from a
            cluster manager that it knows, such as Slurm.
        count: the number of hosts.
        index: this host's number, counted from 0.
    """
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
    """Whether this is the host that writes the files."""
    return jax.process_index() == 0


def are_several() -> bool:
    """Whether more than one host takes part."""
    return jax.process_count() > 1


def _all_gather(value: T) -> list[T]:
    from jax.experimental.multihost_utils import process_allgather

    data = np.frombuffer(serialization.msgpack_serialize([value], in_place=True), np.uint8)
    lengths = process_allgather(np.array(len(data))).tolist()
    # Padding to a power of two keeps the number of compiled shapes small.
    padded_length = 2 ** max(lengths).bit_length()
    rows = process_allgather(np.pad(data, (0, padded_length - len(data))))
    messages = (row[:length].tobytes() for row, length in zip(rows, lengths, strict=True))
    return [serialization.msgpack_restore(message)[0] for message in messages]  # type: ignore[index]


def broadcast_from_first(compute: Callable[[], T]) -> T:
    """Calls `compute` on the first host only, and returns its result on every host."""
    if not are_several():
        return compute()
    return cast(T, _all_gather(compute() if is_first() else None)[0])


def map_over_hosts(
    work: Callable[[Sequence[T]], Iterable[U]], items: Sequence[T], *, block: int = 8
) -> Iterator[U]:
    """Splits the items between the hosts. With n hosts, each works on every n-th item.

    Args:
        work: gives one result for each of the items that it is passed.
        items: the same on every host.
        block: how many results a host collects before it sends them.

    Yields:
        All results on every host, in the order of the items.
    """
    if not are_several():
        yield from work(items)
        return
    count = jax.process_count()
    own = iter(work(items[jax.process_index() :: count]))
    for start in range(0, len(items), count * block):
        per_host = _all_gather(list(islice(own, block)))
        for index in range(min(count * block, len(items) - start)):
            yield per_host[index % count][index // count]
