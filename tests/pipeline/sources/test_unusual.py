"""Sound data in unusual forms is built."""

import json

import av
import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr

from testkit import sources
from testkit.commands import build, refused
from testkit.sources import LEROBOT_CAMERAS, data_file, edit_json, edit_parquet, take, video_file, write_video
from tests.pipeline.checks import assert_holds, shown

HEAD, ONE = LEROBOT_CAMERAS[0], take(12, cameras=1)


@pytest.fixture
def v2(tmp_path):
    return sources.lerobot_v2(tmp_path / "data", [ONE])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "store"


def texts(store):
    return [store.sample("data/episode0", row).instruction for row in (0, 5, 11)]


@pytest.mark.parametrize("kept", [range(9), range(3, 10), [0, 1, 2, 6, 7, 8, 11], [4]])
def test_rows_that_were_cut_keep_their_own_frames(kept, v2, out):
    pq.write_table(pq.read_table(data_file(v2, 0)).take(list(kept)), data_file(v2, 0))
    store = build(v2, out)
    assert shown(store, store.episodes[0]) == list(kept)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"timestamp": None, "frame_index": None}, "it has no timestamps"),
        ({"frame_index": np.arange(12) + 3}, "its frame_index and its timestamps disagree"),
        ({"episode_index": [7] * 12}, "its rows say that they are episode 7"),
        ({"timestamp": (np.arange(12) + 0.4) / 30}, "their timestamps do not match"),
    ],
)
def test_a_longer_video_is_refused_unless_the_timestamps_are_sound(columns, cause, v2, out):
    write_video(video_file(v2, 0), map(sources.numbered_frame, range(15)))
    edit_parquet(data_file(v2, 0), **columns)
    assert cause in refused(v2, out)


def test_a_frame_that_the_camera_dropped_moves_no_other(v2, out):
    with av.open(str(video_file(v2, 0)), "w") as file:
        stream = file.add_stream("libx264", 30, {"crf": "15"}, width=64, height=48)
        for number in (0, 1, 2, 3, 5, 6, 7, 8, 9, 10, 11):
            frame = av.VideoFrame.from_ndarray(sources.numbered_frame(number), "rgb24")
            frame.pts = number
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    store = build(v2, out)
    frames = shown(store, store.episodes[0])
    assert frames.pop(4) in (3, 5) and frames == [0, 1, 2, 3, 5, 6, 7, 8, 9, 10, 11]


@pytest.mark.parametrize(
    ("write", "old", "new"),
    [
        (sources.lerobot_v2, ("{episode_chunk", "{episode_index"), ("{chunk_index", "{file_index")),
        (sources.lerobot_v3, ("{chunk_index", "{file_index"), ("{episode_chunk", "{episode_file")),
    ],
)
def test_a_path_template_may_use_either_versions_fields(write, old, new, out, tmp_path):
    info = write(tmp_path / "data", [ONE]) / "meta/info.json"
    info.write_text(info.read_text().replace(old[0], new[0]).replace(old[1], new[1]))
    assert_holds(build(tmp_path / "data", out), [ONE], views=1)


