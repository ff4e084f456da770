import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anomaly_jax.data.video.footage import Video, read_footage
from anomaly_jax.data.video.footage_stats import footage_stats, read_segments
from anomaly_jax.data.video.frames import read_frames
from anomaly_jax.data.video.labels import read_labels
from anomaly_jax.data.video.timed import read_timed
from anomaly_jax.errors import UnreadableImage, UserError
from anomaly_jax.models.events import FramePrediction, events
from anomaly_jax.report.timeline import Timeline
from anomaly_jax.system.extras import import_extra
from tests.support import save, street, write_video

SCRIPT = """TestVideoFile = {};
TestVideoFile{end+1}.gt_frame = [2:3];
TestVideoFile{end+1}.gt_frame = [1:1, 3:4];
"""


def write_frames(folder, count=4, suffix="tif"):
    for number in range(1, count + 1):
        save(folder / f"{number}.{suffix}", np.full((4, 4), number, np.uint8))
    return folder


def names(videos):
    return [video.source.name for video in videos]


def test_frames_come_in_numeric_order(tmp_path):
    (write_frames(tmp_path, 11) / "Thumbs.db").touch()
    assert [frame[0, 0, 0] for frame in read_frames(tmp_path)] == list(range(1, 12))


def test_a_phones_rotation_is_applied(tmp_path):
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("h264", 10, width=32, height=16)
        stream.set_display_rotation(90)
        picture = np.zeros((16, 32), np.uint8)
        picture[:, 16:] = 255
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(picture, "gray")), *stream.encode()])
    [frame] = read_frames(tmp_path / "a.mp4")
    assert frame.shape == (32, 16, 3) and frame[:12].min() > 200 and frame[20:].max() < 50


@pytest.mark.parametrize("kept", [0, 0.6])
@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.avi", {}), ("a.mkv", {})],
)
def test_a_cut_off_file_is_named(tmp_path, name, options, kept):
    path = write_video(tmp_path / name, street(0, 40), "mpeg4", "yuv420p", **options)
    assert len(list(read_frames(path))) == 40
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(UnreadableImage, match=name):
        list(read_frames(path))


def test_a_missing_extra_is_named():
    with pytest.raises(UserError, match=r"\[video\]"):
        import_extra("no_such_module", "video")


@pytest.mark.parametrize(
    "text",
    [
        SCRIPT,
        "\ufeff" + SCRIPT.replace("\n", "\r\n"),
        SCRIPT.replace("\n", "\r"),
        "% gt_frame = [1:2]\n" + SCRIPT,
    ],
)
def test_the_layout_of_ucsd(tmp_path, text):
    for name in ("Train/Train001", "Test/Test001", "Test/Test002", "Test/Test001_gt"):
        write_frames(tmp_path / "UCSDped2" / name)
    (tmp_path / "UCSDped2/Test/UCSDped2.m").write_bytes(text.encode())
    footage = read_footage(tmp_path)
    assert names(footage.train) == ["Train001"] and names(footage.test) == ["Test001", "Test002"]
    assert [video.labels.tolist() for video in footage.test] == [[0, 1, 1, 0], [1, 0, 1, 1]]


@given(st.text("0123456789:, -x]", max_size=12))
def test_any_script_gives_labels_or_a_message(tmp_path_factory, spans):
    root = tmp_path_factory.mktemp("ucsd")
    (root / "UCSDped2.m").write_text(f"gt_frame = [{spans}];")
    try:
        assert len(read_labels(write_frames(root / "Test001"))) == 4
    except UserError as error:
        assert "UCSDped2.m" in str(error)


def test_the_layout_of_shanghaitech(tmp_path):
    write_video(tmp_path / "training/videos/01_001.avi", street(0, 3))
    write_frames(tmp_path / "testing/frames/01_0014", suffix="jpg")
    (tmp_path / "testing/test_frame_mask").mkdir()
    np.save(tmp_path / "testing/test_frame_mask/01_0014.npy", [0, 0, 1, 0])
    footage = read_footage(tmp_path)
    assert names(footage.train) == ["01_001.avi"] and footage.test[0].labels.tolist() == [0, 0, 1, 0]


def test_defects_and_tests_are_never_trained_on(tmp_path):
    for name in ("good/a.MKV", "bad/b.mkv", "test/good/c.mkv", "test/d.mkv"):
        write_video(tmp_path / name, street(0, 2))
    save(tmp_path / "good/preview.jpg")
    footage = read_footage(tmp_path)
    assert (names(footage.train), names(footage.test)) == (["a.MKV"], ["c.mkv"])
    with pytest.raises(UserError, match="does not hold normal"):
        read_footage(tmp_path / "bad")


