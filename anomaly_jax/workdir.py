"""A run's folder, which belongs to one config and one set of training images."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from anomaly_jax import saved_model
from anomaly_jax.data.listing import RUN_FILE
from anomaly_jax.errors import UserError
from anomaly_jax.examples import EXAMPLES
from anomaly_jax.files import PARTIAL, write_json

log = logging.getLogger(__name__)

MODEL, CHECKPOINTS = "model", "checkpoints"


def _read_record(workdir: Path) -> dict[str, object]:
    try:
        return json.loads((workdir / RUN_FILE).read_bytes()) if (workdir / RUN_FILE).exists() else {}
    except ValueError as error:
        raise UserError(f"{workdir / RUN_FILE}: damaged; choose another workdir") from error


def _prepare(workdir: Path, run: str, overwrite: bool) -> bool:
    record, checkpoints = _read_record(workdir), workdir / CHECKPOINTS
    started = checkpoints.is_dir() and any(checkpoints.iterdir())
    if started and not record:
        raise UserError(f"{checkpoints}: was not written by a run of this program; choose another workdir")
    resumes = record.get("run") == run
    has_model = (workdir / MODEL / saved_model.MANIFEST).exists()
    if has_model and not overwrite and saved_model.read_manifest(workdir / MODEL)["run"] == run:
        return True
    # A run that was asked to overwrite may do so after it has been interrupted, too.
    overwrite = overwrite or (resumes and record.get("overwrite") is True)
    if not overwrite and (has_model or (started and not resumes)):
        raise UserError(
            f"{workdir}: holds a {'model' if has_model else 'checkpoint'} from another config or other data; "
            "choose another --workdir, or pass --overwrite"
        )
    if started and not resumes:
        shutil.rmtree(checkpoints)
    write_json(workdir / RUN_FILE, {"run": run, "overwrite": overwrite})
    return False


@contextmanager
def claim(workdir: Path, run: str, overwrite: bool) -> Iterator[bool]:
    """Reserves a folder for `run`, and tells whether that run's model is already finished."""
    workdir.mkdir(parents=True, exist_ok=True)
    lock = FileLock(workdir / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise UserError(f"{workdir}: another run is using this folder") from error
    try:
        finished = _prepare(workdir, run, overwrite)
        pattern = f".{'?' * 32}{PARTIAL}"
        for unfinished in [*workdir.glob(pattern), *workdir.glob(f"{EXAMPLES}/*/{pattern}")]:
            unfinished.unlink()
        log.info("%s %s", workdir / MODEL, "is already trained" if finished else "will hold the model")
        yield finished
    finally:
        lock.release()
