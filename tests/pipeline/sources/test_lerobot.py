"""Pairing rows with frames, and metadata as it is really found."""

import shutil

import av
import numpy as np
import pytest

from testkit import sources
from testkit.commands import build, contents, refused, try_build
from testkit.sources import LEROBOT_CAMERAS, data_file, edit_json, edit_parquet, take, video_file, write_video
from tests.pipeline.checks import assert_holds, shown

HEAD = LEROBOT_CAMERAS[0]
TAKES = [take(8, cameras=1), take(12, 100, cameras=1, text="line\u2028break"), take(6, 200, cameras=1)]
EPISODE_TABLE = "meta/episodes/chunk-000/file-000.parquet"


def frames(numbers):
    return [sources.numbered_frame(number) for number in numbers]


@pytest.fixture
def v2(tmp_path):
    return sources.lerobot_v2(tmp_path / "data", TAKES)


@pytest.fixture
def v3(tmp_path):
    return sources.lerobot_v3(tmp_path / "data", TAKES)


def test_late_episodes_of_a_long_shared_video_get_their_own_frames(tmp_path):
    lengths = np.random.default_rng(0).integers(270, 305, 50)
    starts = np.cumsum([0, *lengths])
    source = sources.lerobot_v3(tmp_path / "data", [take(n, s, 1) for n, s in zip(lengths, starts, strict=False)])
    store = build(source, tmp_path / "store", "--episodes", "37,49", "--stride", 50)
    for episode in store.episodes:
        assert shown(store, episode) == list(range(starts[episode.number], starts[episode.number + 1]))


@pytest.mark.parametrize("count", [11, 6])
def test_a_video_that_ends_early_is_refused_with_both_counts(count, v2, tmp_path):
    write_video(video_file(v2, 1), frames(range(count)))
    message = refused(v2, tmp_path / "store")
    assert f"data/episode1: {video_file(v2, 1)} has {count} frames for {HEAD}, but the episode has 12 rows" in message
    assert not (tmp_path / "store").exists()


def test_a_lost_frame_is_refused_even_if_the_rates_are_labelled_differently(v2, tmp_path):
    write_video(video_file(v2, 1), frames(range(11)), fps=25)
    assert "has 11 frames" in refused(v2, tmp_path / "store")


def test_an_episode_never_borrows_the_next_ones_frames(v3, tmp_path):
    write_video(v3 / f"videos/{HEAD}/chunk-000/file-000.mp4", frames([*range(8), *range(100, 111), *range(200, 206)]))
    message = refused(v3, tmp_path / "store", "--skip-bad-episodes")
    assert "has 25 frames" in message and "puts 26 in it" in message
    times = {"from_timestamp": [0, 8 / 30, 19 / 30], "to_timestamp": [8 / 30, 19 / 30, 25 / 30]}
    edit_parquet(v3 / EPISODE_TABLE, **{f"videos/{HEAD}/{key}": values for key, values in times.items()})
    assert f"has 11 frames for {HEAD}, but the episode has 12 rows" in refused(v3, tmp_path / "store")
    assert_holds(build(v3, tmp_path / "store", "--skip-bad-episodes"), TAKES[::2], views=1)


@pytest.mark.parametrize("dropped", [["from_timestamp", "to_timestamp"], ["to_timestamp"]])
def test_a_shared_video_needs_no_times_if_the_counts_add_up(dropped, v3, tmp_path):
    edit_parquet(v3 / EPISODE_TABLE, **{f"videos/{HEAD}/{key}": None for key in dropped})
    assert_holds(build(v3, tmp_path / "store"), TAKES, views=1)


def test_equal_counts_pair_by_position_whatever_the_clocks_say(v2, tmp_path):
    write_video(video_file(v2, 0), frames(range(8)), fps=5)
    edit_parquet(data_file(v2, 1), timestamp=(np.arange(12) + 1) / 30, frame_index=None)
    edit_parquet(data_file(v2, 2), timestamp=None)
    assert_holds(build(v2, tmp_path / "store"), TAKES, views=1)


@pytest.mark.parametrize(
    ("fps", "count", "clock", "expected"),
    [
        (90, 36, 0, list(range(0, 36, 3))),
        (90, 36, 1.7e9, list(range(0, 36, 3))),
        (90, 37, 1 / 30, list(range(3, 37, 3))),
        (90, 80, 0.2, list(range(18, 54, 3))),
        (10, 4, 0, [0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3, 3]),
    ],
)
def test_different_rates_pair_by_time(fps, count, clock, expected, v2, tmp_path):
    write_video(video_file(v2, 1), frames(range(count)), fps)
    edit_parquet(data_file(v2, 1), timestamp=clock + np.arange(12) / 30)
    store = build(v2, tmp_path / "store")
    assert shown(store, store.episodes[1]) == expected


