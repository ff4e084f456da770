import errno
import hashlib
import io
import random
import tarfile
import threading
import zipfile
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from anomaly_jax.data.public import downloads, transfer
from anomaly_jax.data.public.downloads import DOWNLOADS, Download, fetch
from anomaly_jax.errors import UserError

PIECE = 2**17
DATA = random.Random(0).randbytes(8 * PIECE)


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    monkeypatch.setattr(transfer, "time", SimpleNamespace(sleep=(slept := []).append))
    return slept


@pytest.fixture
def serve():
    """Publishes bytes on loopback. `serve.starts` holds the first byte that each request asked for.

    Each answer is cut after `sent` bytes. `statuses` replace the first answers, and None there lets one pass.
    """
    bodies, starts = {}, defaultdict(list)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            data, sent, ranges, statuses = bodies[self.path]
            asked = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
            starts[self.path[1:]].append(asked)
            if status := next(statuses, None):
                return self.send_error(status)
            if ranges == "kept" and asked >= len(data):
                return self.send_error(416)
            start = asked if ranges == "kept" else 0
            self.send_response(206 if asked and ranges != "ignored" else 200)
            self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
            self.send_header("Content-Length", str(len(data) - start))
            self.end_headers()
            self.wfile.write(data[start:][:sent])

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def publish(name, data, sent=None, *, ranges="kept", statuses=()):
        bodies[f"/{name}"] = data, sent, ranges, iter(statuses)
        url = f"http://127.0.0.1:{server.server_port}/{name}"
        return Download("terms", {url: hashlib.sha256(data).hexdigest()})

    publish.starts = starts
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
    assert serve.starts["a-ubyte.gz"] == [0]


def test_a_cut_download_resumes_for_as_long_as_it_gets_further(serve, tmp_path):
    assert (fetch("set", serve("a.bin", DATA, PIECE), tmp_path) / "a.bin").read_bytes() == DATA
    assert serve.starts["a.bin"] == list(range(0, len(DATA), PIECE))
    assert [path.name for path in tmp_path.iterdir() if path.suffix != ".lock"] == ["set"]


@pytest.mark.parametrize(
    ("ranges", "starts"), [("kept", [PIECE]), ("ignored", [PIECE]), ("wrong", [PIECE, 0])]
)
def test_the_next_run_resumes(serve, tmp_path, pauses, ranges, starts):
    with pytest.raises(UserError, match=r"a\.bin.*HTTP 503.*resumes from 0\.1 MB"):
        fetch("set", serve("a.bin", DATA, PIECE, statuses=[None] + [503] * 9), tmp_path)
    assert pauses == [1, 2, 4, 8]
    serve.starts.clear()
    assert (fetch("set", serve("a.bin", DATA, ranges=ranges), tmp_path) / "a.bin").read_bytes() == DATA
    assert serve.starts["a.bin"] == starts


@pytest.mark.parametrize("ranges", ["ignored", "wrong"])
def test_it_gives_up_on_a_server_that_never_gets_further(serve, tmp_path, ranges):
    with pytest.raises(UserError, match="download failed"):
        fetch("set", serve("a.bin", DATA, PIECE, ranges=ranges), tmp_path)
    assert len(serve.starts["a.bin"]) == 5


def test_only_a_passing_fault_is_tried_again(serve, tmp_path):
    with pytest.raises(UserError, match="HTTP 404"):
        fetch("set", serve("a.bin", DATA, statuses=[404]), tmp_path)
    assert (fetch("set", serve("a.bin", DATA, statuses=[429, 500]), tmp_path) / "a.bin").exists()


@pytest.mark.parametrize("length", [0, 9, len(DATA), 2 * len(DATA)])
def test_a_damaged_part_from_an_earlier_run_is_replaced(serve, tmp_path, length):
    (tmp_path / "set.download").mkdir()
    (tmp_path / "set.download/a.bin").write_bytes(bytes(length))
    assert (fetch("set", serve("a.bin", DATA), tmp_path) / "a.bin").read_bytes() == DATA


def test_a_wrong_checksum_leaves_no_part_behind(serve, tmp_path):
    download = serve("a.bin", DATA)
    serve("a.bin", b"<html>Please log in</html>")
    with pytest.raises(UserError, match="wrong checksum"):
        fetch("set", download, tmp_path)
    assert not list(tmp_path.rglob("a.bin"))


def test_an_archive_that_could_not_be_unpacked_is_not_downloaded_again(serve, tmp_path, monkeypatch):
    def fill_the_disk(_file, _name, folder):
        (folder / "half.png").touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    archive = serve("set.tar.xz", pack("tar.xz", "a.png"))
    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(downloads, "unpack", fill_the_disk)
        fetch("set", archive, tmp_path)
    assert [path.name for path in fetch("set", archive, tmp_path).iterdir()] == ["a.png"]
    assert serve.starts["set.tar.xz"] == [0]


def tar_with(name, kind, target=""):
    """A read-only file, and then the member that is described."""
    first, second, buffer = tarfile.TarInfo("a.png"), tarfile.TarInfo(name), io.BytesIO()
    first.size, first.mode = 3, 0o444
    second.type, second.linkname = kind, target
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(first, io.BytesIO(b"abc"))
        archive.addfile(second)
    return buffer.getvalue()


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_a_tar_becomes_plain_files_without_tarfiles_filters(serve, tmp_path, monkeypatch, kind):
    for name in ("extract", "extractall"):
        monkeypatch.delattr(tarfile.TarFile, name)
    folder = fetch("set", serve("set.tar", tar_with("b.png", kind, "a.png")), tmp_path)
    assert [(path.is_symlink(), path.read_bytes()) for path in folder.iterdir()] == [(False, b"abc")] * 2


@pytest.mark.parametrize(
    ("name", "kind", "target"),
    [
        ("{outside}/b.png", tarfile.REGTYPE, ""),
        ("x/../../../b", tarfile.DIRTYPE, ""),
        ("b", tarfile.SYMTYPE, "{outside}"),
        ("b", tarfile.SYMTYPE, "b"),
        ("b", tarfile.LNKTYPE, "../../mine.txt"),
        ("b", tarfile.FIFOTYPE, ""),
    ],
)
def test_a_tar_reaches_nothing_outside_its_folder(serve, tmp_path, name, kind, target):
    (tmp_path / "mine.txt").touch()
    data = tar_with(name.format(outside=tmp_path), kind, target.format(outside=tmp_path))
    with pytest.raises(UserError, match=r"set\.tar: cannot be unpacked"):
        fetch("set", serve("set.tar", data), tmp_path / "cache")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "mine.txt"]


def test_the_terms_are_the_publishers():
    assert DOWNLOADS["btad"].terms.endswith("CC BY-SA 4.0") and DOWNLOADS["visa"].terms.endswith("CC BY 4.0")
