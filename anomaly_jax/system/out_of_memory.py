"""Recognises running out of memory, which each library reports in its own way."""

import errno

from anomaly_jax.errors import UserError

_SIGNS = ("resource_exhausted", "out of memory", "insufficient memory")
"""What XLA, Pillow's decoders and OpenCV say. None of them has an exception class for it."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether this error, or the one that it was raised from, says that memory ran out."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    if error.__cause__ is not None and is_out_of_memory(error.__cause__):
        return True
    # The text of these two may hold a file's name, which can be anything.
    names_a_file = isinstance(error, UserError) or getattr(error, "filename", None)
    return not names_a_file and any(sign in str(error).lower() for sign in _SIGNS)
