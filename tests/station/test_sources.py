"""The watched folder, streams, video files and MQTT. Every server here is the test's own, on loopback."""

import json
import os
import shutil
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import cv2
import numpy as np
import paho.mqtt.client as paho
import pytest

from anomaly_jax.data.video.live import read_live, without_secrets
from anomaly_jax.errors import UnreadableImage, UserError
from anomaly_jax.station import watched_folder
from anomaly_jax.station.mqtt import Mqtt
from benchmarks.station import kills
from tests.station.support import broker, encoded, free_port, verdicts, wait_for
from tests.support import save, served, write_video


def part_ids(client):
    return sorted(verdict["part_id"] for verdict in verdicts(client))


def test_each_file_gets_one_verdict_when_it_is_complete(small_model, digits, tmp_path, monkeypatch):
    monkeypatch.setattr(watched_folder, "PATIENCE_SECONDS", 3)
    folder, content = save(tmp_path / "in/old.png", digits[0]).parent, encoded(digits[1])
    options = {"watch": folder, "store": tmp_path / "store"}
    with served(small_model, **options) as client:
        (folder / "cut.png").write_bytes(content[:40])
        (folder / "appended.png").write_bytes(content[:40])
        with (folder / "slow.png").open("wb", buffering=0) as slow:
            slow.write(content[:40])
            save(tmp_path / "moved.png", digits[2]).rename(folder / "moved.png")
            for name in ("day 2/é.PNG", ".hidden.png"):
                save(folder / name, digits[3])
            (folder / "notes.txt").write_text("no image")
            wait_for(lambda: part_ids(client) == ["moved", "old", "é"])
            with (folder / "appended.png").open("ab") as file:
                file.write(content[40:])
            wait_for(lambda: "cut" in part_ids(client))
            assert "slow" not in part_ids(client)
            slow.write(content[40:])
        wait_for(lambda: len(part_ids(client)) == 6)
        assert [x["part_id"] for x in verdicts(client, outcome="not inspected")] == ["cut"]
    os.utime(folder / "old.png", (1, 1))
    save(folder / "moved.png", digits[4])
    save(folder / "z.png", digits[4])
    with served(small_model, **options) as client:
        wait_for(lambda: "z" in part_ids(client) and part_ids(client).count("moved") == 2)
        assert part_ids(client) == ["appended", "cut", "moved", "moved", "old", "slow", "z", "é"]
        shutil.rmtree(folder)
        wait_for(lambda: client.get("/health").json()["alarms"] == ["source"])


def test_a_burst_of_copied_files_does_not_wait(small_model, digits, tmp_path):
    """Copying sets a file's date after it is closed, which looks like another write."""
    original, folder = save(tmp_path / "a.png", digits[0]), tmp_path / "in"
    folder.mkdir()
    with served(small_model, watch=folder, store=tmp_path / "store") as client:
        for number in range(1200):
            shutil.copy2(original, folder / f"{number}.png")
        wait_for(lambda: sum(client.get("/state").json()["counts"].values()) >= 1200, seconds=50)
        time.sleep(1.5)
        assert sum(client.get("/state").json()["counts"].values()) == 1200


@pytest.mark.slow
def test_no_kill_loses_or_doubles_a_verdict(pixel_run, tmp_path):
    assert kills(pixel_run / "model", tmp_path, count=5) == 5


def test_every_frame_of_a_video_file_gets_one_verdict(small_model, digits, tmp_path):
    video = write_video(tmp_path / "line.mkv", np.stack(digits[:40]))
    for run in (1, 2):
        with served(small_model, source=str(video), store=tmp_path / "store") as client:
            wait_for(lambda run=run: len(client.get("/state").json()["events"]) == run)
            found = wait_for(lambda: len(verdicts(client)) >= 40 and verdicts(client))
    assert [x["path"].rpartition(" ")[2] for x in found] == list(map(str, range(40)))
    assert [x["score"] for x in found] == pytest.approx(
        [v.score for v in small_model.predict(digits[:40])], 0.01
    )


