"""What the name of a folder or a label says about its images."""

import re

_GOOD = {"good", "ok", "okay", "normal", "pass", "passed"}
_DEFECT = {"bad", "ng", "nok", "ko", "notok", "notgood", "nogood", "abnormal", "broken", "damaged", "scrap"}
_DEFECT |= {"defect", "defects", "defective", "anomaly", "anomalies", "anomalous"}
_DEFECT |= {"fault", "faults", "faulty", "reject", "rejects", "rejected", "fail", "failed", "failures"}
_FLAWS = _DEFECT | {"damage", "flaw", "flaws", "error", "errors", "issue", "issues", "problem", "problems"}
_FLAWS |= {"crack", "cracks", "cracked", "scratch", "scratches", "scratched", "failure"}
"""Without these, a part is good. That does not hold for every word: `no_label` is a defect."""
_NEGATIONS = {"no", "non", "not", "without", "zero", "free", "un"}
_FILLER = {"image", "images", "img", "imgs", "photos", "pictures", "parts", "samples", "set", "data"}
_FILLER |= {"found", "detected", "visible", "any", "of"}

_WITHOUT_FLAWS = {
    joined
    for flaw in _FLAWS
    for joined in (*(negation + flaw for negation in _NEGATIONS), f"{flaw}free", f"{flaw}less")
}
_NOT_GOOD = {negation + good for negation in ("no", "non", "not") for good in _GOOD}
_ROLES = {
    "train": {"train", "training"},
    "test": {"test", "tests", "testing", "val", "valid", "validation"},
    "masks": {"groundtruth", "gt", "mask", "masks"},
    "good": _GOOD | _WITHOUT_FLAWS,
    "defect": _DEFECT | _NOT_GOOD,
}


def _words(name: str) -> list[str]:
    """
    >>> _words("BadParts_2 (left)")
    ['bad', 'left']
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})", " ", name)
    return [word for word in re.findall(r"[^\W\d_]+", spaced.lower()) if word not in _FILLER]


def _phrases(name: str) -> set[str]:
    """Each word, and each pair of neighbouring words joined."""
    words = _words(name)
    return {*words, *map(str.__add__, words, words[1:])}


def name_role(name: str, exact: bool = False) -> str | None:
    """One of "train", "test", "masks", "good" and "defect", or None if the name does not say.

    Unless `exact`, one word of the name is enough for "defect".

    >>> name_role("no_defect_found"), name_role("bad_caps"), name_role("no_defect_caps")
    ('good', 'defect', None)
    """
    role = next((role for role, names in _ROLES.items() if "".join(_words(name)) in names), None)
    if role or exact:
        return role
    phrases = _phrases(name)
    return "defect" if phrases & _ROLES["defect"] and not phrases & _WITHOUT_FLAWS else None


def hints_at_good(name: str) -> bool:
    """Whether a part of the name says "good", as in `good_night_shift`, or in `looks_good_but_bent`."""
    return bool(_phrases(name) & _ROLES["good"])


def says_nothing(name: str) -> bool:
    """Whether the name is only a word such as "images"."""
    return name.lower() in _FILLER
