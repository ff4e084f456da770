"""What an alpha channel means in a photo, and in a drawing on a transparent layer."""

import numpy as np


def on_black(colour: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """The image over a black background. The largest alpha counts as opaque: a 12-bit camera writes 4095."""
    opaque = int(alpha.max())
    if alpha.min() == opaque:
        return colour
    weighted = np.multiply(colour, alpha[..., None], dtype=f"u{2 * colour.itemsize}")
    weighted += opaque // 2
    weighted //= opaque
    return weighted.astype(colour.dtype)


def painted_area(colour: np.ndarray, alpha: np.ndarray | None) -> np.ndarray | None:
    """Where a transparent layer is painted, in any colour. None if the background is not transparent."""
    if alpha is None:
        return None
    painted = alpha > alpha.max() / 10
    if painted.all():
        return None
    # A white-on-black mask may have a transparent corner. Its background is still the black.
    black = painted & ~colour.any(axis=-1)
    if np.count_nonzero(~painted) < np.count_nonzero(black) < np.count_nonzero(painted):
        return painted & ~black
    return painted
