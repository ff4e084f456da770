"""How a model came to be: each change has an id, and names the model that it was made from."""

import hashlib
import json
from typing import NamedTuple

_ID_DIGITS = 12


class Change(NamedTuple):
    """One step in the history of a model."""

    id: str
    """Of the model after this step."""
    parent: str | None
    """The id of the model before it. None for the training."""
    action: str
    """`train`, `extend`, `teach` or `calibrate`."""
    added: str
    """What the step added or set, in words."""
    estimates: str = ""
    """The false alarms and the recall, before and after it."""


def trained(origin: str) -> Change:
    """The first step. `origin` identifies the config and the data, or else the saved file."""
    return Change(hashlib.sha256(origin.encode()).hexdigest()[:_ID_DIGITS], None, "train", "")


def next_change(parent: str, action: str, added: str, estimates: str, content: object) -> Change:
    """The same change of the same model always gives the same id.

    Args:
        content: plain values that tell this change from others with the same words.
    """
    digest = hashlib.sha256(json.dumps([parent, action, added, content]).encode()).hexdigest()
    return Change(digest[:_ID_DIGITS], parent, action, added, estimates)
