"""The station's HTTP interface."""

import asyncio
import csv
import io
import json
from collections.abc import Iterator
from typing import Annotated, Any

import fastapi
import pydantic
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, JSONResponse, Response, StreamingResponse
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from anomaly_jax.data.images import Encoded, read_image, thumbnail
from anomaly_jax.errors import UserError
from anomaly_jax.models.detector import Inspected
from anomaly_jax.report.figures import embed, jpeg, overlaid
from anomaly_jax.report.page import render
from anomaly_jax.report.tables import path_cell, text_cell
from anomaly_jax.station import metrics
from anomaly_jax.station.access import Access
from anomaly_jax.station.alarms import FAILURES
from anomaly_jax.station.line import Line
from anomaly_jax.station.parts import GOOD, OUTCOMES, Part, Record
from anomaly_jax.station.store import StoreError
from anomaly_jax.station.updates import Updates
from anomaly_jax.station.uploads import limited, uploaded
from anomaly_jax.station.video_line import VideoLine
from anomaly_jax.system.out_of_memory import is_out_of_memory

_TREND_PARTS = 300
_PAGE_HEADERS = {"Content-Security-Policy": "frame-ancestors 'none'", "Cache-Control": "no-store"}
_CSV_COLUMNS = (
    "path",
    "class",
    "score",
    "threshold",
    "anomalous",
    "regions",
    "nearest_normal",
    "overlay",
    "mask",
)
_STATION_COLUMNS = (
    "warning",
    "defect_type",
    "time",
    "model",
    "id",
    "source",
    "part_id",
    "outcome",
    "cause",
    "mark",
)
_REFUSALS = {
    400: "The file is not a readable image, or the request has several files or an unknown parameter",
    413: "The upload is too large",
    503: "There is not enough memory for this image",
    507: "The verdict cannot be saved, most likely because the disk is full",
}
_BINARY = {"type": "string", "format": "binary"}
_BODY = {
    "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _BINARY}}},
    "application/octet-stream": {"schema": _BINARY},
}
Id = Annotated[int, fastapi.Path(ge=1, lt=2**62)]


class Verdict(pydantic.BaseModel):
    anomalous: bool = pydantic.Field(
        description="False only for a good part; then the score is at most the threshold"
    )
    outcome: str = pydantic.Field(description=f"One of: {', '.join(OUTCOMES)}")
    cause: str = pydantic.Field(description="In words, for a bad picture or a wrong product")
    class_name: str = pydantic.Field(alias="class", description="The product that it was recognised as")
    score: float = pydantic.Field(description="A typical good image scores 1")
    threshold: float = pydantic.Field(description="Of its class")
    defect_type: str = pydantic.Field(description="A taught type, or 'unknown'. Empty if there is no defect")
    regions: list[dict[str, Any]] = pydantic.Field(
        description="Each defect's box, area, score and defect_type, the worst first"
    )
    terms: dict[str, float] = pydantic.Field(description="The value of each term of the score")
    warning: str = pydantic.Field(description="How the image's format differs from the training images'")
    id: int = pydantic.Field(description="Of this verdict in the store")
    time: str = pydantic.Field(description="In UTC")
    part_id: str = pydantic.Field(description="As the caller gave it")
    model: str = pydantic.Field(description="The id of the model that gave the verdict")
    overlay: str | None = pydantic.Field(
        description="With overlay=true, the image with its heat map, as a data URL"
    )


def _guard(app: ASGIApp, access: Access, megabytes: float) -> ASGIApp:
    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        headers = Headers(scope=scope)
        if refusal := access.refusal(scope["method"], scope["path"], headers):
            # This header makes a browser ask for the token. On an open station, the page asks by itself.
            asking = {} if access.is_open else {"WWW-Authenticate": 'Basic realm="The token is the password"'}
            return await JSONResponse({"detail": refusal.detail}, refusal.status, asking)(
                scope, receive, send
            )
        await app(scope, limited(receive, int(headers.get("content-length", 0)), megabytes), send)

    return call


