"""What the default for video must notice, and what it must bear."""

import logging

import cv2
import numpy as np
import pytest

import cman_jax
from anomaly_jax.data.video.footage import Footage, Video
from cman_jax.video.perspective import usual_speed
from tests.support import RUNNER, VIDEO, rows_in, save, scores, street, write_video

ONSET = 10


def changed(change, length=60):
    """At 10 frames a second, so the change comes after one second."""
    frames = street(7, length)
    frames[ONSET:] = [change(frame) for frame in frames[ONSET:]]
    return frames


def with_bag(frame):
    frame[26:37, 60:71] = 20
    return frame


def only_event(model, frames, **options):
    [event] = cman_jax.events(model.stream(frames, **options))
    return event


def test_an_object_that_is_left_alarms_for_as_long_as_it_stays(video_model):
    event = only_event(video_model, changed(with_bag, 150))
    assert event.kind == "appearance" and event.start_seconds <= 3 and event.end == 149
    left, top, right, bottom = event.box
    assert left <= 65 <= right and top <= 31 <= bottom and right - left < 40


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("covered", lambda frame: 0 * frame),
        ("covered", lambda frame: np.random.default_rng(frame.sum()).normal(90, 2, frame.shape)),
        ("blurred", lambda frame: cv2.GaussianBlur(frame, (0, 0), 2)),
        ("moved", lambda frame: np.roll(frame, 9, axis=1)),
        ("moved", lambda frame: frame[::-1, ::-1].copy()),
    ],
)
def test_a_fault_of_the_camera_is_an_event_of_its_own(video_model, kind, change):
    verdicts = video_model.predict(changed(change))
    event = list(cman_jax.events(verdicts))[-1]
    assert event.kind == f"camera {kind}" and event.start_seconds <= 3 and event.end == 59
    assert verdicts[-1].score >= verdicts[-1].terms["camera"] > verdicts[-1].threshold


def test_only_a_picture_that_stays_exactly_the_same_is_frozen(video_model):
    frames = street(7, 40)
    still = np.random.default_rng(0).normal(frames[-1], 1, (80, 96, 128)).clip(0, 255).astype(np.uint8)
    frozen = video_model.predict(np.concatenate([frames[:10], frames[9:10].repeat(80, axis=0)]))
    assert frozen[-1].kind == "camera frozen" and not frozen[50].is_fault
    for alive in (frames.repeat(3, axis=0), still):
        assert not any(verdict.is_fault for verdict in video_model.stream(alive))


def test_exposure_and_a_shadow_raise_no_event(video_model):
    shade = 1 - 0.3 / (1 + np.exp((np.arange(128) - 60) / 4))
    for light in (0.7, 1.2, shade):
        frames = (street(7, 40) * light).clip(0, 255).astype(np.uint8)
        assert not list(cman_jax.events(video_model.stream(frames)))


def test_another_or_a_changing_frame_rate_gives_the_same_event(video_model, tmp_path):
    frames = street(9, 70, RUNNER)
    # The drawn figures are blocks of 4 pixels, which look different three frames apart. Real footage does
    # not, so benchmarks/video.py tries such gaps on that. Here, the rate changes between 10 and 20.
    uneven = np.r_[0:12, 12:40:0.5, 40:70]
    whole = only_event(video_model, frames)
    for event in (
        only_event(video_model, frames[::2], frame_rate=5),
        only_event(video_model, write_video(tmp_path / "half.mkv", frames[::2], rate=5)),
        only_event(video_model, frames.repeat(2, axis=0), frame_rate=20),
        only_event(video_model, [(number / 10, frames[int(number)]) for number in uneven]),
    ):
        assert event[6:8] == pytest.approx(whole[6:8], abs=0.45) and event.kind == "motion"


def test_an_event_is_announced_while_it_goes_on(video_model):
    read = []
    live = (read.append(frame) or frame for frame in street(9, 90, RUNNER))
    [(first, read_by_then), (last, _)] = [
        (x, len(read)) for x in cman_jax.live_events(video_model.stream(live))
    ]
    assert first.ongoing and read_by_then <= first.start + video_model.delay + 3
    assert not last.ongoing and last.start == first.start and last.end_seconds > 4.5


def test_a_zone_can_be_ignored(video_model):
    mask, frames = np.zeros((96, 128), np.uint8), changed(with_bag)
    mask[22:42, 54:78] = 255
    assert not list(cman_jax.events(video_model.stream(frames, ignore_mask=mask)))
    assert only_event(video_model, frames, ignore_mask=mask[::-1, ::-1]).kind == "appearance"
    mask[48:80] = 255
    assert not list(cman_jax.events(video_model.stream(street(9, 70, RUNNER), ignore_mask=mask)))