@contextmanager
def camera(frame, port):
    """An IP camera that sends JPEGs without end."""
    stopping = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(frame)
            with suppress(OSError):
                while not stopping.wait(0.02):
                    self.wfile.write(head + frame + b"\r\n")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield
        stopping.set()
        server.shutdown()


def test_a_stream_is_opened_again_and_its_password_stays_secret(
    small_model, digits, tmp_path, caplog, capfd, monkeypatch
):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    port, frame = free_port(), encoded(digits[0].repeat(16, 0).repeat(16, 1), "JPEG")
    url = f"http://admin:hunter2@127.0.0.1:{port}/hunter2?password=hunter2"
    with served(small_model, source=url, store=tmp_path) as client:
        for _ in range(2):
            wait_for(lambda: client.get("/health").status_code == 503)
            count = sum(client.get("/state").json()["counts"].values())
            with camera(frame, port):
                wait_for(lambda count=count: sum(client.get("/state").json()["counts"].values()) > count + 5)
                assert client.get("/health").json()["status"] == "ok"
        shown = "".join(client.get(x).text for x in ("/state", "/verdicts.csv", "/metrics", "/"))
    assert shown.count("is back after a gap") == 2 and f"http://127.0.0.1:{port}, frame" in shown
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert "hunter2" not in shown + caplog.text + "".join(capfd.readouterr()) and b"hunter2" not in stored


@pytest.mark.parametrize(
    "url",
    [
        "rtsp://a:b/secret@host/x",
        "rtsp://host/user=a&password=secret",
        "rtsp:/a:secret@host",
        "http://h?p=a@secret",
    ],
)
def test_no_form_of_url_shows_its_password(url):
    assert "secret" not in without_secrets(url)


def test_a_local_camera_gives_rgb_until_it_fails(monkeypatch):
    reads = iter([(True, np.array([[[1, 2, 3]]], np.uint8)), (False, None)])
    monkeypatch.setattr(cv2, "VideoCapture", lambda _: SimpleNamespace(read=reads.__next__, release=list))
    frames = read_live("0")
    assert next(frames)[1].tolist() == [[[3, 2, 1]]]
    with pytest.raises(UnreadableImage, match="camera 0"):
        next(frames)


def test_verdicts_and_alarms_are_published_across_the_brokers_restart(small_model, digits, tmp_path):
    port, heard, subscribed = free_port(), [], threading.Event()
    listener = paho.Client(paho.CallbackAPIVersion.VERSION2, "listener", clean_session=False)
    listener.on_connect = lambda *_: listener.subscribe("line/3/#", qos=1)
    listener.on_subscribe = lambda *_: subscribed.set()
    listener.on_message = lambda _, __, message: heard.append((message.topic, message.payload))
    listener.reconnect_delay_set(1, 1)

    def payloads(topic):
        return [json.loads(payload) for name, payload in list(heard) if name == f"line/3/{topic}"]

    (watched := tmp_path / "in").mkdir()
    options = {"mqtt": f"mqtt://127.0.0.1:{port}/line/3", "watch": watched, "store": tmp_path / "store"}
    with served(small_model, **options) as client:
        with broker(tmp_path, port):
            listener.connect("127.0.0.1", port)
            listener.loop_start()
            assert subscribed.wait(30)
            client.post("/predict?part_id=first", content=encoded(digits[0]))
            wait_for(lambda: payloads("verdicts"))
        time.sleep(0.2)
        assert client.post("/predict?part_id=meanwhile", content=encoded(digits[0])).is_success
        watched.rmdir()
        with broker(tmp_path, port):
            wait_for(lambda: payloads("alarms") and payloads("verdicts")[-1]["part_id"] == "meanwhile")
            listener.disconnect()
    assert payloads("verdicts")[0]["model"] == small_model.id and payloads("alarms")[0]["kind"] == "source"


@pytest.mark.parametrize(
    "url", ["localhost", "http://localhost", "mqtt://a:secret#@localhost", "mqtt://localhost/a/#"]
)
def test_a_mistyped_broker_is_refused(url):
    with pytest.raises(UserError, match="must be like") as caught:
        Mqtt(url)
    assert "secret" not in str(caught.value)
