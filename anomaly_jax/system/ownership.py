"""Distinguishes the files that this program wrote from the user's own files."""

import csv
import hashlib
import json
import re
from pathlib import Path

RECORDS = ".rdcfa-jax"
"""A hidden folder among the results. `<command>.json` in it lists what that command wrote."""
RUN_FILE, EXAMPLES, EXAMPLES_INDEX = "run.json", "examples", "embeddings.json"
PREDICTIONS, EVENTS, METRICS, REPORT = "predictions.csv", "events.csv", "metrics.json", "report.html"
EVALUATION = "evaluation.csv"
OVERLAYS, MASKS = "overlays", "masks"
PICTURES_MARKER = ".results"
"""Marks a folder of overlays or masks that no record may list."""

Record = dict[str, list[str]]
"""For each path within the folder of results, the checksums of what we wrote there."""

_FIRST_BYTES = {
    PREDICTIONS: rb"\W*path\W+(class|frame)\W+score\W+threshold\W+anomalous\b",
    EVALUATION: rb"\W*path\W+class\W+label\W+score\W+threshold\W+anomalous\b",
    EVENTS: rb"\W*path\W+start\W+end\W+peak\W+score\b",
    METRICS: rb'\W*mean": \{[^{}]*\},\s*"classes": \{',
    REPORT: rb'(?s)<!doctype html>.*<title>Inspection report</title>\s*<link rel="icon" href="data:,">',
}


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_dict(path: Path) -> dict[str, object]:
    """Empty if the file is missing, or holds anything else."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def record_file(out: Path, command: str) -> Path:
    return out / RECORDS / f"{command}.json"


def read_record(out: Path, command: str) -> Record:
    """What `command` wrote in `out`. It names nothing outside of `out`."""
    return {
        name: checksums
        for name, checksums in _read_dict(record_file(out, command)).items()
        if isinstance(checksums, list) and not Path(name).anchor and ".." not in Path(name).parts
    }


def read_run_file(folder: Path) -> dict[str, object]:
    """The content of the `run.json` that training wrote in `folder`. Empty for any other `run.json`."""
    content = _read_dict(folder / RUN_FILE)
    is_ours = content.keys() == {"run", "overwrite"} and isinstance(content["overwrite"], bool)
    return content if is_ours else {}


def has_our_format(path: Path) -> bool:
    """Whether a table or a page begins as ours do. The user may have edited it since."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return (
            re.match(_FIRST_BYTES[REPORT if path.suffix == ".html" else path.name], file.read(4096))
            is not None
        )


def unrecorded_pictures(out: Path) -> set[str]:
    """The overlays and masks that belong to a table of ours, in a folder that has no record of them."""
    if record_file(out, "predict").exists() or not has_our_format(out / PREDICTIONS):
        return set()
    with (out / PREDICTIONS).open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        if "frame" in file.readline():
            videos = (out / OVERLAYS).glob("*.mp4")
            return {f"{OVERLAYS}/{path.name}" for path in videos if re.match(r"\d{1,3}-", path.name)}
        # The cell of a picture with many regions can pass the reader's usual limit.
        csv.field_size_limit(2**31 - 1)
        cells = (cell for row in csv.reader(file) for cell in row[1:])
        return {cell for cell in cells if re.fullmatch(rf"({OVERLAYS}|{MASKS})/\d+-[^/]*", cell)}


def thumbnails_in(folder: Path) -> set[str]:
    """The names of our files, if `folder` holds the examples of one class of a model."""
    if folder.parent.name != EXAMPLES or not re.fullmatch("[0-9a-f]{12}", folder.name):
        return set()
    if not (folder / EXAMPLES_INDEX).exists() and not read_run_file(folder.parent.parent):
        return set()
    return {p.name for p in folder.iterdir() if p.name == EXAMPLES_INDEX or re.fullmatch(r"\d+\.jpg", p.name)}


def outputs_in(folder: Path) -> set[str]:
    """The names of the pictures and videos that this program wrote directly in `folder`."""
    folder = folder.absolute() if folder.name in (OVERLAYS, MASKS) else folder.resolve()
    if folder.name not in (OVERLAYS, MASKS):
        return thumbnails_in(folder)
    paths = map(Path, {*read_record(folder.parent, "predict"), *unrecorded_pictures(folder.parent)})
    names = {path.name for path in paths if path.parent.name == folder.name}
    if (folder / PICTURES_MARKER).exists():
        names |= {path.name for path in folder.glob("[0-9]*-*")}
    return names
