import json
import tracemalloc
from itertools import cycle, islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cman_jax
from anomaly_jax.config import load_config
from anomaly_jax.data.feature_store import FeatureStore
from anomaly_jax.data.tiling import InputSpec
from anomaly_jax.data.video.footage_stats import Segment
from anomaly_jax.data.video.frames import read_frames
from cman_jax.video.clips import Clips, foregrounds
from cman_jax.video.motion import Motion
from cman_jax.video.sampling import draw
from cman_jax.video.segments import split, thinned
from cman_jax.video.windows import Window
from tests.support import RUNNER, VIDEO, metrics_in, rows_in, save, scores, steps_of, street, write_video

CLIPS = {
    "clips": {"frame": (24, 32), "length": 8, "stride": 2, "sample_length": 4, "patch": 8, "patch_stride": 8},
    "autoencoder": {"down": ((4, 2, 2),), "up": ((4, 2, 2),), "code": 4},
    "estimator.channels": (2,),
    "memory.slots": 16,
    "samples": 512,
    "batch_size": 32,
    "num_epochs": 4,
}


@pytest.fixture(scope="module")
def clips(footage):
    return cman_jax.fit(footage, config="cman_ped2", **CLIPS)


@pytest.fixture(scope="module", params=["video_model", "clips"])
def model(request):
    return request.getfixturevalue(request.param)


def test_a_run_measures_frames_and_plots_them(video_run):
    mean = metrics_in(video_run)["mean"]
    assert mean["frame_auroc"] > 0.95 and mean["recall"] > 0.9 and "per_video_scaled_auroc" in mean
    assert '"labelled":[[20,50]]' in (video_run / "report.html").read_text()


def test_the_event_says_when_and_where(video_model):
    event = max(cman_jax.events(video_model.stream(street(9, 70, RUNNER))), key=lambda event: event.score)
    assert abs(event.start - 20) <= video_model.delay and abs(event.end - 49) <= video_model.delay
    left, top, right, bottom = event.box
    assert left <= 16 + 3 * (event.peak - 20) <= right and top <= 64 <= bottom and right - left < 80


def test_normal_footage_stays_quiet(video_model):
    assert np.mean([verdict.anomalous for verdict in video_model.predict(street(7, 130))]) < 0.15


def test_a_verdict_comes_within_the_delay_and_ignores_later_frames(model):
    frames, read = street(5, 60), []
    live = (read.append(frame) or frame for frame in frames)
    lags, whole = zip(*((len(read) - 1 - v.frame, v.score) for v in model.stream(live)), strict=True)
    assert max(lags) == model.delay and len(whole) == 60
    assert scores(model, frames[:30])[: 30 - model.delay] == list(whole[: 30 - model.delay])


@pytest.mark.parametrize("length", [1, 2, 4, 5, 9])
def test_a_short_video_of_another_size_has_a_score_for_each_frame(model, length):
    verdicts = model.predict(street(0, length)[:, :75, :101])
    assert [verdict.frame for verdict in verdicts] == list(range(length))
    assert verdicts[-1].anomaly_map.shape == (75, 101)


def test_frames_a_lossless_file_and_a_saved_model_agree(model, tmp_path):
    frames = street(6, 12)
    for number, frame in enumerate(frames):
        save(tmp_path / f"frames/{number}.tif", frame)
    model.save(tmp_path / "model")
    sources = [tmp_path / "frames", write_video(tmp_path / "a.mkv", frames)]
    assert scores(cman_jax.load(tmp_path / "model"), sources) == 2 * scores(model, frames)


def test_memory_does_not_grow_with_the_video(video_model):
    tracemalloc.start()
    verdicts = video_model.stream(cycle(street(0, 20)))
    held = [sum(1 for _ in islice(verdicts, 250)) and tracemalloc.get_traced_memory()[0] for _ in range(2)]
    tracemalloc.stop()
    assert held[1] - held[0] < 150_000


def test_a_list_of_verdicts_holds_no_frames(video_model):
    frames = [frame.repeat(8, 0).repeat(8, 1) for frame in street(0, 40)]
    video_model.predict(frames[:2])
    tracemalloc.start()
    verdicts = video_model.predict(frame.copy() for frame in frames)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(verdicts) == 40 and held < 5 * frames[0].nbytes


def test_predict_writes_frames_events_and_overlays(cli, video_run, footage, tmp_path):
    (tmp_path / "empty.mp4").touch()
    videos = tmp_path / "empty.mp4", footage / "test"
    status, errors = cli("predict", "--model", video_run / "model", "--out", tmp_path, "--overlay", *videos)
    assert status == 1 and len(errors) == 1 and "empty.mp4" in errors[0]
    rows = rows_in(tmp_path)
    assert [int(row["frame"]) for row in rows] == list(range(70))
    assert all(
        (row["anomalous"] == "true") == (float(row["score"]) > float(row["threshold"])) for row in rows
    )
    event = max(rows_in(tmp_path, "events.csv"), key=lambda row: float(row["score"]))
    assert int(event["peak"]) in RUNNER and len(json.loads(event["box"])) == 4
    [overlay] = (tmp_path / "overlays").iterdir()
    red, green, _ = list(read_frames(overlay))[35][1, 64].tolist()
    assert red > green + 100


