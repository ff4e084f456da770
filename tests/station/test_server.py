"""A real server, on a free port of loopback."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from rdcfa_jax.main import main
from tests.support import ROOT, command_runner, rows_in


@pytest.fixture(scope="module")
def url(published_run):
    command = (
        "-m",
        "rdcfa_jax.main",
        "serve",
        "--model",
        published_run / "model",
        "--port=0",
        "--max-upload=1",
    )
    with subprocess.Popen([sys.executable, *command], cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        yield re.search(r"http\S+", process.stdout.readline())[0]
        process.terminate()


@pytest.fixture
def client(url):
    with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
        yield client


def test_it_listens_on_loopback_and_describes_itself(url, client):
    assert url.startswith("http://127.0.0.1:")
    assert client.get("/health").json() == {"status": "ok", "method": "rdcfa", "classes": ["gear", "plate"]}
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
    assert client.post("/predict", content=b"no form").status_code == 422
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


def test_a_dropped_image_shows_its_verdict_and_heat_map(page, url, parts_folder):
    page.goto(url)
    drop = """([bytes, name]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
        document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
    }"""
    page.evaluate(drop, [list((parts_folder / "gear/test/flaw/7.png").read_bytes()), "<b>x.png"])
    page.wait_for_function("document.querySelector('#results img')?.naturalWidth === 256")
    assert "Anomalous <b>x.png" in page.inner_text("#results")
    page.set_input_files("#file", {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"hello"})
    assert (
        "notes.txt: cannot be read"
        in page.wait_for_selector("article:has-text('Not inspected')").inner_text()
    )
