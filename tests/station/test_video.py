"""Models of video on a real stream, which the tests serve on loopback."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import paho.mqtt.client as paho
import pytest

import cman_jax
from cman_jax.main import main
from tests.station.support import broker, free_port, verdicts, wait_for
from tests.support import ROOT, RUNNER, rows_in, served, street, write_video

EMPTY_PACKET = b"\x47\x1f\xff\x10".ljust(188, b"\xff")


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """A runner from 2 s to 5 s, and a covered lens from 10 s on."""
    frames = np.concatenate([street(9, 100, RUNNER), np.zeros((80, 96, 128), np.uint8)])
    return write_video(tmp_path_factory.mktemp("camera") / "a.ts", frames, "h264", "yuv420p", crf="10")


@contextmanager
def stream_of(recording, *, ends):
    """H.264 in a transport stream over HTTP. Gives its URL, with a password."""
    stopping = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header(
                *("Content-Length", recording.stat().st_size) if ends else ("Connection", "close")
            )
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(recording.read_bytes())
                while not ends and not stopping.wait(0.5):
                    self.wfile.write(EMPTY_PACKET)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://admin:hunter2@127.0.0.1:{server.server_port}/hunter2"
        finally:
            stopping.set()
            server.shutdown()


def test_stream_and_predict_take_a_url(video_run, video_model, recording, tmp_path, capsys):
    with stream_of(recording, ends=True) as url:
        live = [event[1:] for event in cman_jax.events(video_model.stream(url))]
        assert main(["predict", f"--model={video_run}/model", f"--out={tmp_path}", "--overlay", url]) == 0
        assert main([f"--data={url}", "--config=cman_video", f"--workdir={tmp_path}/run"]) == 1
    assert live == [event[1:] for event in cman_jax.events(video_model.stream(recording))]
    assert [row["kind"] for row in rows_in(tmp_path, "events.csv")] == [event[7] for event in live]
    printed = "".join(capsys.readouterr())
    assert "Camera covered since 0:00:10" in printed and "needs a recording" in printed
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert "hunter2" not in printed + str(files) and not any(b"hunter2" in x.read_bytes() for x in files)


def test_the_station_saves_each_second_and_publishes_each_event(video_model, recording, tmp_path):
    port, heard, subscribed = free_port(), [], threading.Event()
    listener = paho.Client(paho.CallbackAPIVersion.VERSION2)
    listener.on_connect = lambda *_: listener.subscribe("inspection/alarms", qos=1)
    listener.on_subscribe = lambda *_: subscribed.set()
    listener.on_message = lambda _, __, message: heard.append(json.loads(message.payload))
    with broker(tmp_path, port), stream_of(recording, ends=False) as url:
        listener.connect("127.0.0.1", port)
        listener.loop_start()
        assert subscribed.wait(30)
        with served(video_model, source=url, store=tmp_path / "s", mqtt=f"mqtt://127.0.0.1:{port}") as client:
            wait_for(lambda: any(x["kind"] == "camera" for x in list(heard)) and len(verdicts(client)) > 12)
            assert "camera" in client.get("/health").json()["alarms"] and not client.get("/health").is_success
            assert 'inspection_alarms{kind="camera"} 1' in client.get("/metrics").text
            outcomes = [verdict["outcome"] for verdict in verdicts(client)]
            assert client.get("/verdicts/4/picture.jpg").is_success
            assert client.post("/predict", content=b"x").status_code == 400
        listener.disconnect()
    assert [outcomes[second] for second in (0, 3, 7, 12)] == ["good", "defect", "good", "bad picture"]
    start, end = heard[:2]
    assert (start["active"], end["active"], end["event"]["kind"]) == (True, False, "motion")
    assert "hunter2" not in str(heard)


def test_a_file_gets_its_verdicts_once(video_model, recording, tmp_path):
    for start in (1, 2):
        with served(video_model, source=str(recording), store=tmp_path) as client:
            wait_for(lambda start=start: client.get("/state").text.count("watched to its end") == start)
            assert len(verdicts(client)) == 18 and client.get("/state").text.count("Motion since 0:00:0") <= 2


def test_a_station_for_video_needs_a_source(video_run, capsys):
    assert main(["serve", f"--model={video_run}/model", "--port=0"]) == 1
    assert "needs --source" in capsys.readouterr().err


@pytest.mark.slow
def test_ctrl_c_ends_a_live_source_and_keeps_its_results(video_run, recording, tmp_path):
    with stream_of(recording, ends=False) as url:
        command = (
            sys.executable,
            "-m",
            "cman_jax.main",
            "predict",
            f"--model={video_run}/model",
            f"--out={tmp_path}",
            url,
        )
        with subprocess.Popen(
            command, cwd=ROOT, env=os.environ, stdout=subprocess.PIPE, text=True
        ) as process:
            assert any("Motion since" in line for line in process.stdout)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
    assert rows_in(tmp_path, "events.csv")[0]["kind"] == "motion"
