"""A run's folder, which belongs to one config and one set of training images."""

import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from anomaly_jax.errors import UserError
from anomaly_jax.evaluation.staging import check_names_are_free
from anomaly_jax.models import saved_model
from anomaly_jax.system.files import delete_partial_files, locked, write_json
from anomaly_jax.system.ownership import EXAMPLES, METRICS, REPORT, RUN_FILE, has_our_format, read_run_file

log = logging.getLogger(__name__)

MODEL, CHECKPOINTS, LEAST_NORMAL = "model", "checkpoints", "least_normal.json"


def _check_nothing_is_the_users(workdir: Path) -> None:
    """Refuses to replace the user's own files. `--overwrite` covers only the files of another run."""
    check_names_are_free(workdir, "train", [METRICS])
    saved_model.check_manifest_is_ours(workdir / MODEL)
    if read_run_file(workdir):
        return
    in_the_way = [workdir / name for name in (RUN_FILE, LEAST_NORMAL) if (workdir / name).exists()]
    if (workdir / REPORT).exists() and not has_our_format(workdir / REPORT):
        in_the_way.append(workdir / REPORT)
    if any((workdir / CHECKPOINTS).glob("*")):
        in_the_way.append(workdir / CHECKPOINTS)
    if in_the_way:
        raise UserError(
            f"{in_the_way[0]}: was not written by a run of this program; move it, or choose another --workdir"
        )


def _checkpoints_in(workdir: Path) -> list[Path]:
    """Orbax names a checkpoint by its number, and adds a suffix until it is complete."""
    folders = (workdir / CHECKPOINTS).glob("*/")
    return [folder for folder in folders if re.fullmatch(r"\d+(\.orbax-checkpoint-tmp.*)?", folder.name)]


def _prepare(workdir: Path, run: str, overwrite: bool) -> bool:
    _check_nothing_is_the_users(workdir)
    record, checkpoints = read_run_file(workdir), _checkpoints_in(workdir)
    resumes = record.get("run") == run
    has_model = (workdir / MODEL / saved_model.MANIFEST).exists()
    if has_model and not overwrite and saved_model.read_manifest(workdir / MODEL)["run"] == run:
        return True
    # A run that was asked to overwrite may do so after it has been interrupted, too.
    overwrite = overwrite or (resumes and record.get("overwrite") is True)
    if not overwrite and (has_model or (checkpoints and not resumes)):
        raise UserError(
            f"{workdir}: holds a {'model' if has_model else 'checkpoint'} from another config or other data; "
            "choose another --workdir, or pass --overwrite"
        )
    if not resumes:
        for checkpoint in checkpoints:
            shutil.rmtree(checkpoint)
    write_json(workdir / RUN_FILE, {"run": run, "overwrite": overwrite})
    return False


@contextmanager
def claim(workdir: Path, run: str, overwrite: bool) -> Iterator[bool]:
    """Reserves a folder for `run`, and tells whether that run's model is already finished."""
    with locked(workdir / ".lock", f"{workdir}: another run is using this folder"):
        finished = _prepare(workdir, run, overwrite)
        for folder in (workdir, *workdir.glob(f"{EXAMPLES}/*/")):
            delete_partial_files(folder)
        log.info("%s %s", workdir / MODEL, "is already trained" if finished else "will hold the model")
        yield finished
