"""Reads the image and the options of a request to `/predict`."""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from tempfile import SpooledTemporaryFile
from typing import IO, NamedTuple

import fastapi
from starlette.datastructures import UploadFile
from starlette.types import Message, Receive

_FORM_BYTES = 4096
_LONGEST_TEXT = 200
_IN_MEMORY_BYTES = 2**20


class Upload(NamedTuple):
    name: str
    read: Callable[[], bytes]
    part_id: str
    product: str


def limited(receive: Receive, declared: int, megabytes: float) -> Receive:
    """Refuses a body as soon as it is known to be too large, declared or not."""
    received = 0

    def check() -> None:
        if max(declared, received) > 1e6 * megabytes + _FORM_BYTES:
            raise fastapi.HTTPException(413, f"the upload is larger than the limit of {megabytes:g} MB")

    async def counted() -> Message:
        nonlocal received
        check()
        message = await receive()
        received += len(message.get("body", b""))
        check()
        return message

    return counted


def _check_names(kind: str, given: Iterable[str], *known: str) -> None:
    """Refuses what FastAPI would silently ignore."""
    for name, count in Counter(given).items():
        if name not in known:
            raise fastapi.HTTPException(400, f"unknown {kind} {name!r}; there are: {', '.join(known)}")
        if count > 1:
            raise fastapi.HTTPException(400, f"the {kind} '{name}' is given {count} times; give it once")


def _upload(name: str, file: IO[bytes], texts: list[tuple[str, str]]) -> Upload:
    _check_names("parameter", (key for key, _ in texts), "overlay", "part_id", "product")
    if any(len(text) > _LONGEST_TEXT for _, text in texts):
        raise fastapi.HTTPException(400, f"a part id or a product has at most {_LONGEST_TEXT} characters")

    def read() -> bytes:
        file.seek(0)
        return file.read()

    return Upload(name[-_LONGEST_TEXT:], read, dict(texts).get("part_id", ""), dict(texts).get("product", ""))


@asynccontextmanager
async def uploaded(request: fastapi.Request) -> AsyncIterator[Upload]:
    """The field `file` of a form, or else the whole body. A large one waits on the disk."""
    query = request.query_params.multi_items()
    _check_names("query parameter", (key for key, _ in query), "overlay", "part_id", "product")
    if not request.headers.get("content-type", "").lower().startswith("multipart/"):
        with SpooledTemporaryFile(_IN_MEMORY_BYTES) as body:
            async for chunk in request.stream():
                body.write(chunk)
            yield _upload("the upload", body, query)
        return
    async with request.form() as form:
        fields = form.multi_items()
        files = [value for _, value in fields if isinstance(value, UploadFile)]
        if len(files) > 1:
            names = ", ".join(file.filename or "file" for file in files)
            raise fastapi.HTTPException(
                400, f"got {len(files)} files ({names}); send one image in each request"
            )
        _check_names("form field", (key for key, _ in fields), "file", "part_id", "product")
        if not isinstance(file := form.get("file"), UploadFile):
            raise fastapi.HTTPException(400, "the form needs an image as its field 'file'")
        texts = [(key, value) for key, value in fields if isinstance(value, str)]
        yield _upload(file.filename or "the upload", file.file, query + texts)
