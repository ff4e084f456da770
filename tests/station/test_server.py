"""A real server, on a free port of loopback."""

import base64
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from starlette.datastructures import Headers

from anomaly_jax.station.access import Access, find_token
from anomaly_jax.station.server import _listen
from rdcfa_jax.main import main
from tests.station.support import running, wait_for
from tests.support import TOKEN, command_runner, rows_in


@pytest.fixture(scope="module")
def url(published_run):
    with running(published_run / "model", "--max-upload=1") as (_, address):
        yield address


@pytest.fixture
def client(url):
    with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
        yield client


def test_it_listens_on_loopback_and_describes_itself(url, client):
    assert url.startswith("http://127.0.0.1:")
    health = client.get("/health").json()
    assert re.fullmatch("[0-9a-f]{12}", health.pop("model"))
    assert health == {"status": "ok", "method": "rdcfa", "classes": ["gear", "plate"], "alarms": []}
    assert "POST /predict" in (docs := client.get("/docs").text) and "https://" not in docs
    schema = client.get("/openapi.json").json()
    assert {"200", "400", "413"} <= schema["paths"]["/predict"]["post"]["responses"].keys()
    assert (
        "class" in schema["components"]["schemas"]["Verdict"]["properties"] and client.get("/docs").is_success
    )
    assert client.get("/health", headers={"Host": "another.invalid"}).status_code == 400


def test_sixteen_clients_get_the_command_lines_scores(client, published_run, parts_folder, tmp_path):
    files = 2 * sorted(parts_folder.glob("*/test/*/*.png"))
    assert main(["predict", f"--model={published_run}/model", f"--out={tmp_path}", *map(str, files)]) == 0
    with ThreadPoolExecutor(16) as pool:
        replies = list(
            pool.map(lambda x: client.post("/predict", files={"file": x.read_bytes()}).json(), files)
        )
    expected = [(x["class"], float(x["score"]), x["anomalous"] == "true") for x in rows_in(tmp_path)]
    assert [(x["class"], x["score"], x["anomalous"]) for x in replies] == expected and len(expected) == 48


def test_it_keeps_answering_after_bad_uploads(client, parts_folder):
    large = client.post("/predict", files={"file": bytes(1_100_000)})
    assert large.status_code == 413 and "limit of 1 MB" in large.json()["detail"]
    start = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a.png"\r\n\r\n'
    form = {"Content-Type": "multipart/form-data; boundary=x"}
    assert client.post("/predict", content=iter([start, bytes(1_100_000)]), headers=form).status_code == 413
    assert client.post("/predict", content=b"nonsense", headers=form).status_code == 400
    assert client.post("/predict", content=b"no form").status_code == 400
    assert client.post("/predict", content=iter([bytes(1_100_000)])).status_code == 413
    assert "notes.txt" in client.post("/predict", files={"file": ("notes.txt", b"hello")}).json()["detail"]
    good = next(parts_folder.glob("gear/train/good/*")).read_bytes()
    assert client.post("/predict", files={"file": good}).json()["anomalous"] is False


@pytest.mark.parametrize(
    ("fields", "options", "cause"),
    [
        (["file", "file"], {}, "2 files (0.png, 1.png)"),
        (["image", "file"], {}, "2 files (0.png, 1.png)"),
        (["image"], {}, "form field 'image'"),
        (["file"], {"data": {"threshold": "2"}}, "form field 'threshold'"),
        (["file"], {"data": {"overlay": "true"}}, "form field 'overlay'"),
        (["file"], {"data": {"file": "a.png"}}, "'file' is given 2 times"),
        (["file"], {"params": {"overlay": "true", "treshold": "2"}}, "query parameter 'treshold'"),
        (["file"], {"params": {"overlay": ["true", "false"]}}, "'overlay' is given 2 times"),
    ],
)
def test_no_part_of_a_request_is_dropped(client, parts_folder, fields, options, cause):
    good = next(parts_folder.glob("gear/train/good/*")).read_bytes()
    files = [(field, (f"{i}.png", good)) for i, field in enumerate(fields)]
    reply = client.post("/predict", files=files, **options)
    assert reply.status_code == 400 and cause in reply.json()["detail"]


def test_a_taken_port_is_named(url, published_run, capsys):
    port = url.rpartition(":")[2]
    status, [error] = command_runner(main, capsys)(
        "serve", "--model", published_run / "model", "--port", port
    )
    assert status == 1 and "another --port" in error


def test_changes_need_the_token_and_other_sites_get_nothing(client, parts_folder):
    image = next(parts_folder.glob("gear/train/good/*")).read_bytes()
    for path in ("/verdicts/1/mark?really=crack", "/model/learn", "/model/back"):
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic !"}):
            assert client.post(path, headers=headers).status_code == 401
    token = {"Authorization": f"Bearer {TOKEN}"}
    assert "cannot learn" in client.post("/model/learn", headers=token).json()["detail"]
    counts = client.get("/state").json()["counts"]
    for foreign in (
        {"Origin": "http://another.invalid"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
    ):
        assert client.post("/predict", content=image, headers=token | foreign).status_code == 403
        assert client.get("/verdicts.csv", headers=foreign).status_code == 403
    assert client.get("/state").json()["counts"] == counts


def test_beyond_loopback_all_but_health_needs_the_token():
    def status(access, path, **headers):
        refusal = access.refusal("GET", path, Headers({"host": "line-3:8000", **headers}))
        return refusal and refusal.status

    closed = Access(TOKEN, is_open=False)
    assert [status(closed, x) for x in ("/health", "/", "/metrics", "/verdicts.csv")] == [None, 401, 401, 401]
    password = base64.b64encode(f"anybody:{TOKEN}".encode()).decode()
    assert status(closed, "/", authorization=f"Basic {password}") is None
    assert status(Access("", is_open=False), "/", authorization="Bearer ") == 401


def test_the_token_of_a_store_stays_and_is_private(tmp_path):
    assert find_token(tmp_path) == find_token(tmp_path) != find_token(None)
    assert (tmp_path / "token").stat().st_mode & 0o077 == 0


def test_a_stalled_upload_does_not_hold_off_the_end(pixel_run):
    with running(pixel_run / "model", package="cman_jax") as (process, address), socket.socket() as stalled:
        stalled.connect(("127.0.0.1", int(address.rpartition(":")[2])))
        stalled.sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\nx")
        assert httpx.get(f"{address}/health", trust_env=False).is_success
        process.terminate()
        wait_for(lambda: process.poll() is not None)


def test_answers_are_not_delayed():
    with (
        _listen("127.0.0.1", 0) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
