"""Files, arrays and tables that could be taken for something else give the right value, or a refusal."""

import shutil

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from testkit import sources
from testkit.commands import build, refused, try_build
from testkit.sources import data_file, edit_json, edit_parquet, take, video_file, write_lines, write_parquet
from tests.pipeline.checks import assert_holds

HEAD = sources.LEROBOT_CAMERAS[0]
TAKES = [take(6, 10 * number, cameras=1) for number in range(3)]
TABLE = "meta/episodes/chunk-000/file-000.parquet"


@pytest.fixture
def v2(tmp_path):
    return sources.lerobot_v2(tmp_path / "data", TAKES)


@pytest.fixture
def v3(tmp_path):
    return sources.lerobot_v3(tmp_path / "data", TAKES)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "store"


def texts(source, out, key, episode=0):
    store = build(source, out, "--instruction", key)
    return [store.sample(f"data/episode{episode}", row).instruction for row in (0, 5)]


def aloha(folder, **arrays):
    one = TAKES[0]
    with h5py.File(folder / "episode_0.hdf5", "w") as file:
        file.update({"observations/qpos": one.joints[:-1], "action": one.joints[1:]})
        file.update({"observations/images/top": one.images[:-1, 0], **arrays})
    return folder / "episode_0.hdf5"


@pytest.mark.parametrize("rewritten", [False, True])
@pytest.mark.parametrize("video_removed", [False, True])
def test_data_files_that_were_renumbered_without_their_videos_are_refused(rewritten, video_removed, v2, out):
    data_file(v2, 2).replace(data_file(v2, 1))
    write_lines(v2 / "meta/episodes.jsonl", [{"episode_index": 0}, {"episode_index": 1}])
    if rewritten:
        edit_parquet(data_file(v2, 1), episode_index=[1] * 6)
    if video_removed:
        video_file(v2, 1).unlink()
    assert "renumbered" in (message := refused(v2, out, "--skip-bad-episodes")) and str(video_file(v2, 2)) in message
    video_file(v2, 2).replace(video_file(v2, 1))
    assert_holds(build(v2, out), TAKES[::2], views=1)


def test_a_video_that_is_only_left_over_is_asked_about(v2, out):
    shutil.copy(video_file(v2, 0), video_file(v2, 7))
    assert "--removed-episodes drop" in refused(v2, out)
    assert_holds(build(v2, out, "--removed-episodes", "drop"), TAKES, views=1)


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_one_video_serves_no_two_episodes(link, v2, out):
    video_file(v2, 2).unlink()
    getattr(video_file(v2, 2), link)(video_file(v2, 1))
    assert "to this episode and to episode1" in refused(v2, out)
    assert_holds(build(v2, out, "--skip-bad-episodes"), TAKES[:1], views=1)


@pytest.mark.parametrize("write", [sources.lerobot_v2, sources.lerobot_v3])
def test_images_with_fewer_rows_than_are_listed_are_asked_about(write, out, tmp_path):
    source = write(tmp_path / "data", TAKES, codec=None)
    last = max(source.glob("data/*/*.parquet"))
    pq.write_table(pq.read_table(last)[:4], last)
    assert "episode2, with fewer rows than its metadata lists" in refused(source, out)
    assert_holds(build(source, out, "--removed-episodes", "drop"), TAKES[:2], views=1)
    assert [episode.length for episode in build(source, out, "--removed-episodes", "keep").episodes] == [6, 6, 4]


def test_rival_texts_in_a_table_are_refused_only_as_the_instruction(v2, out):
    write_parquet(v2 / "meta/subtasks.parquet", {"subtask_index": [0, 0], "subtask": ["open", "close"]})
    for number in range(3):
        edit_parquet(data_file(v2, number), subtask_index=[0] * 6)
    assert "gives subtask_index 0 several texts" in refused(v2, out, "--instruction", "subtask")
    assert "subtask" not in build(v2, out).manifest.texts