def test_extend_makes_a_stretch_normal_and_nothing_else(cli, video_run, video_model, tmp_path):
    frames = np.concatenate([street(9, 70, RUNNER), street(9, 120)[70:]])
    frames[70:] = [with_bag(frame) for frame in frames[70:]]
    video, command = write_video(tmp_path / "a.mkv", frames), ("extend", "--model", video_run / "model")
    assert cli(*command, "--data", video, "--start=1.5", "--end=5.5", "--out", tmp_path / "new") == (0, [])
    extended = cman_jax.load(tmp_path / "new")
    assert only_event(extended, video).kind == "appearance" and extended.history[-1].parent == video_model.id
    assert not list(cman_jax.events(extended.extend(video, start=8).stream(video)))
    assert only_event(extended, street(9, 70, RUNNER)[::-1]).kind == "motion"
    [error] = cli(*command, "--data", video, "--start=60", "--out", tmp_path / "typo")[1]
    assert "has no frame from 60 s" in error


def test_the_tables_have_seconds_and_kinds(cli, video_run, tmp_path):
    video, command = (
        write_video(tmp_path / "a.mkv", changed(lambda x: 0 * x)),
        ("predict", "--model", video_run / "model"),
    )
    assert cli(*command, "--out", tmp_path / "out", "--seconds=4", video) == (0, [])
    last, event = rows_in(tmp_path / "out")[-1], rows_in(tmp_path / "out", "events.csv")[-1]
    assert (
        (last["seconds"], last["kind"]) == (event["end_seconds"], event["kind"]) == ("3.9", "camera covered")
    )
    assert cli(*command, "--out", tmp_path / "long", "--min-duration=20", video) == (0, [])
    assert not rows_in(tmp_path / "long", "events.csv")
    assert "frame rate" in cli(*command, "--out", tmp_path / "out", "--frame-rate=0", video)[1][0]


def test_the_report_shows_each_event_and_follows_the_slider(cli, video_run, page, tmp_path):
    frames = np.concatenate([street(9, 100, RUNNER), np.zeros((30, 96, 128), np.uint8)])
    video = write_video(tmp_path / "<b>.mkv", frames)
    assert cli("predict", "--model", video_run / "model", "--out", tmp_path / "out", video) == (0, [])
    page.goto((tmp_path / "out/report.html").as_uri())
    cards = page.locator(".event-card")
    assert cards.count() == len(rows_in(tmp_path / "out", "events.csv")) >= 2
    assert cards.first.inner_text().startswith("Motion 0:0") and "Camera covered" in cards.last.inner_text()
    assert page.locator(".event-card img").count() == 2 * cards.count()
    assert "<b>.mkv" in page.inner_text("h3") and "0:10" in page.text_content(".timeline")
    page.fill("#threshold", "100000")
    page.press("#threshold", "Enter")
    assert cards.count() == 0 and page.inner_text("#event-count").startswith("Events: 0")


def test_the_usual_speed_follows_the_perspective():
    speeds = np.zeros((50, 24, 12))
    speeds[:, 3, 6], speeds[:, 20, 6] = 0.5, 3
    usual = usual_speed(speeds, (24, 12))
    assert usual[[3, 20], 6] == pytest.approx([0.5, 3], rel=0.1)


@pytest.mark.slow
def test_an_event_in_the_training_footage_is_named_and_left_out(caplog, video_model):
    videos = [*(street(seed, 130) for seed in range(4)), street(8, 70, RUNNER)]
    with caplog.at_level(logging.WARNING, "cman_jax"):
        logging.getLogger("cman_jax").addHandler(caplog.handler)
        model = VIDEO.fit(Footage(list(map(Video, videos))), frame_rate=10)
    assert "clearly unlike the rest" in caplog.text
    assert only_event(model, street(9, 70, RUNNER)).end_seconds > 4.5


@pytest.mark.slow
def test_a_saved_mask_is_kept_without_its_path(tmp_path):
    mask = np.zeros((96, 128), np.uint8)
    mask[22:42, 54:78] = 255
    VIDEO.fit([street(0, 200)], frame_rate=10, ignore_mask=save(tmp_path / "zone.png", mask)).save(
        tmp_path / "m"
    )
    model = cman_jax.load(tmp_path / "m")
    assert scores(model, changed(with_bag)) == pytest.approx(scores(model, street(7, 60)), rel=0.1)
    assert "zone.png" not in (tmp_path / "m/model.json").read_text()