def test_only_the_normal_frames_of_distinct_videos_are_learnt(tmp_path):
    frames = np.arange(6, dtype=np.uint8).repeat(4).reshape(6, 2, 2, 1)
    segments = footage_stats(
        [Video(frames, np.array([0, 0, 1, 0, 0, 1], bool)), Video(frames.copy())]
    ).segments
    assert [[frame.pixels[0, 0, 0] for frame in part] for part in read_segments(segments)] == [[0, 1], [3, 4]]
    with pytest.raises(UserError, match="6 frames but 5 labels"):
        footage_stats([Video(frames, np.zeros(5, bool))])


def verdicts(path, text):
    """Two frames a second. A digit is a score, and "c" is a covered camera."""
    for frame, letter in enumerate(text):
        score, kind = (9, "camera covered") if letter == "c" else (float(letter), "motion")
        yield FramePrediction(
            score, 1, 1, "a", (2, 2), np.diag([0, score]), path, frame=frame, seconds=frame / 2, kind=kind
        )


def test_events_bridge_short_pauses_and_end_with_their_video():
    found = events([*verdicts("a", "0200003000004"), *verdicts("b", "50")], min_seconds=0)
    assert [event[:5] for event in found] == [("a", 1, 6, 6, 3), ("a", 12, 12, 12, 4), ("b", 0, 0, 0, 5)]


def test_events_have_a_shortest_duration_and_faults_stand_apart():
    found = events(verdicts("a", "0200000023ccc"), min_seconds=1)
    assert [event[6:9] for event in found] == [(4, 4.5, "motion"), (5, 6, "camera covered")]


@pytest.mark.parametrize(
    ("name", "codec", "pixels"),
    [
        ("a.mp4", "h264", "yuv420p"),
        ("a.avi", "h264", "yuv420p"),
        ("a.h264", "h264", "yuv420p"),
        ("a.mkv", "ffv1", "gray"),
    ],
)
def test_frames_have_their_times(tmp_path, name, codec, pixels):
    path = write_video(tmp_path / name, street(0, 12), codec, pixels, rate=8)
    assert [frame.seconds for frame in read_timed(path, usual_rate=25)] == pytest.approx(np.arange(12) / 8)
    assert footage_stats([Video(path)]).frame_rate == 8


def test_pictures_in_a_row_have_no_rate_of_their_own(tmp_path):
    path = write_video(tmp_path / "a.mjpeg", street(0, 3), "mjpeg", "yuvj420p")
    assert [frame.seconds for frame in read_timed(path, usual_rate=2)] == [0, 0.5, 1]
    assert footage_stats([Video(path)]).frame_rate is None


def test_a_long_timeline_stays_small_and_keeps_a_single_alarm():
    timeline = Timeline("a", threshold=2)
    for frame in range(90_000):
        timeline.add(9 if frame == 50_001 else 1, frame / 25)
    plot = timeline.plot()
    assert len(plot["peaks"]) <= 1000 and np.argmax(plot["peaks"]) == 50_001 // plot["span"]
    assert plot["times"][:-1] == [plot["span"] * index / 25 for index in range(len(plot["peaks"]))]


@pytest.mark.parametrize(
    ("name", "written", "codec", "pixels"),
    [
        ("a.264", "b.h264", "h264", "yuv420p"),
        ("a.h265", "b.hevc", "hevc", "yuv420p"),
        ("a.mjpg", "b.mjpeg", "mjpeg", "yuvj420p"),
        ("a.dav", "b.h264", "h264", "yuv420p"),
    ],
)
def test_a_recorders_raw_stream_is_found_and_read(tmp_path, name, written, codec, pixels):
    write_video(tmp_path / written, street(0, 5), codec, pixels).rename(tmp_path / name)
    [video] = read_footage(tmp_path).train
    assert len(list(read_frames(video.source))) == 5


@pytest.mark.parametrize("codec", ["h264", "mpeg2video"])
def test_joined_segments_are_read_whole_and_damaged_ones_are_named(tmp_path, codec):
    path = tmp_path / "a.ts"
    first, second = (write_video(path, street(0, n), codec, "yuv420p").read_bytes() for n in (21, 20))
    path.write_bytes(first + second + first)
    assert len(list(read_frames(path))) == 62
    middle = len(first) // 376 * 188
    cut, with_a_hole = first + second[:-100], first[:middle] + first[middle + 3 * 188 :]
    for damaged in (cut, with_a_hole, first[: 9 * 188] + second):
        path.write_bytes(damaged)
        with pytest.raises(UnreadableImage, match=r"a\.ts"):
            list(read_frames(path))