FORMS = {
    "0-1": lambda images: (images / 255).astype(np.float32),
    "0-255": lambda images: images.astype(np.float32),
    "integers, channels first": lambda images: images.astype(np.int64).transpose(0, 3, 1, 2),
    "with alpha": lambda images: np.concatenate([images, images[..., :1]], axis=3),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("where", ["parquet", "hdf5", "zarr"])
def test_images_may_be_plain_numbers(where, form, out, tmp_path):
    images = FORMS[form](ONE.images[:-1, 0])
    if where == "parquet":
        source = sources.lerobot_v2(tmp_path / "data", [ONE], codec=None)
        edit_parquet(data_file(source, 0), **{HEAD: images.tolist()})
        edit_json(source / "meta/info.json", lambda info: info["features"][HEAD].update(dtype=str(images.dtype)))
    elif where == "hdf5":
        with h5py.File(source := tmp_path / "episode_0.hdf5", "w") as file:
            file.update(
                {"observations/qpos": ONE.joints[:-1], "action": ONE.joints[1:], "observations/images/top": images}
            )
    else:
        source = sources.robotwin_zarr(tmp_path / "data.zarr", [ONE])
        zarr.open_group(source).create_array("data/head_camera", data=images, overwrite=True)
    assert_holds(build(source, out), [ONE], views=1)


def test_normalised_images_are_refused(out, tmp_path):
    source = sources.robotwin_zarr(tmp_path / "data.zarr", [ONE])
    zarr.open_group(source).create_array("data/head_camera", data=ONE.images[:-1, 0] / 127.5 - 1, overwrite=True)
    assert "pixels from -1 to" in refused(source, out, "--dry-run")


@pytest.mark.parametrize("content", ["not JSON", "[1]", '{"action": {"arm": [0, 7]}}', '{"video": ["front"]}'])
def test_an_optional_file_that_is_not_understood_is_no_obstacle(content, v2, out):
    for name in ("modality.json", "subtasks.parquet", "notes.jsonl"):
        (v2 / "meta" / name).write_text(content)
    assert_holds(build(v2, out), [ONE], views=1)


def test_a_struct_is_joined_and_an_empty_last_action_ends_the_episode(v2, out):
    state = [{"arm": row[:13].tolist(), "gripper": row[13].item()} for row in ONE.joints[:-1]]
    edit_parquet(data_file(v2, 0), **{"observation.state": state, "action": [*ONE.joints[1:-1].tolist(), None]})
    assert_holds(build(v2, out), [sources.Take(ONE.images[:-1], ONE.joints[:-1])], views=1)


def test_every_text_can_be_the_instruction(v2, out):
    sources.write_lines(v2 / "meta/tasks.jsonl", [{"task_index": n, "task": t} for n, t in enumerate([ONE.text, "b"])])
    sources.write_parquet(v2 / "meta/steps.parquet", {"step_index": [4, 9], "__index_level_0__": ["open", "close"]})
    timed = [("subtask", "grasp", 5 / 30), ("task_aug", "take it", 0), ("subtask", "lift", 0.3)]
    columns = {
        "annotation.human.task": [0] * 6 + [1] * 6,
        "step_index": [4] * 5 + [9] * 6 + [-1],
        "language_persistent": [[{"style": s, "content": c, "timestamp": t} for s, c, t in timed]] * 12,
        "raw": ["café".encode()] * 12,
        "wordings": [["x", "y"]] * 12,
    }
    edit_parquet(data_file(v2, 0), **columns)
    expected = {
        "annotation.human.task": [ONE.text, ONE.text, "b"],
        "step": ["open", "close", ONE.text],
        "subtask": [ONE.text, "grasp", "lift"],
        "task_aug": ["take it"] * 3,
        "raw": ["café"] * 3,
        "wordings": ["x"] * 3,
    }
    assert {key: texts(build(v2, out, "--instruction", key)) for key in expected} == expected


def test_separators_alone_are_no_instruction(out, tmp_path):
    source = sources.lerobot_v2(tmp_path / "fold_towel", [take(3, cameras=1, text=" |  | ")])
    assert build(source, out).sample("fold_towel/episode0", 0).instruction == "fold towel"


@pytest.mark.parametrize("key", ["instruction", "instructions"])
@pytest.mark.parametrize("value", ["ring it", json.dumps(["ring it", "press it"]), ["ring it", "press it"]])
def test_robotwins_text_may_be_plain_or_a_list_under_either_key(key, value, out, tmp_path):
    source = sources.robotwin_2026(tmp_path / "bell/franka-panda", [take(3)])
    with h5py.File(source / "data/episode_0000000.hdf5", "r+") as file:
        del file["instructions"]
        file[key] = value
    store = build(source, out)
    assert (store.sample(store.episodes[0].name, 0).instruction, store.robot.name) == ("ring it", "franka")
