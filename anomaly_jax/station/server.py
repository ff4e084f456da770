"""An HTTP server for a model of images. It needs the `serve` extra."""

import ipaddress
import logging
import socket
import threading
from typing import TYPE_CHECKING, Annotated

from anomaly_jax.data.images import Encoded
from anomaly_jax.errors import UserError
from anomaly_jax.models.detector import Detector
from anomaly_jax.report.figures import embed, overlaid
from anomaly_jax.report.page import render
from anomaly_jax.system.extras import import_extra
from anomaly_jax.system.out_of_memory import is_out_of_memory

if TYPE_CHECKING:
    import fastapi
    import pydantic
    import uvicorn
    from starlette.types import ASGIApp, Message, Receive, Scope, Send
else:
    fastapi = import_extra("fastapi", "serve")
    pydantic = import_extra("pydantic", "serve")
    uvicorn = import_extra("uvicorn", "serve")
    import_extra("python_multipart", "serve")

log = logging.getLogger(__name__)

_CONCURRENT_UPLOADS = 2
"""With two, one upload is decoded while the other is scored. More would only need more memory."""
_FORM_BYTES = 4096


class Region(pydantic.BaseModel):
    box: tuple[int, int, int, int] = pydantic.Field(description="Left, top, right and bottom, in pixels")
    area: int
    score: float
    defect_type: str


class Verdict(pydantic.BaseModel):
    class_name: str = pydantic.Field(serialization_alias="class")
    score: float = pydantic.Field(description="A typical good image scores 1")
    threshold: float
    anomalous: bool = pydantic.Field(description="Whether the score exceeds the threshold")
    defect_type: str = pydantic.Field(description="A taught type, or 'unknown'. Empty for a good image")
    regions: list[Region] = pydantic.Field(description="The defects, the worst first")
    terms: dict[str, float] = pydantic.Field(description="The value of each term of the score")
    warning: str = pydantic.Field(description="How the image's format differs from the training images'")
    overlay: str | None = pydantic.Field(
        description="With overlay=true, the image with its heat map, as a data URL"
    )


def _limit_upload_size(app: "ASGIApp", megabytes: float) -> "ASGIApp":
    """Middleware that refuses a body as soon as it is known to be too large, declared or not."""

    async def call(scope: "Scope", receive: "Receive", send: "Send") -> None:
        declared = int(dict(scope.get("headers", ())).get(b"content-length", 0))
        received = 0

        def check() -> None:
            if max(declared, received) > 1e6 * megabytes + _FORM_BYTES:
                raise fastapi.HTTPException(413, f"the upload is larger than the limit of {megabytes:g} MB")

        async def counted() -> "Message":
            nonlocal received
            check()
            message = await receive()
            received += len(message.get("body", b""))
            check()
            return message

        await app(scope, counted, send)

    return call


def _check_names(kind: str, given: list[str], known: str) -> None:
    if unknown := sorted(set(given) - {known}):
        names = ", ".join(map(repr, unknown))
        raise fastapi.HTTPException(400, f"unknown {kind} {names}; the only one is '{known}'")
    if len(given) > 1:
        raise fastapi.HTTPException(400, f"the {kind} '{known}' is given {len(given)} times; give it once")


async def _check_request(request: fastapi.Request) -> None:
    """Refuses what FastAPI would silently ignore: all files but the last, and unknown parameters."""
    fields = (await request.form()).multi_items()
    files = [value.filename or name for name, value in fields if not isinstance(value, str)]
    if len(files) > 1:
        raise fastapi.HTTPException(
            400, f"got {len(files)} files ({', '.join(files)}); send one image in each request"
        )
    _check_names("form field", [name for name, _ in fields], "file")
    _check_names("query parameter", [name for name, _ in request.query_params.multi_items()], "overlay")


def _inspect(model: Detector, upload: Encoded, overlay: bool) -> Verdict:
    [found] = model.inspect([upload])
    if isinstance(found, UserError):
        raise found
    pixels, verdict = found
    return Verdict(
        **{
            name: getattr(verdict, name)
            for name in ("class_name", "score", "threshold", "anomalous", "defect_type", "terms", "warning")
        },
        regions=[Region.model_validate(region.as_dict()) for region in verdict.regions],
        overlay=embed(overlaid(pixels, verdict, model.input_spec.white)) if overlay else None,
    )


def application(
    model: Detector, *, megabytes: float = 100, host_names: list[str] | None = None
) -> fastapi.FastAPI:
    """Compiles the model, and builds the application that serves it.

    Args:
        model: a model of images.
        megabytes: the size of the largest upload.
        host_names: the host names that it answers to, or None for all.

    Returns:
        An ASGI application.
    """
    from fastapi.middleware.trustedhost import TrustedHostMiddleware

    app = fastapi.FastAPI(title="Visual anomaly detection")
    semaphore = threading.BoundedSemaphore(_CONCURRENT_UPLOADS)
    app.add_middleware(_limit_upload_size, megabytes=megabytes)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=host_names)
    page = render("serve.html", classes=list(model.classes), megabytes=megabytes)
    model.warm_up()

    @app.get("/", include_in_schema=False, response_class=fastapi.responses.HTMLResponse)
    async def home() -> str:
        return page

    @app.get("/health")
    async def health() -> dict[str, str | list[str]]:
        """Answers once the model is ready, also while it is busy."""
        return {"status": "ok", "method": model.schema.method, "classes": list(model.classes)}

    refusals = {
        400: "The file is not a readable image, or the request has several files or an unknown parameter",
        413: "The upload is too large",
        503: "There is not enough memory for this image",
    }

    @app.post(
        "/predict",
        dependencies=[fastapi.Depends(_check_request)],
        responses={status: {"description": text} for status, text in refusals.items()},
    )
    def predict(file: Annotated[fastapi.UploadFile, fastapi.File()], overlay: bool = False) -> Verdict:
        """The verdict on one image."""
        upload = Encoded(file.filename or "the upload", lambda: file.file)
        with semaphore:
            try:
                return _inspect(model, upload, overlay)
            except Exception as error:
                if is_out_of_memory(error):
                    message = f"{upload.name}: there is not enough memory to inspect it"
                    raise fastapi.HTTPException(503, message) from error
                if isinstance(error, UserError):
                    raise fastapi.HTTPException(400, str(error)) from error
                raise

    return app


def serve(model: Detector, host: str, port: int, megabytes: float) -> None:
    """Runs the server until it is interrupted."""
    if not megabytes > 0:
        raise UserError(f"the largest upload must be positive, not {megabytes:g} MB")
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {host}, port {port} ({error}); choose another --port") from error
    address, port = listener.getsockname()[:2]
    # Any web page could otherwise reach a loopback server, through a name that it points here.
    private = ":" not in address and ipaddress.ip_address(address).is_loopback
    app = application(
        model, megabytes=megabytes, host_names=[host, address, "localhost"] if private else None
    )
    log.info("Serving on http://%s:%d", f"[{address}]" if ":" in address else address, port)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
