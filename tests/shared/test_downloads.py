import hashlib
import io
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from anomaly_jax.data.downloads import Download, fetch
from anomaly_jax.errors import UserError


@pytest.fixture
def serve():
    """Publishes bytes on loopback, optionally cut short."""
    bodies = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            data, sent = bodies.pop(self.path)
            self.send_response(200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data[:sent])

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def publish(name, data, sent=None):
        bodies[f"/{name}"] = data, sent
        url = f"http://127.0.0.1:{server.server_port}/{name}"
        return Download("terms", {url: hashlib.sha256(data).hexdigest()})

    yield publish
    server.shutdown()
    server.server_close()


def pack(kind, name):
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr(name, "")
    else:
        with tarfile.open(fileobj=buffer, mode="w:xz") as archive:
            archive.addfile(tarfile.TarInfo(name))
    return buffer.getvalue()


@pytest.mark.parametrize("kind", ["zip", "tar.xz"])
def test_downloads_once_and_shows_the_terms(serve, tmp_path, kind, caplog):
    archive = serve(f"set.{kind}", pack(kind, "wrapper/01/a.png"))
    with caplog.at_level("INFO", "anomaly_jax"):
        assert (fetch("set", archive, tmp_path) / "01/a.png").exists()
    assert "terms" in caplog.text
    assert fetch("set", archive, tmp_path) == tmp_path / "set"


@pytest.mark.parametrize("fault", ["cut", "checksum", "escape"])
def test_a_bad_download_leaves_nothing(serve, tmp_path, fault):
    data = pack("tar.xz", "../../../a.png" if fault == "escape" else "a.png")
    archive = serve("set.tar.xz", data, 10 if fault == "cut" else None)
    with pytest.raises(UserError, match=r"set\.tar\.xz"):
        fetch(
            "set",
            archive._replace(files=dict.fromkeys(archive.files, "0" * 64))
            if fault == "checksum"
            else archive,
            tmp_path / "cache",
        )
    assert not (tmp_path / "cache/set").exists() and not list(tmp_path.rglob("a.png"))


def test_a_zip_cannot_escape(serve, tmp_path):
    folder = fetch("set", serve("set.zip", pack("zip", "../../../a.png")), tmp_path / "cache")
    assert list(tmp_path.rglob("a.png")) == [folder / "a.png"]


def test_a_set_of_several_files_exists_only_once_all_have_come(serve, tmp_path):
    files = serve("a-ubyte.gz", b"first").files | serve("b-ubyte.gz", b"second", 2).files
    with pytest.raises(UserError, match="b-ubyte"):
        fetch("set", Download("terms", files), tmp_path)
    assert not (tmp_path / "set").exists()
    serve("b-ubyte.gz", b"second")
    folder = fetch("set", Download("terms", files), tmp_path)
    assert {p.name: p.read_bytes() for p in folder.iterdir()} == {
        "a-ubyte.gz": b"first",
        "b-ubyte.gz": b"second",
    }