def test_evaluate_names_labels_that_do_not_fit(cli, video_run, tmp_path):
    write_video(tmp_path / "a.mkv", street(0, 20))
    np.save(tmp_path / "a.npy", np.zeros(19))
    status, [error] = cli(
        "evaluate", "--model", video_run / "model", "--data", tmp_path, "--out", tmp_path / "o"
    )
    assert status == 1 and "a.mkv: has 20 frames but 19 labels" in error


def test_a_threshold_can_be_fitted_to_labels(video_model, footage):
    verdicts = video_model.calibrate(threshold=1e6).calibrate(data=footage).predict(footage / "test/run.mkv")
    assert np.mean([verdict.anomalous == (verdict.frame in RUNNER) for verdict in verdicts]) > 0.85


def test_too_little_footage_is_refused():
    with pytest.raises(cman_jax.UserError, match="at least 32 normal frames"):
        cman_jax.fit([street(0, 20)], config="cman_video", **VIDEO.changes)


def test_in_a_still_scene_any_motion_is_an_event():
    still = street(0, 1).repeat(120, axis=0)
    model = cman_jax.fit(still, config="cman_video", **VIDEO.changes)
    assert max(verdict.score / verdict.threshold for verdict in model.predict(still[:20])) < 0.9
    assert all(verdict.anomalous for verdict in model.predict(street(0, 20)))


def test_loose_frames_are_never_taken_for_videos(video_model, tmp_path):
    frames = street(0, 9)[..., None].repeat(3, axis=-1)
    assert (
        scores(video_model, list(frames)) == scores(video_model, iter(frames)) == scores(video_model, frames)
    )
    assert len(video_model.predict(frames[0])) == 1
    with pytest.raises(cman_jax.UserError, match="pass the folder"):
        video_model.predict([save(tmp_path / "1.png", frames[0])])


def test_ped2_cuts_a_clip_into_two_halves_of_345_patches():
    frames = np.random.default_rng(0).integers(0, 256, (17, 256, 384, 1), np.uint8)
    first, second = Clips(load_config("cman_ped2"), InputSpec(256, 384, 1))(steps_of(frames))
    assert (first.span, second.span, second.samples.shape) == (range(16), range(1, 17), (690, 8, 32, 32, 1))
    np.testing.assert_allclose(second.samples[345 + 23 + 2], frames[9:, 16:48, 32:64] / 255, atol=1e-3)
    assert second.cells[345 + 23 + 2] == 23 + 2


def test_the_foreground_is_what_differs_from_the_background():
    frames = np.full((40, 40, 40, 3), 0.25, np.float32)
    frames[-1, 18:22, 18:22] = 1
    *_, still, last = foregrounds(frames)
    assert not still.any() and np.array_equal(last[13:27, 13:27], frames[-1, 13:27, 13:27])
    assert np.count_nonzero(last[..., 0]) == 14 * 14


@given(st.lists(st.integers(8, 2000), min_size=1, max_size=6).filter(lambda lengths: sum(lengths) >= 32))
def test_every_frame_is_either_learnt_or_kept_back(lengths):
    parts, held = split([Segment(index, 0, length) for index, length in enumerate(lengths)], 0.25)
    frames = [(part.video, frame) for part in parts for frame in range(part.start, part.stop)]
    assert held.any() and not held.all() and len(set(frames)) == len(frames) == sum(lengths)


def test_long_footage_is_thinned_evenly():
    parts = thinned([Segment(0, 0, 10_000), Segment(1, 0, 10_000)], 2000, frames_per_step=1)
    assert [part.video for part in parts] == [0] * 10 + [1] * 10 and {part.length for part in parts} == {100}


def test_samples_are_drawn_by_their_interest():
    window = Window(range(1), np.array([[0.0], [1.0]]), np.arange(2), np.array([1.0, 9.0]))
    with FeatureStore(300) as store:
        assert draw([window] * 5000, store, seed=0) == 300
        assert store.read(range(300))[0].mean() == pytest.approx(0.9, abs=0.05)


def test_a_plain_object_has_motion():
    def speed(step):
        frames = np.full((5, 96, 128, 1), 40, np.uint8)
        for t, frame in enumerate(frames):
            frame[30:50, 20 + step * t : 40 + step * t] = 220
        [window] = Motion(load_config("cman_video"), InputSpec(96, 128, 8))(steps_of(frames))
        return window.interest.max()

    assert 10 * speed(0) < speed(1) < speed(3) / 2


def test_a_stray_video_does_not_turn_images_into_frames(cli, tmp_path):
    write_video(tmp_path / "tour.mkv", street(0, 2))
    for number in range(2):
        save(tmp_path / f"gear/{number}.png")
    assert "both images and videos" in cli("--data", tmp_path, "--workdir", tmp_path / "run")[1][0]


def test_predict_never_reads_its_overlays_and_a_typo_keeps_them(cli, video_run, tmp_path):
    write_video(tmp_path / "a.mkv", street(0, 6))
    command = "predict", "--model", video_run / "model", "--out", tmp_path / "out", "--overlay"
    assert cli(*command, tmp_path) == cli(*command, tmp_path) == (0, [])
    assert cli(*command, tmp_path / "typo.mkv")[0] == 1
    assert len(rows_in(tmp_path / "out")) == 6
    assert [path.name for path in (tmp_path / "out/overlays").iterdir()] == ["1-a.mp4"]