@pytest.mark.parametrize(
    ("name", "rows", "column", "key"),
    [
        ("subtasks", [{"subtask_index": n, "by": "human", "subtask": t} for n, t in enumerate("ab")], "", "subtask"),
        ("subtasks", [{"subtask_index": n, "by": "human", "text": t} for n, t in enumerate("ab")], "", "subtask"),
        ("subtasks", [{"subtask_index": n, "by": "human", "en": t} for n, t in enumerate("ab")], "", "subtask.en"),
        (
            "subtasks",
            [{"episode_index": n // 2, "subtask_index": n % 2, "subtask": t} for n, t in enumerate("xyabzw")],
            "",
            "subtask",
        ),
        (
            "tasks_high_level",
            [{"task_index": n, "task": t} for n, t in enumerate("ab")],
            *["task_index_high_level"] * 2,
        ),
    ],
)
def test_a_table_gives_the_text_of_the_right_field_and_row(name, rows, column, key, v2, out):
    write_lines(v2 / f"meta/{name}.jsonl", rows)
    for number in range(3):
        edit_parquet(data_file(v2, number), **{column or "subtask_index": [0] * 3 + [1] * 3})
    if "." in key:
        assert key in refused(v2, out, "--instruction", "subtask")
    assert texts(v2, out, key, episode=1) == ["a", "b"]


def test_timed_texts_may_give_their_times_as_strings_or_not_at_all(v2, out):
    def annotate(late):
        timed = [{"style": "subtask", "content": text, "timestamp": at} for text, at in (("b", late), ("a", None))]
        for number in range(3):
            edit_parquet(data_file(v2, number), language_persistent=[timed] * 6)

    annotate("soon")
    assert "'soon' is not a number" in refused(v2, out, "--instruction", "subtask")
    annotate("0.1")
    assert texts(v2, out, "subtask") == ["a", "b"]


def test_a_style_with_no_sound_timestamp_is_left_out(v2, out):
    timed = [{"style": "subtask", "content": "a", "timestamp": "soon"}]
    for number in range(3):
        edit_parquet(data_file(v2, number), language_persistent=[timed] * 6)
    assert "'soon' is not a number" in refused(v2, out, "--instruction", "subtask")
    assert len(build(v2, out).episodes) == 3


@pytest.mark.parametrize(
    "splits",
    [
        {"train": "0:2", "testing": "2:3"},
        {"holdout": "2:"},
        {"train": "0:2", "new_objects": "2:3"},
        {"train": [0, 1], "test": [2]},
        [{"name": "train", "episodes": "0:2"}, {"name": "val", "episodes": [2]}],
    ],
)
def test_a_split_is_held_out_in_any_spelling(splits, v2, out):
    edit_json(v2 / "meta/info.json", lambda info: info.update(splits=splits))
    assert [episode.held_out for episode in build(v2, out).episodes] == [False, False, True]


@pytest.mark.parametrize("wrap", [str, lambda cell: [cell]])
def test_the_episode_tables_numbers_may_be_strings_or_lists_of_one(wrap, v3, out):
    columns = pq.read_table(v3 / TABLE).to_pydict()
    write_parquet(v3 / TABLE, {key: list(map(wrap, cells)) for key, cells in columns.items() if key != "tasks"})
    assert_holds(build(v3, out), TAKES, views=1)
    edit_parquet(v3 / TABLE, **{f"videos/{HEAD}/from_timestamp": [[0, 1]] * 3})
    assert f"has a faulty videos/{HEAD}/from_timestamp" in refused(v3, out)


def test_a_missing_time_and_a_listed_episode_index_are_no_obstacle(v3, out):
    edit_parquet(v3 / TABLE, **{f"videos/{HEAD}/to_timestamp": [0.2, 0.4, np.nan]})
    for path in v3.glob("data/*/*.parquet"):
        edit_parquet(path, episode_index=pq.read_table(path)["episode_index"].to_numpy()[:, None])
    assert_holds(build(v3, out), TAKES, views=1)


@pytest.mark.parametrize("empty", [None, [], [np.nan] * 14])
def test_an_empty_last_action_ends_the_episode_under_any_usual_name(empty, out, tmp_path):
    one = TAKES[0]
    source = sources.lerobot_v2(tmp_path / "data", [one])
    edit_parquet(data_file(source, 0), action=None, actions=pa.array([*one.joints[1:-1].tolist(), empty]))
    assert_holds(build(source, out), [sources.Take(one.images[:-1], one.joints[:-1])], views=1)


MEASUREMENTS = {"camera_intrinsics": (3, 3), "tactile": (16, 16, 3), "top_depth": (48, 64)}


@pytest.mark.parametrize("where", ["parquet", "hdf5", "zarr"])
def test_measurements_are_no_views(where, out, tmp_path):
    arrays = {key: np.ones((6, *shape), np.float32) for key, shape in MEASUREMENTS.items()}
    if where == "parquet":
        source = sources.lerobot_v2(tmp_path / "data", TAKES[:1])
        edit_parquet(data_file(source, 0), **{f"observation.images.{k}": a.tolist() for k, a in arrays.items()})
        declared = {f"observation.images.{k}": {"dtype": "float32", "shape": s} for k, s in MEASUREMENTS.items()}
        edit_json(source / "meta/info.json", lambda info: info["features"].update(declared))
    elif where == "hdf5":
        source = aloha(tmp_path, **{f"observations/images/{key}": array for key, array in arrays.items()})
    else:
        source = sources.robotwin_zarr(tmp_path / "data.zarr", TAKES[:1])
        for key, array in arrays.items():
            zarr.open_group(source).create_array(f"data/{key}", data=array)
    assert_holds(build(source, out), TAKES[:1], views=1)


def test_an_undeclared_camera_and_a_finger_are_announced_and_can_be_chosen(v2, out):
    for number, one in enumerate(TAKES):
        shutil.copytree(video_file(v2, 0).parent, video_file(v2, 0, "side").parent, dirs_exist_ok=True)
        edit_parquet(data_file(v2, number), **{"action.index_finger": one.joints[1:, 0]})
    output = try_build(v2, out, "--dry-run")
    assert "--camera chooses others: side\n" in output and "--action chooses others: action.index_finger\n" in output
    store = build(v2, out, "--camera", "head=side", "--action", "action.index_finger")
    assert store.robot.signals["action.index_finger"][0].kind == "position"


def test_no_hdf5_column_is_lost_to_its_length_or_its_type(out, tmp_path):
    closed = np.arange(6) > 2
    source = aloha(tmp_path, base_action=np.ones((7, 2)), gripper_action=closed, mode=np.arange(6, dtype=np.uint8))
    assert "base_action of" in (message := refused(source, out)) and "has 7 rows" in message
    assert "--action chooses others: gripper_action, base_action" in try_build(source, out, "--action", "action")
    store = build(source, out, "--action", "gripper_action,mode")
    assert store.sample(store.episodes[0].name, 2).actions[:2].tolist() == [[0, 2], [1, 3]]


def test_metadata_as_other_systems_save_it_says_the_same(out, tmp_path):
    source = sources.lerobot_v2(tmp_path / "data", [take(6, cameras=1, text="cafe\u0301 cup")])
    write_lines(source / "meta/tasks.jsonl", [{"task_index": "0", "task": "caf\xe9 cup\0"}])
    edit_json(source / "meta/info.json", lambda info: info.update(fps="N/A"))
    assert "has the fps 'N/A'" in refused(source, out)
    edit_json(source / "meta/info.json", lambda info: info.update(fps=np.nan))
    assert texts(source, out, "task") == ["caf\xe9 cup"] * 2
    assert build(source, out.with_name("unasked")).manifest.rates == [30]
