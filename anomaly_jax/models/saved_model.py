"""The saved model: a folder of JSON and safetensors, so that opening it runs no code."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from flax import traverse_util
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from anomaly_jax.errors import UserError
from anomaly_jax.models.state import ArrayTree
from anomaly_jax.system.files import delete_partial_files, write_json, write_whole

FORMAT_VERSION = 2
MANIFEST = "model.json"

Manifest = dict[str, Any]


def _arrays_file(folder: Path, sha256: str) -> Path:
    return folder / f"arrays-{int(sha256[:16], 16):016x}.safetensors"


def _checksum(manifest: Manifest) -> str:
    content = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def check_manifest_is_ours(folder: Path) -> None:
    """Other programs write a `model.json` too. A damaged one beside our arrays is ours."""
    path = folder / MANIFEST
    if not path.exists() or any(folder.glob("arrays-*.safetensors")):
        return
    if b'"arrays_sha256"' not in path.read_bytes():
        raise UserError(f"{path}: was not written by this program; move it, or choose another folder")


def check_vacant(folder: Path, overwrite: bool) -> None:
    check_manifest_is_ours(folder)
    if (folder / MANIFEST).exists() and not overwrite:
        raise UserError(
            f"{folder}: holds another model; choose a new folder, or ask to overwrite it (--overwrite)"
        )


def write(folder: Path, description: Manifest, arrays: ArrayTree, overwrite: bool = False) -> None:
    """Saves a model. Until the manifest is replaced, in one step, an earlier model there stays whole."""
    flat = {k: np.asarray(v, order="C") for k, v in traverse_util.flatten_dict(arrays, sep="/").items()}
    data = safetensors.save(flat)
    manifest = {
        "format_version": FORMAT_VERSION,
        **description,
        "arrays_sha256": hashlib.sha256(data).hexdigest(),
    }
    manifest["sha256"] = _checksum(manifest)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        unchanged = (folder / MANIFEST).exists() and manifest["sha256"].encode() in (
            folder / MANIFEST
        ).read_bytes()
        check_vacant(folder, overwrite or unchanged)
        file = _arrays_file(folder, manifest["arrays_sha256"])
        write_whole(file, data)
        write_json(folder / MANIFEST, manifest)
        for stale in set(folder.glob(f"arrays-{'[0-9a-f]' * 16}.safetensors")) - {file}:
            stale.unlink()
        delete_partial_files(folder)


def read_manifest(folder: Path) -> Manifest:
    """A saved model's description, checked."""
    path = folder / MANIFEST
    if not path.is_file():
        hint = f"; did you mean {folder / 'model'}?" if (folder / "model" / MANIFEST).exists() else ""
        raise UserError(f"{folder}: not a saved model, as it has no {MANIFEST}{hint}")
    try:
        manifest = json.loads(path.read_bytes())
        version = int(manifest["format_version"])
        intact = manifest.get("sha256") == _checksum(manifest)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path}: damaged ({error})") from error
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path}: has the newer format {version}, and this release reads {FORMAT_VERSION}; upgrade"
        )
    if not intact:
        raise UserError(f"{path}: damaged or edited, as its checksum does not match")
    return manifest


def read(folder: Path, method: str) -> tuple[Manifest, ArrayTree]:
    """The description and the arrays of a model that `method` saved."""
    manifest = read_manifest(folder)
    if manifest["method"] != method:
        raise UserError(f"{folder}: holds a model of {manifest['method']}, not of {method}")
    file = _arrays_file(folder, manifest["arrays_sha256"])
    try:
        with file.open("rb") as stream:
            if hashlib.file_digest(stream, "sha256").hexdigest() != manifest["arrays_sha256"]:
                raise UserError(f"{file}: damaged, as its checksum does not match")
        return manifest, traverse_util.unflatten_dict(safetensors.load_file(file), sep="/")
    except (FileNotFoundError, SafetensorError) as error:
        raise UserError(f"{file}: missing, so the model is damaged") from error