def _csv(line: Line | VideoLine) -> Iterator[str]:
    terms = line.model.terms
    yield ",".join([*_CSV_COLUMNS, *terms, *_STATION_COLUMNS]) + "\r\n"
    for records in line.store.everything():
        writer = csv.writer(text := io.StringIO())
        for record in records:
            verdict = (
                record.score,
                record.threshold,
                str(record.outcome != GOOD).lower(),
                json.dumps(record.regions),
            )
            names = path_cell(record.path), text_cell(record.class_name)
            more = (text_cell(str(getattr(record, name))) for name in _STATION_COLUMNS)
            writer.writerow([*names, *verdict, "", "", "", *map(record.terms.get, terms), *more])
        yield text.getvalue()


def _add_inspection(app: fastapi.FastAPI, line: Line | VideoLine, figures: metrics.Metrics) -> None:
    @app.post(
        "/predict",
        responses={status: {"description": text} for status, text in _REFUSALS.items()},
        openapi_extra={"requestBody": {"content": _BODY}},
    )
    async def predict(
        request: fastapi.Request, overlay: bool = False, part_id: str = "", product: str = ""
    ) -> Verdict:
        """The verdict on one image, sent as the form field `file` or as the whole body.

        `part_id` is saved with it. `product` is the class that should be there; any other is rejected.
        """
        if isinstance(line, VideoLine):
            raise UserError("this station watches video from its source, and takes no single images")
        async with uploaded(request) as upload:
            line.model.check_classes([upload.product] if upload.product else [])
            await run_in_threadpool(line.submit, part := Part("http", *upload))
            record, result = await asyncio.wrap_future(part.done)
        if not isinstance(result, Inspected):
            status = 503 if is_out_of_memory(result) else 400 if isinstance(result, UserError) else 500
            raise fastapi.HTTPException(status, record.cause)
        white = line.model.input_spec.white
        picture = await run_in_threadpool(lambda: embed(overlaid(*result, white))) if overlay else None
        return Verdict(**record.as_json(), overlay=picture)

    @app.get("/health", responses={503: {"description": "The store, a source or the camera has failed"}})
    async def health() -> JSONResponse:
        """The model's id and classes, and the kinds of the active alarms. It answers while busy too."""
        model, alarms = line.model, sorted({alarm["kind"] for alarm in line.alarms.active()})
        is_failing = bool(set(alarms) & FAILURES)
        facts = {
            "method": model.schema.method,
            "classes": list(model.classes),
            "model": model.id,
            "alarms": alarms,
        }
        return JSONResponse(
            {"status": "failing" if is_failing else "ok", **facts}, 503 if is_failing else 200
        )

    @app.get("/metrics")
    def prometheus() -> Response:
        """Counts, scores and alarms, for Prometheus."""
        return Response(figures.page(line), media_type=metrics.CONTENT_TYPE)


def _add_history(app: fastapi.FastAPI, line: Line | VideoLine) -> None:
    @app.get("/verdicts.csv")
    def table() -> StreamingResponse:
        """Every verdict in the store, the oldest first."""
        return StreamingResponse(_csv(line), media_type="text/csv")

    @app.get("/verdicts")
    def history(
        search: str = "",
        outcome: Annotated[str, fastapi.Query(pattern=f"^(|rejects|{'|'.join(OUTCOMES)})$")] = "",
        before: Annotated[int | None, fastapi.Query(ge=1, lt=2**62)] = None,
    ) -> list[dict[str, Any]]:
        """The 50 newest verdicts that match, with an id below `before`. `outcome` may also be `rejects`."""
        return [x.as_json() for x in line.store.history(search=search, outcome=outcome, before=before)]

    @app.get("/verdicts/{number}/picture.jpg")
    def picture(number: Id) -> Response:
        """The image, while it is kept."""
        if not (content := line.store.image(number)):
            raise fastapi.HTTPException(404, "this picture is not kept")
        pixels = read_image(Encoded("the picture", lambda: io.BytesIO(content)))
        photo = thumbnail(pixels, max(pixels.shape[:2]), line.model.input_spec.white)
        return Response(jpeg(photo, quality=90), media_type="image/jpeg")

    @app.get("/verdicts/{number}/heat.png")
    def heat(number: Id) -> Response:
        """The heat map of a defect, to lay over its picture."""
        if not (content := line.store.heat(number)):
            raise fastapi.HTTPException(404, "this heat map is not kept")
        return Response(content, media_type="image/png")


