"""Downloads one file with a known checksum. A cut download is resumed, in this run or in the next."""

import hashlib
import logging
import time
from http import HTTPStatus
from pathlib import Path

import requests
from tqdm.auto import tqdm

from anomaly_jax.errors import UserError

log = logging.getLogger(__name__)

_PAUSES = 1, 2, 4, 8
"""Seconds before each new attempt. They start again whenever an attempt gets further than any before it."""
_TIMEOUT = 60
_CHUNK = 2**16


def _size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


def _sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _request_the_rest(url: str, file: Path) -> None:
    """One attempt to add what `file` lacks."""
    start = _size(file)
    # A range counts the bytes that are sent, so they must not be compressed on the way.
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT) as response:
        if start and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # nothing is missing, and the checksum decides
        response.raise_for_status()
        if response.status_code == HTTPStatus.PARTIAL_CONTENT:
            sent, _, length = response.headers.get("Content-Range", "").partition("/")
            if not sent.startswith(f"bytes {start}-"):
                file.unlink(missing_ok=True)
                raise requests.ConnectionError("the server sent the wrong part of the file")
        else:  # a server may ignore the range, and send the whole file
            start, length = 0, response.headers.get("Content-Length", "")
        total = int(length) if length.isdecimal() else None
        bar = tqdm(
            desc="downloading", total=total, initial=start, unit="B", unit_scale=True, delay=1, leave=False
        )
        with bar, file.open("ab" if start else "wb") as stream:
            for chunk in response.iter_content(_CHUNK):
                bar.update(stream.write(chunk))
    if total and _size(file) < total:
        raise requests.ConnectionError("the server sent only a part of the file")


def _is_lasting(error: requests.RequestException) -> bool:
    """Whether the server refuses the request, so that asking again is of no use."""
    if error.response is None:
        return False
    status = error.response.status_code
    return status < 500 and status not in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


def _complete(url: str, file: Path) -> None:
    furthest, failures = _size(file), 0
    while True:
        try:
            return _request_the_rest(url, file)
        except requests.RequestException as error:
            cause = type(error).__name__ if error.response is None else f"HTTP {error.response.status_code}"
            if _size(file) > furthest:
                furthest, failures = _size(file), 0
            if _is_lasting(error) or failures == len(_PAUSES):
                kept = f", and the next run resumes from {_size(file) / 1e6:.1f} MB" if _size(file) else ""
                raise UserError(f"the download failed ({cause}){kept}") from error
            log.info("The download stopped (%s); trying again in %d s", cause, _PAUSES[failures])
            time.sleep(_PAUSES[failures])
            failures += 1


def download_file(url: str, sha256: str, file: Path) -> None:
    """Makes `file` a verified copy of `url`, and keeps what an earlier call has left in it.

    Args:
        url: an HTTP or HTTPS address.
        sha256: the checksum of the whole file. A whole file with another one is deleted.
        file: where to write.
    """
    if file.exists():
        if _sha256(file) == sha256:
            return
        _complete(url, file)
        if _sha256(file) == sha256:
            return
        file.unlink()  # the part that was kept may be the damaged one
    _complete(url, file)
    if (found := _sha256(file)) != sha256:
        file.unlink()
        raise UserError(f"the download has the wrong checksum (SHA-256 {found}, not {sha256})")
