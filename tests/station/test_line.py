"""Verdicts, the store, and changing the model, in a station of this process."""

import csv
import io
import sqlite3

import numpy as np
import pytest
from PIL import Image, ImageFilter
from prometheus_client.parser import text_string_to_metric_families

from anomaly_jax.errors import UserError
from anomaly_jax.station import store
from anomaly_jax.station.parts import DEFECT, GOOD, Record
from tests.station.support import encoded, verdicts
from tests.support import images_of, served


def post(client, pixels, **query):
    return client.post("/predict", content=encoded(pixels), params=query).json()


def test_a_bad_picture_is_rejected_with_its_cause_whatever_its_score(default_model, parts):
    image = parts.test[0].image
    pictures = {
        "blank": np.zeros_like(image),
        "too dark": image // 2,
        "too bright": (1.6 * image).clip(0, 255).astype(np.uint8),
        "blurred": np.asarray(Image.fromarray(image).filter(ImageFilter.GaussianBlur(2.5))),
    }
    with served(default_model.calibrate(threshold=1000)) as client:
        for fault, pixels in pictures.items():
            answer = post(client, pixels)
            assert (answer["outcome"], answer["cause"]) == ("bad picture", f"the picture is {fault}")
            assert answer["anomalous"] and answer["score"] > answer["threshold"]
        usual = [
            *(x.image for x in parts.test[::3]),
            *((x * image).clip(0, 255).astype("u1") for x in (0.85, 1.15)),
        ]
        assert {post(client, pixels)["outcome"] for pixels in usual} == {"good"}


def test_another_product_is_a_reject(default_model, parts):
    gear, plate = (images_of(parts.train, name)[0] for name in ("gear", "plate"))
    with served(default_model, product="gear") as client:
        wrong, right, stated = post(client, plate), post(client, gear), post(client, plate, product="plate")
        assert "'gaer' is not a class" in post(client, gear, product="gaer")["detail"]
    assert wrong["anomalous"] and wrong["cause"] == "it should be 'gear', but is 'plate'"
    assert (wrong["outcome"], right["outcome"], stated["outcome"]) == ("wrong product", "good", "good")


def test_the_store_keeps_each_verdict_over_a_restart(small_model, digits, tmp_path):
    with served(small_model, store=tmp_path) as client:
        first = post(client, digits[0], part_id="=A-1")
        client.post("/predict", files={"file": ("b.png", encoded(digits[1]))}, data={"part_id": "100%"})
        assert client.post("/predict", content=b"no image").status_code == 400
        with pytest.raises(UserError, match="another station"), served(small_model, store=tmp_path):
            pass
    with served(small_model, store=tmp_path) as client:
        rows = list(csv.DictReader(io.StringIO(client.get("/verdicts.csv").text)))
        assert [x["path"] for x in verdicts(client, search="%")] == ["b.png"]
        assert Image.open(io.BytesIO(client.get("/verdicts/1/picture.jpg").content)).size == digits[0].shape
        samples = [
            x
            for family in text_string_to_metric_families(client.get("/metrics").text)
            for x in family.samples
        ]
    assert [x["part_id"] for x in rows] == ["'=A-1", "100%", ""]
    assert (float(rows[0]["score"]), rows[0]["model"], rows[0]["time"]) == (
        first["score"],
        small_model.id,
        first["time"],
    )
    assert (rows[2]["outcome"], rows[2]["anomalous"]) == ("not inspected", "true")
    assert sum(x.value for x in samples if x.name == "inspection_verdicts_total") == 3


def test_a_full_disk_is_an_error_that_the_line_sees(small_model, digits, tmp_path, monkeypatch):
    connections, connect = [], store._connect
    monkeypatch.setattr(store, "_connect", lambda file: connections.append(connect(file)) or connections[0])
    large = np.random.default_rng(0).integers(256, size=(200, 200), dtype=np.uint8)
    with served(small_model, store=tmp_path) as client:
        connections[0].execute("PRAGMA max_page_count = 1")
        refused, health = client.post("/predict", content=encoded(large)), client.get("/health")
        assert refused.status_code == 507 and "full" in refused.json()["detail"] and not verdicts(client)
        assert health.status_code == 503 and health.json()["alarms"] == ["store"]
        connections[0].execute("PRAGMA max_page_count = 100000")
        assert post(client, digits[0])["id"] == 1 and client.get("/health").is_success


def test_pictures_stay_under_their_cap_and_marked_ones_go_last(tmp_path):
    kept = store.Store(tmp_path, picture_bytes=50_000)

    def add(outcome):
        return kept.add([store.Entry(Record("", "", "", "", "", outcome), bytes(1000))])[0]

    kept.mark(add(DEFECT), GOOD)
    rejects, passed = zip(*((add(DEFECT).id, add(GOOD).id) for _ in range(60)), strict=True)
    assert (
        kept.image(1) and kept.image(rejects[-25]) and kept.image(passed[-1]) and not kept.image(rejects[0])
    )
    assert sum(bool(kept.image(number)) for number in range(1, 122)) == 50 and kept.counts.total() == 121


@pytest.mark.parametrize(
    ("change", "message"),
    [("user_version = 2", "newer format 2"), ("application_id = 1", "not written by this")],
)
def test_a_store_that_it_does_not_know_is_left_alone(tmp_path, change, message):
    store.Store(tmp_path, 0).close()
    sqlite3.connect(tmp_path / store.DATABASE).execute(f"PRAGMA {change}").connection.close()
    with pytest.raises(UserError, match=message):
        store.Store(tmp_path, 0)


def test_drift_is_an_alarm_but_no_failure(small_model, digits):
    """The images that it was trained on score too low."""
    lowest = digits[np.argmin([verdict.score for verdict in small_model.predict(digits)])]
    with served(small_model) as client:
        assert any(post(client, lowest) and client.get("/health").json()["alarms"] for _ in range(100))
        assert (
            client.get("/health").is_success and "lower" in client.get("/state").json()["events"][0]["text"]
        )
