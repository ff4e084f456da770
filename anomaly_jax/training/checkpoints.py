"""Orbax checkpoints, each of which is whole or absent."""

import errno
import os
import shutil
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from flax import serialization

from anomaly_jax.errors import UserError
from anomaly_jax.parallel import hosts

_OVERHEAD = 2**21
"""The most that a checkpoint takes besides its arrays, in bytes."""
_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
"""A full disk, a used-up quota, and a file that is larger than the disk allows."""


def _is_out_of_room(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno:
        return error.errno in _NO_ROOM
    # TensorStore raises a ValueError, with the system's error in its text.
    in_text = any(os.strerror(code) in str(error) for code in _NO_ROOM)
    return in_text or (error.__cause__ is not None and _is_out_of_room(error.__cause__))


class Checkpoints:
    """Numbered trees of NumPy arrays in a folder. Without a folder, nothing is kept.

    Of several hosts, only the first has a folder, and it tells the others what it finds there.
    """

    def __init__(self, folder: Path | None, keep: int | None = None) -> None:
        self._folder, self._manager = folder, None
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            options = ocp.CheckpointManagerOptions(
                max_to_keep=keep,
                create=False,
                enable_async_checkpointing=False,
                cleanup_tmp_directories=True,
                multiprocessing_options=ocp.options.MultiprocessingOptions(active_processes={0}),
            )
            self._manager = ocp.CheckpointManager(folder.resolve(), options=options)

    def latest(self) -> int:
        """The highest number saved, or 0."""
        return hosts.broadcast_from_first(lambda: (self._manager.latest_step() or 0) if self._manager else 0)

    def save(self, number: int, tree: Any) -> None:
        if not (self._manager and self._folder):
            return
        needed = sum(x.nbytes for x in jax.tree.leaves(tree))
        free = shutil.disk_usage(self._folder).free
        no_room = UserError(
            f"{self._folder}: cannot write a checkpoint of {needed / 1e6:.1f} MB, with "
            f"{free / 1e6:.1f} MB free; make room on that disk, and run again to resume"
        )
        # When one write fails, Orbax leaves the others running, and each then prints a traceback.
        if free < needed + _OVERHEAD:
            raise no_room
        try:
            self._manager.save(number, args=ocp.args.StandardSave(tree))
        except (ValueError, OSError) as error:
            if _is_out_of_room(error):
                raise no_room from error
            # TensorStore ends its messages with many lines of its own state.
            cause = " ".join(str(error).partition(" [source locations=")[0].split())
            raise UserError(
                f"{self._folder}: cannot write checkpoint {number} ({type(error).__name__}: {cause})"
            ) from error

    def _read(self, number: int, like: Any) -> Any:
        assert self._manager is not None
        try:
            return self._manager.restore(number, args=ocp.args.StandardRestore(like))
        except Exception as error:  # Orbax raises many unrelated types on damaged files
            raise UserError(
                f"{self._folder}: checkpoint {number} is damaged; delete this folder to start anew"
            ) from error

    def restore(self, number: int, like: Any = None) -> Any:
        """The tree saved under `number`, with the structure of `like` if given."""
        plain = hosts.broadcast_from_first(lambda: serialization.to_state_dict(self._read(number, like)))
        return serialization.from_state_dict(like, plain)