def _add_updates(app: fastapi.FastAPI, line: Line | VideoLine, updates: Updates) -> None:
    @app.post("/verdicts/{number}/mark")
    def mark(number: Id, really: Annotated[str, fastapi.Query(max_length=60)]) -> dict[str, Any]:
        """Says what a part really is: `good`, or a type of defect. Empty takes it back. Needs the token."""
        if (record := line.store.record(number)) is None:
            raise fastapi.HTTPException(404, f"there is no verdict {number}")
        updates.mark(record, really)
        return (line.store.record(number) or record).as_json()

    @app.post("/model/learn")
    def learn(allow_misses: bool = False) -> dict[str, object]:
        """Makes a new model from the marked verdicts, and swaps it in. Needs the token."""
        updates.learn(allow_misses=allow_misses)
        return {"model": line.model.id, **updates.state()}

    @app.post("/model/back")
    def go_back() -> dict[str, object]:
        """Returns to the model before the last change. Needs the token."""
        updates.go_back()
        return {"model": line.model.id, **updates.state()}


def _add_pages(app: fastapi.FastAPI, line: Line | VideoLine, updates: Updates, megabytes: float) -> None:
    def point(record: Record) -> list[object]:
        return [record.score and record.threshold and record.score / record.threshold, record.outcome]

    @app.get("/state", include_in_schema=False)
    def state() -> dict[str, object]:
        recent = line.store.history(limit=_TREND_PARTS)
        return {
            "model": line.model.id,
            "classes": list(line.model.classes),
            "types": line.model.defect_types,
            "latest": recent[0].as_json() if recent else None,
            "trend": [point(record) for record in reversed(recent)],
            "counts": {outcome: line.store.counts[outcome] for outcome in OUTCOMES},
            "skipped": line.skipped_frames,
            "alarms": line.alarms.active(),
            "events": line.store.events(),
            "updates": updates.state(),
        }

    @app.get("/", include_in_schema=False)
    def home() -> HTMLResponse:
        return HTMLResponse(
            render("station.html", megabytes=megabytes, is_video=isinstance(line, VideoLine)),
            headers=_PAGE_HEADERS,
        )

    @app.get("/docs", include_in_schema=False)
    def docs() -> HTMLResponse:
        return HTMLResponse(render("api.html", api=app.openapi()), headers=_PAGE_HEADERS)


def routes(
    line: Line | VideoLine, updates: Updates, figures: metrics.Metrics, access: Access, megabytes: float
) -> fastapi.FastAPI:
    """The application.

    Args:
        megabytes: the size of the largest upload.
    """
    app = fastapi.FastAPI(title="Inspection station", docs_url=None, redoc_url=None)
    app.add_middleware(_guard, access=access, megabytes=megabytes)
    # An OSError is a full disk too, under an upload or under a new model.
    for kind, status in ((UserError, 400), (ClientDisconnect, 400), (StoreError, 507), (OSError, 507)):
        app.add_exception_handler(
            kind, lambda _, error, status=status: JSONResponse({"detail": str(error)}, status)
        )  # type: ignore[misc]
    _add_inspection(app, line, figures)
    _add_history(app, line)
    _add_updates(app, line, updates)
    _add_pages(app, line, updates, megabytes)
    return app
