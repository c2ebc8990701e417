"""All that a dataset states twice is checked, and a wrong cause is never given."""

import shutil

import av
import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import webdataset as wds

from evoscene_schemas import to_samples
from testkit import sources
from testkit.commands import build, contents, refused, stamps, try_build
from testkit.sources import LEROBOT_CAMERAS, data_file, edit_json, edit_parquet, take, video_file, write_lines
from tests.pipeline.checks import assert_holds

HEAD = LEROBOT_CAMERAS[0]
TAKES = [take(6, 10 * number, cameras=1, text=text) for number, text in enumerate(("lift", "push", "pull"))]
EPISODE_TABLE = "meta/episodes/chunk-000/file-000.parquet"


@pytest.fixture
def v2(tmp_path):
    return sources.lerobot_v2(tmp_path / "data", TAKES)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "store"


def instructions(store):
    return [store.sample(episode.name, 0).instruction for episode in store.episodes]


@pytest.mark.parametrize("start", [0, 3])
def test_frames_that_two_episodes_claim_go_to_neither(start, out, tmp_path):
    source = sources.lerobot_v3(tmp_path / "data", TAKES)
    times = {"from_timestamp": np.array([0, start, 12]) / 30, "to_timestamp": np.array([6, start + 6, 18]) / 30}
    edit_parquet(source / EPISODE_TABLE, **{f"videos/{HEAD}/{key}": values for key, values in times.items()})
    assert "to this episode and to episode0" in refused(source, out, "--episodes", 1)
    assert_holds(build(source, out, "--skip-bad-episodes"), TAKES[2:], views=1)


def test_a_task_index_that_a_merge_left_behind_is_asked_about(v2, out):
    edit_parquet(data_file(v2, 2), task_index=[0] * 6)
    assert "has the task 'lift', but the list of episodes says 'pull'" in refused(v2, out)
    assert instructions(build(v2, out, "--instruction", "episode_task")) == ["lift", "push", "pull"]
    assert instructions(build(v2, out, "--instruction", "task")) == ["lift", "push", "lift"]


def test_a_task_column_that_disagrees_is_asked_about_but_not_for_its_punctuation(v2, out):
    edit_parquet(data_file(v2, 0), task=["Lift."] * 6)
    assert instructions(build(v2, out.with_name("same"))) == ["lift", "push", "pull"]
    edit_parquet(data_file(v2, 0), task=["drop"] * 6)
    assert "--instruction row_task" in refused(v2, out)


def test_one_task_index_with_two_texts_is_settled_by_the_list_of_episodes_or_refused(v2, out):
    write_lines(v2 / "meta/tasks.jsonl", [{"task_index": 0, "task": one.text} for one in TAKES])
    for number in range(3):
        edit_parquet(data_file(v2, number), task_index=[0] * 6)
    assert instructions(build(v2, out)) == ["lift", "push", "pull"]
    (v2 / "meta/episodes.jsonl").unlink()
    assert "tasks.jsonl gives task_index 0 several texts" in refused(v2, out.with_name("other"))


def test_exchanged_data_files_are_refused_and_stale_numbers_are_not(v2, out):
    edit_parquet(data_file(v2, 2), episode_index=[0] * 6)
    assert_holds(build(v2, out.with_name("merged")), TAKES, views=1)
    edit_parquet(data_file(v2, 0), episode_index=[2] * 6)
    assert "have each other's episode_index" in refused(v2, out)


