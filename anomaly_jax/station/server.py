"""Puts a station together, and runs it. It needs the `serve` extra."""

import ipaddress
import logging
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from anomaly_jax.errors import UserError
from anomaly_jax.models.detector import Detector
from anomaly_jax.models.video_detector import VideoDetector
from anomaly_jax.station.access import Access, find_token
from anomaly_jax.station.alarms import Listener
from anomaly_jax.station.camera import Camera
from anomaly_jax.station.line import Line
from anomaly_jax.station.metrics import Metrics
from anomaly_jax.station.mqtt import Mqtt
from anomaly_jax.station.store import Store
from anomaly_jax.station.updates import Updates, model_in_use
from anomaly_jax.station.video_line import VideoLine
from anomaly_jax.station.watched_folder import WatchedFolder
from anomaly_jax.system.extras import import_extra
from anomaly_jax.system.files import locked

if TYPE_CHECKING:
    import fastapi

log = logging.getLogger(__name__)

_GRACE_SECONDS = 3
"""How long a request, such as a stalled upload, may delay the end."""


class Options(NamedTuple):
    """The options of `serve`, as its `--help` describes them."""

    host: str = "127.0.0.1"
    port: int = 8000
    max_upload: float = 100
    watch: Path | None = None
    source: str | None = None
    product: str = ""
    store: Path | None = None
    max_pictures: float = 2
    mqtt: str | None = None
    no_token: bool = False

    def check(self, model: Detector | VideoDetector) -> None:
        if isinstance(model, VideoDetector) and (not self.source or self.product):
            raise UserError("a model of video needs --source, and takes neither --watch nor --product")
        if not self.max_upload > 0:
            raise UserError(f"the largest upload must be positive, not {self.max_upload:g} MB")
        if not self.max_pictures >= 0:
            raise UserError(f"the room for pictures cannot be {self.max_pictures:g} GB")
        if self.watch and not self.store:
            raise UserError("--watch needs --store DIR, which remembers the files that have their verdict")
        if self.watch and not self.watch.is_dir():
            raise UserError(f"{self.watch}: no such folder")


@contextmanager
def _line_of_images(
    model: Detector, store: Store, listeners: list[Listener], options: Options
) -> Iterator[Line]:
    with ExitStack() as stack:
        line = Line(model_in_use(model, store), store, listeners, options.product)
        stack.callback(line.stop)
        if line.model is not model:
            log.info("Going on with the model %s, which this station made from %s", line.model.id, model.id)
        if options.watch or options.source:
            source = (
                WatchedFolder(options.watch, line) if options.watch else Camera(options.source or "", line)
            )
            source.start()
            stack.callback(source.stop)
        yield line


@contextmanager
def station(model: Detector | VideoDetector, options: Options, access: Access) -> Iterator["fastapi.FastAPI"]:
    """Compiles the model, starts the sources, and gives the ASGI application."""
    for module in ("fastapi", "python_multipart"):
        import_extra(module, "serve")
    from anomaly_jax.station.routes import routes

    with ExitStack() as stack:
        if folder := options.store:
            stack.enter_context(locked(folder / ".lock", f"{folder}: another station is using this store"))
        store = Store(folder, 1e9 * options.max_pictures)
        stack.callback(store.close)
        listeners: list[Listener] = [metrics := Metrics()]
        if options.mqtt:
            listeners.append(mqtt := Mqtt(options.mqtt))
            stack.callback(mqtt.close)
        if isinstance(model, VideoDetector):
            line: Line | VideoLine = VideoLine(model, store, listeners, options.source or "")
            stack.callback(line.stop)
        else:
            line = stack.enter_context(_line_of_images(model, store, listeners, options))
        yield routes(line, Updates(model, line), metrics, access, options.max_upload)


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {host}, port {port} ({error}); choose another --port") from error
    # Each connection inherits this. Without it, an answer waits for the client's delayed acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(model: Detector | VideoDetector, options: Options) -> None:
    """Runs a station until it is interrupted."""
    options.check(model)
    uvicorn = import_extra("uvicorn", "serve")
    with _listen(options.host, options.port) as listener:
        address, port = listener.getsockname()[:2]
        is_local = ipaddress.ip_address(address).is_loopback
        if options.store:
            options.store.mkdir(mode=0o700, parents=True, exist_ok=True)
        token, names = find_token(options.store), (options.host.lower(), address, "localhost")
        access = Access(token.value, is_local or options.no_token, names if is_local else ())
        with station(model, options, access) as app:
            # After its own end, uvicorn passes the signal on. By default, that would skip the clean-up.
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
            log.info("Serving on http://%s:%d", f"[{address}]" if ":" in address else address, port)
            needs = (
                "Marking a verdict and changing the model need" if access.is_open else "All but /health needs"
            )
            log.info("%s the token %s", needs, token.place)
            config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_GRACE_SECONDS)
            uvicorn.Server(config).run([listener])