def test_a_faster_video_that_ends_early_is_refused(v2, tmp_path):
    write_video(video_file(v2, 1), frames(range(20)), fps=90)
    assert "the rows run from 0.00 to 0.37 s, the video 0.21 s" in refused(v2, tmp_path / "store")


def test_episodes_are_looked_up_by_number(tmp_path):
    source = sources.lerobot_v2(tmp_path / "data", TAKES, numbers=[1, 4, 1002])
    store = build(source, tmp_path / "store", "--episodes", "4,1002")
    assert [episode.number for episode in store.episodes] == [4, 1002]
    assert_holds(store, TAKES[1:], views=1)


def test_the_data_outranks_the_metadata(v2, tmp_path):
    def mislead(info):
        info["features"]["action"] |= {"shape": [3], "names": {"motors": ["a", "b", "c"]}}
        del info["features"][HEAD]["dtype"]
        info |= {"chunks_size": 1, "total_episodes": 99, "fps": 7}

    edit_json(v2 / "meta/info.json", mislead)
    sources.write_lines(v2 / "meta/episodes.jsonl", [{"episode_index": n, "length": 999} for n in range(3)])
    order = np.random.default_rng(0).permutation(12)
    shuffled = {"observation.state": TAKES[1].joints[order], "action": TAKES[1].joints[order + 1]}
    edit_parquet(data_file(v2, 1), frame_index=order, timestamp=order / 30, **shuffled)
    output = try_build(v2, tmp_path / "store")
    assert "action is declared with 3 values and has 14" in output and "Frame rate: 30" in output
    assert_holds(build(v2, tmp_path / "store"), TAKES, views=1)


def test_the_task_can_change_within_an_episode_and_other_columns_are_kept(v2, tmp_path):
    matrices = [[[1.0, 2.0], [3.0, row]] for row in range(8)]
    others = {"note": ["a"] * 8, "pose": matrices, "ragged": [[1] * n for n in range(8)], "done": [False] * 7 + [True]}
    edit_parquet(data_file(v2, 0), task_index=[0] * 5 + [1] * 3, cloud=np.zeros((8, 3000)), **others)
    store = build(v2, tmp_path / "store", "--episodes", 0)
    assert [store.sample("data/episode0", t).instruction for t in (4, 5)] == [TAKES[0].text, TAKES[1].text]
    assert store.index.signals(["pose", "done"])[7].tolist() == [1, 2, 3, 7, 1]
    assert store.index.texts("note")[1] == ["a"]
    assert not {"ragged", "cloud"} & store.robot.signals.keys()


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n \n" + text.replace("\n", "\n\n") + "\n\t\n",
        lambda text: text.rstrip(),
    ],
    ids=["bom", "crlf", "blank-lines", "no-last-newline"],
)
@pytest.mark.parametrize("write", [sources.lerobot_v2, sources.robotwin_classic])
def test_metadata_as_editors_save_it_gives_the_same_store(write, resave, tmp_path):
    source = write(tmp_path / "data", TAKES)
    build(source, tmp_path / "clean")
    for path in source.rglob("*.json*"):
        path.write_bytes(resave(path.read_bytes().decode()).encode())
    build(source, tmp_path / "resaved")
    assert contents(tmp_path / "resaved") == contents(tmp_path / "clean")


@pytest.mark.parametrize(
    ("name", "line", "text"),
    [
        ("tasks.jsonl", 2, b'{"task_index": 1, "task": "cut'),
        ("tasks.jsonl", 2, b'{"task": "no number"}'),
        ("tasks.jsonl", 2, b'{"task_index": 1, "task": "caf\xe9"}'),
        ("episodes.jsonl", 3, b"[1, 2]"),
        ("info.json", 4, b'"fps" 30,'),
    ],
)
def test_malformed_metadata_is_named_by_file_and_line(name, line, text, v2, tmp_path):
    path = v2 / "meta" / name
    lines = path.read_bytes().split(b"\n")
    path.write_bytes(b"\n".join([*lines[: line - 1], text, *lines[line:]]))
    assert f"{path}, line {line}:" in refused(v2, tmp_path / "store")


