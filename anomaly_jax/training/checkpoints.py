"""Orbax checkpoints, which are either written completely or not at all."""

import errno
import os
import shutil
from pathlib import Path

import jax
import orbax.checkpoint as ocp
from flax import serialization
from jaxtyping import PyTree

from anomaly_jax.errors import UserError
from anomaly_jax.parallel import hosts

_OVERHEAD = 2**21
"""The largest number of bytes that a checkpoint needs in addition to its arrays."""
_NO_SPACE_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
"""A full disk, a used-up quota, and a file that is larger than the disk allows."""


def _is_out_of_space(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno:
        return error.errno in _NO_SPACE_ERRORS
    # TensorStore raises a ValueError, with the system's error in its text.
    in_text = any(os.strerror(code) in str(error) for code in _NO_SPACE_ERRORS)
    return in_text or (error.__cause__ is not None and _is_out_of_space(error.__cause__))


class Checkpoints:
    """Numbered trees of NumPy arrays in a folder.

    With several hosts, only the first has a folder. It sends what it reads there to the others.

    Args:
        folder: where to write, or None to save nothing.
        keep: how many of the newest checkpoints to keep, or None to keep all.
    """

    def __init__(self, folder: Path | None, *, keep: int | None = None) -> None:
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
        """Returns the highest number that was saved, or 0 if there is no checkpoint."""
        return hosts.broadcast_from_first(lambda: (self._manager.latest_step() or 0) if self._manager else 0)

    def save(self, number: int, tree: PyTree) -> None:
        """Writes a checkpoint.

        Args:
            number: it must be higher than all earlier numbers.
            tree: NumPy arrays.

        Raises:
            UserError: if the disk is full, or writing fails for another reason.
        """
        if not (self._manager and self._folder):
            return
        needed = sum(x.nbytes for x in jax.tree.leaves(tree))
        free = shutil.disk_usage(self._folder).free
        no_space = UserError(
            f"{self._folder}: cannot write a checkpoint of {needed / 1e6:.1f} MB, with "
            f"{free / 1e6:.1f} MB free; make room on that disk, and run again to resume"
        )
        # When one write fails, Orbax leaves the others running, and each then prints a traceback.
        if free < needed + _OVERHEAD:
            raise no_space
        try:
            self._manager.save(number, args=ocp.args.StandardSave(tree))
        except (ValueError, OSError) as error:
            if _is_out_of_space(error):
                raise no_space from error
            # TensorStore ends its messages with many lines of its own state.
            cause = " ".join(str(error).partition(" [source locations=")[0].split())
            raise UserError(
                f"{self._folder}: cannot write checkpoint {number} ({type(error).__name__}: {cause})"
            ) from error

    def _read(self, number: int, like: PyTree) -> PyTree:
        assert self._manager is not None
        try:
            return self._manager.restore(number, args=ocp.args.StandardRestore(like))
        except Exception as error:  # Orbax raises many unrelated types on damaged files
            raise UserError(
                f"{self._folder}: checkpoint {number} is damaged; delete this folder to start again"
            ) from error

    def restore(self, number: int, like: PyTree = None) -> PyTree:
        """Reads a checkpoint.

        Args:
            number: the number under which it was saved.
            like: a tree with the structure to restore. Without it, the result is made of plain dicts.

        Returns:
            The saved tree.

        Raises:
            UserError: if the checkpoint is damaged.
        """
        plain = hosts.broadcast_from_first(lambda: serialization.to_state_dict(self._read(number, like)))
        return serialization.from_state_dict(like, plain)