@pytest.mark.parametrize(("degrees", "flip"), [(90, False), (180, False), (270, False), (0, True), (90, True)])
def test_a_video_is_turned_as_a_player_turns_it(degrees, flip, v2, out):
    with av.open(str(video_file(v2, 1)), "w") as file:
        stream = file.add_stream("libx264", 30, {"crf": "15"}, width=64, height=64)
        stream.set_display_rotation(degrees, hflip=flip)
        for upright in TAKES[1].images[:-1, 0][:, np.arange(64) * 3 // 4]:
            stored = np.rot90(upright[:, ::-1] if flip else upright, -degrees // 90)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(stored), "rgb24")))
        file.mux(stream.encode())
    assert_holds(build(v2, out), TAKES, views=1)


@pytest.mark.parametrize("is_marked", [False, True])
def test_a_struck_episode_is_asked_about(is_marked, v2, out):
    if is_marked:
        edit_json(v2 / "meta/info.json", lambda info: info.update(discarded_episode_indices=[1]))
    else:
        write_lines(v2 / "meta/episodes.jsonl", [{"episode_index": 0}, {"episode_index": 2}])
    assert "its files hold episode1, which its metadata does not list" in refused(v2, out)
    assert_holds(build(v2, out, "--removed-episodes", "drop"), TAKES[::2], views=1)
    assert_holds(build(v2, out, "--removed-episodes", "keep"), TAKES, views=1)


def test_a_deleted_episode_can_be_dropped_and_brought_back_with_no_work(out, tmp_path):
    source = sources.robotwin_classic(tmp_path / "task/demo", TAKES)
    build(source, out)
    written = stamps(out)
    (source / "data/episode1.hdf5").unlink()
    build(source / "data/episode0.hdf5", out)  # Neither one file nor a choice of episodes says what is gone.
    build(source, out, "--episodes", 2)
    assert "has task/demo/episode1, which its source no longer has" in refused(source, out)
    store = build(source, out, "--removed-episodes", "drop")
    assert_holds(store, TAKES[::2], views=1)
    assert store.index.starts(50).sum() == 12
    streamed = wds.WebDataset(store.urls(), shardshuffle=False).compose(to_samples(store))
    assert {sample.episode for sample in streamed} == {"task/demo/episode0", "task/demo/episode2"}
    assert_holds(build(source, out, "--removed-episodes", "keep"), TAKES, views=1)
    assert stamps(out) == written


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_beside_its_half_unpacked_folder_is_asked_about(kind, out, tmp_path):
    folder = sources.robotwin_classic(tmp_path / "task/demo", TAKES)
    shutil.make_archive(folder, kind, *((folder,) if kind == "zip" else (folder.parent, folder.name)))
    (folder / "data/episode2.hdf5").unlink()
    assert "beside it lacks: data/episode2.hdf5" in refused(folder.parent, out)
    assert_holds(build(folder.parent, out, "--removed-episodes", "keep"), TAKES, views=1)
    assert_holds(build(folder.parent, out.with_name("b"), "--removed-episodes", "drop"), TAKES[:2], views=1)


def test_no_episode_is_lost_to_its_name_its_folder_or_a_link(out, tmp_path):
    data = sources.robotwin_classic(tmp_path / "raw", TAKES) / "data"
    (top := tmp_path / "all/task/more").mkdir(parents=True)
    for number, name in enumerate(("../Episode0.hdf5", "../episode1.HDF5", "episode0.hdf5")):
        (data / f"episode{number}.hdf5").rename(top / name)
    (top / "episode0_retry.hdf5").touch()
    (tmp_path / "all/other").symlink_to(tmp_path / "unmounted")
    message = refused(tmp_path / "all", out)
    assert "episode0_retry.hdf5 lies among episodes" in message and "other is a broken link" in message
    assert_holds(build(tmp_path / "all", out, "--skip-bad-episodes"), TAKES, views=1)


def test_a_copy_of_a_dataset_is_built_once_and_keeps_its_test_split(v2, out, tmp_path):
    backup = shutil.copytree(v2, tmp_path / "backup")
    edit_json(backup / "meta/info.json", lambda info: info.update(splits={"train": "0:2", "test": "2:3"}))
    store = build([v2, backup], out)
    assert [(episode.source, episode.held_out) for episode in store.episodes] == [("data", n == 2) for n in range(3)]


def test_the_same_motion_in_other_pictures_is_no_copy(out, tmp_path):
    other = sources.Take(take(6, 500).images, TAKES[0].joints)
    takes = [sources.Take(take(6).images, TAKES[0].joints), other]
    folders = [
        sources.robotwin_aloha(tmp_path / name / "task", [one], act=True) for name, one in zip("ab", takes, strict=True)
    ]
    assert_holds(build(folders, out), takes)


def test_a_camera_with_no_files_is_named_by_the_path_that_was_looked_for(out, tmp_path):
    source = sources.lerobot_v2(tmp_path / "data", [take(4)])
    shutil.rmtree(video_file(source, 0).parent)
    message = refused(source, out)
    assert f"{video_file(source, 0)} is missing" in message and "--camera left_wrist=" in message


@pytest.mark.parametrize("name", ["meta/info.json", "meta/tasks.jsonl", data_file("", 1), video_file("", 1)])
def test_a_git_lfs_pointer_is_not_called_damaged(name, v2, out):
    (v2 / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    assert f"{v2 / name} is a Git LFS pointer" in refused(v2, out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda info: info.pop("features"), "lacks a field that its format requires: features"),
        (lambda info: info.update(storage_format="lance"), "storage_format 'lance'"),
        (lambda info: info.update(video_path="{camera}/{episode_index}.mp4"), "fields episode_index, chunk_index"),
        (lambda info: info.update(video_path="videos/all.mp4"), "gives several episodes one file"),
        (lambda info: info.update(splits={"test": "20%"}), "START:STOP"),
    ],
)
def test_faulty_metadata_is_explained(change, message, v2, out):
    edit_json(v2 / "meta/info.json", change)
    assert message in (output := refused(v2, out)) and "KeyError" not in output


def test_the_dry_run_refuses_what_the_build_would(out, tmp_path):
    source = sources.lerobot_v2(tmp_path / "data", TAKES, codec=None)
    for number in range(3):
        grey = sources.encoded(np.full((48, 64), 4000, np.uint16), "PNG")
        edit_parquet(data_file(source, number), **{HEAD: [{"bytes": grey, "path": None}] * 6})
    assert "uint16 pixels" in refused(source, out, "--dry-run", "--skip-bad-episodes")


def test_the_dry_run_shows_the_sources_pictures_and_a_time(v2, out):
    output = try_build(v2, out, "--dry-run", "--image-size", 224)
    assert all(part in output for part in ("Frame rate: 30", "images: 64x48", "enlarged from 48 to 224", "Time, as a"))


def test_a_shared_video_can_gain_an_episode_but_not_other_pictures(out, tmp_path):
    source = sources.lerobot_v3(tmp_path / "data", TAKES[:2])
    build(source, out)
    written = stamps(out)
    assert_holds(build(sources.lerobot_v3(source, TAKES), out), TAKES, views=1)
    assert written.items() <= stamps(out).items()
    before = contents(out)
    repainted = sources.Take(TAKES[1].images[[0, 1, 3, 2, 4, 5, 6]], TAKES[1].joints, "push")
    message = refused(sources.lerobot_v3(source, [TAKES[0], repainted, TAKES[2]]), out)
    assert "The source of data/episode1 is not" in message and contents(out) == before


def test_a_crash_while_recording_costs_only_the_files_that_it_cut(out, tmp_path):
    source = sources.lerobot_v3(tmp_path / "data", TAKES, per_file=(2,))
    table, later = pq.read_table(source / EPISODE_TABLE), (source / EPISODE_TABLE).with_name("file-001.parquet")
    pq.write_table(table[:2], source / EPISODE_TABLE)
    pq.write_table(table[2:], later)
    whole = {path: path.read_bytes() for path in (later, source / "data/chunk-000/file-001.parquet")}
    for path, data in whole.items():
        path.write_bytes(data[:-100])
    assert all(f"{path} is damaged" in refused(source, out) for path in whole)
    assert_holds(build(source, out, "--skip-bad-episodes"), TAKES[:2], views=1)
    for path, data in whole.items():
        path.write_bytes(data)
    assert_holds(mended := build(source, out), TAKES, views=1)
    assert not mended.manifest.skipped


def test_mobile_alohas_colours_are_asked_about(out, tmp_path):
    one = take(4)
    source = sources.robotwin_aloha(tmp_path / "wipe", [one])
    with h5py.File(source / "episode_0/episode_0.hdf5", "r+") as file:
        del file["observations/left_arm_dim"]
        file["compress_len"] = np.ones((3, 4))
    assert "--red-blue swap" in refused(source, out)
    assert_holds(build(source, out, "--red-blue", "swap"), [one])
    assert "is not what" in refused(source, out, "--red-blue", "keep")