def test_a_path_template_cannot_leave_the_dataset(v2, tmp_path):
    shutil.move(v2 / "videos", tmp_path / "videos")
    edit_json(v2 / "meta/info.json", lambda info: info.update(video_path="../" + info["video_path"]))
    assert "outside the dataset" in refused(v2, tmp_path / "store")


@pytest.mark.parametrize(("space", "full_range"), [("ITU709", False), ("ITU709", True), ("ITU601", True)])
def test_a_videos_own_colour_matrix_and_range_are_followed(space, full_range, v2, tmp_path):
    red, green, blue = 200, 60, 30
    kr, kb = (0.2126, 0.0722) if space == "ITU709" else (0.299, 0.114)
    luma = kr * red + (1 - kr - kb) * green + kb * blue
    chroma = np.array([(blue - luma) / (2 - 2 * kb), (red - luma) / (2 - 2 * kr)])
    planes = [luma, *(128 + chroma)] if full_range else [16 + luma * 219 / 255, *(128 + chroma * 224 / 255)]
    picture = np.rint(planes).astype(np.uint8)[:, None, None] * np.ones((3, 48, 64), np.uint8)
    with av.open(str(video_file(v2, 0)), "w") as file:
        stream = file.add_stream("libx264", 30, {"qp": "0"}, width=64, height=48, pix_fmt="yuv444p")
        stream.codec_context.colorspace = 1 if space == "ITU709" else 6
        stream.codec_context.color_range = 2 if full_range else 1
        for _ in range(8):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "yuv444p")))
        file.mux(stream.encode())
    image = build(v2, tmp_path / "store").sample("data/episode0", 3).images[0]
    assert np.abs(image[:, 20, 20].numpy() - np.array([red, green, blue])).max() <= 2


@pytest.mark.parametrize(
    ("cameras", "views"),
    [
        (["wrist", "桌面 cam.2"], {"wrist": 0, "桌面_cam_2": 1}),
        (["side", "wrist_right", "Head_RGB"], {"head": 2, "right_wrist": 1, "side": 0}),
    ],
)
def test_cameras_with_other_names_keep_them(cameras, views, tmp_path):
    keys = [f"observation.images.{name}" for name in cameras]
    store = build(sources.lerobot_v2(tmp_path / "data", [take(2)], cameras=keys), tmp_path / "store")
    images = store.sample("data/episode0", 0).images
    assert list(zip(store.views, map(sources.band_colour, images), strict=True)) == list(views.items())


def test_an_ambiguous_mapping_lists_what_was_found_and_the_flag(tmp_path):
    keys = [f"observation.images.{name}" for name in "abcd"]
    one = take(3, cameras=4)
    source = sources.lerobot_v2(tmp_path / "data", [one, one], cameras=keys)
    message = refused(source, tmp_path / "store")
    assert message.count(", ".join(keys)) == 1 and "--camera a=observation.images.a" in message

    for number in (0, 1):
        parts = {"action.arm": one.joints[1:, :6], "action.hand": one.joints[1:, 6]}
        edit_parquet(data_file(source, number), action=None, **parts)
    cameras = ["--camera", "left_wrist=c", "--camera", "head=observation.images.b"]
    message = refused(source, tmp_path / "store", *cameras)
    assert "--action KEY,KEY" in message and "action.arm (6), action.hand (1)" in message
    sample = build(source, tmp_path / "store", *cameras, "--action", "action.hand,action.arm").sample(
        "data/episode0", 0
    )
    assert list(map(sources.band_colour, sample.images)) == [1, 2]
    assert np.array_equal(sample.actions[0], one.joints[1, [6, 0, 1, 2, 3, 4, 5]])


def test_a_stale_copy_of_a_data_file_does_not_double_an_episode(tmp_path):
    source = sources.lerobot_v3(tmp_path / "data", TAKES, codec=None)
    shutil.copy(source / "data/chunk-000/file-001.parquet", source / "data/chunk-000/file-002.parquet")
    assert "file-002.parquet both hold this episode's rows" in refused(source, tmp_path / "store")


def test_blank_text_and_a_column_whose_type_varies(v2, tmp_path):
    sources.write_lines(v2 / "meta/tasks.jsonl", [{"task_index": 0, "task": " "}, {"task_index": 1, "task": None}])
    clock = [1_700_000_000_123_456_789 + row for row in range(12)]
    for number, values in enumerate((clock[:8], [None, *clock[1:]], clock[:6])):
        edit_parquet(data_file(v2, number), clock=values)
    assert "rows with no instruction are given" in try_build(v2, tmp_path / "store")
    assert build(v2, tmp_path / "store").sample("data/episode1", 0).instruction == TAKES[1].text
