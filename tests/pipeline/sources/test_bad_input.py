import io
import shutil
import tarfile
import zipfile
from collections import namedtuple

import h5py
import numpy as np
import pytest

from evoscene_pipeline.sources.recording import MAX_FRAMES
from testkit import sources
from testkit.commands import build, flip_bit, refused, stamps, try_build
from testkit.sources import data_file, edit_parquet, take, video_file
from tests.pipeline.checks import assert_holds

TAKES = [take(6, 10 * number) for number in range(8)]


def cut(path, share=0.6):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])


def test_all_problems_are_reported_at_once_and_can_be_skipped(tmp_path):
    source, out = sources.lerobot_v2(tmp_path / "data", TAKES), tmp_path / "store"
    wrist = video_file(source, 1, sources.LEROBOT_CAMERAS[2])
    wrist.unlink()
    data_file(source, 2).unlink()
    cut(data_file(source, 3))
    sources.write_video(video_file(source, 4), TAKES[4].images[:-1, 0], container={"movflags": "faststart"})
    cut(video_file(source, 4), 0.95)
    edit_parquet(data_file(source, 5), action=np.where(np.arange(6)[:, None] == 4, np.nan, TAKES[5].joints[1:]))
    edit_parquet(data_file(source, 6), action=TAKES[6].joints[1:, :7])
    causes = {
        1: f"{wrist} is missing",
        2: f"{data_file(source, 2)} is missing",
        3: f"{data_file(source, 3)} is damaged",
        4: f"{video_file(source, 4)} is cut short",
        5: f"{data_file(source, 5)} has a missing or non-finite value in action at row 4",
        6: f"{video_file(source, 6)} is unlike the other episodes: the action is action (7), not action (14)",
    }
    # The weights do not exist either, but episodes are checked first.
    message = refused(source, out, "--teacher", "pi3", "--weights", "pi3=/no/such/file")
    assert all(f"data/episode{number}: {cause}" in message for number, cause in causes.items())
    assert "--skip-bad-episodes" in message and not out.exists()

    store = build(source, out, "--skip-bad-episodes")
    assert_holds(store, [TAKES[0], TAKES[7]])
    assert list(store.manifest.skipped) == [f"data/episode{number}" for number in causes]
    assert str(tmp_path) not in (out / "manifest.json").read_text()

    sources.lerobot_v2(source, TAKES)
    mended = build(source, out)
    assert_holds(mended, TAKES)
    assert not mended.manifest.skipped


def test_damage_that_only_decoding_shows_loses_no_other_work(tmp_path):
    takes = [take(200, 0), take(100, 1000), take(6, 2000), take(6, 3000)]
    source, out = sources.robotwin_classic(tmp_path / "task" / "demo", takes), tmp_path / "store"
    for number in (1, 3):
        sources.spoil_a_jpeg(source / f"data/episode{number}.hdf5")
    message = refused(source, out, "--stride", 50)
    for number in (1, 3):
        assert f"task/demo/episode{number}: {source}/data/episode{number}.hdf5 has a damaged image at row 3" in message
    finished = stamps(out)
    assert len(finished) == 2
    store = build(source, out, "--skip-bad-episodes")
    assert_holds(store, takes[::2])
    assert list(store.manifest.skipped) == ["task/demo/episode1", "task/demo/episode3"]
    assert finished.items() <= stamps(out).items()


@pytest.mark.parametrize("codec", ["libx264", "libsvtav1", "mpeg4"])
def test_a_video_that_does_not_decode_is_never_patched_over(codec, tmp_path):
    noisy = take(30, cameras=1)
    noisy.images[:] = np.random.default_rng(0).integers(0, 256, noisy.images.shape)
    source = sources.lerobot_v2(tmp_path / "data", [noisy], codec)
    data = bytearray(video_file(source, 0).read_bytes())
    data[len(data) // 3 : len(data) // 2] = bytes(len(data) // 2 - len(data) // 3)
    video_file(source, 0).write_bytes(data)
    assert f"data/episode0: {video_file(source, 0)} is damaged" in refused(source, tmp_path / "store")


def test_bad_hdf5_files_are_each_named(tmp_path):
    source = sources.robotwin_classic(tmp_path / "demo", [take(0), *TAKES[:5]])
    files = [source / f"data/episode{number}.hdf5" for number in range(6)]
    cut(files[1])
    with h5py.File(files[2], "r+") as file:
        file["observation/head_camera/rgb"] = file.pop("observation/head_camera/rgb")[:-1]
    with h5py.File(files[3], "r+") as file:
        del file["joint_action/vector"]
        del file["joint_action/left_arm"]
        file.create_dataset("joint_action/vector", (10**10, 14), "f8", chunks=(100, 14))
    with h5py.File(files[4], "r+") as file:
        del file["observation/head_camera/rgb"]
        file.create_dataset("observation/head_camera/rgb", (7, 50_000, 50_000, 3), "u1", chunks=(1, 64, 64, 3))
    message = refused(source, tmp_path / "store")
    causes = ["holds no row", "is damaged", "has 6 frames in observation/head_camera/rgb, but 7 rows"]
    causes += [f"has 10,000,000,000 rows in one episode, and the limit is {MAX_FRAMES:,}", "has images of 50000x50000"]
    assert all(f"{file} {cause}" in message for file, cause in zip(files, causes, strict=False))


def test_a_missing_zarr_chunk_is_not_read_as_black(tmp_path):
    source = sources.robotwin_zarr(tmp_path / "task.zarr", TAKES[:3])
    (source / "data/head_camera/2.0.0.0").unlink()
    assert f"task.zarr/episode2: {source}/data/head_camera/2.0.0.0 is missing" in refused(source, tmp_path / "store")


@pytest.mark.parametrize("name", ["../../escaped", "/tmp/escaped", "a/../../escaped", "..\\..\\escaped"])
@pytest.mark.parametrize("kind", ["zip", "tar.gz"])
def test_archive_members_cannot_escape(kind, name, tmp_path):
    path, name = tmp_path / f"data.{kind}", name.replace("/tmp", str(tmp_path))
    if kind == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(name, "x")
    else:
        with tarfile.open(path, "w:gz") as archive:
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    assert "points outside its folder" in refused(path, tmp_path / "deep" / "store")
    assert not list(tmp_path.rglob("escaped"))


def test_links_and_bombs_in_archives_are_refused(tmp_path):
    link, huge = tarfile.TarInfo("data"), tarfile.TarInfo("zeros")
    link.type, link.linkname, huge.size = tarfile.SYMTYPE, "..", 1 << 40
    for member, cause in ((link, "holds a link"), (huge, "unpacks to more than the limit")):
        (tmp_path / "data.tar").write_bytes(member.tobuf() + bytes(2048))
        assert cause in refused(tmp_path / "data.tar", tmp_path / "store")


@pytest.mark.parametrize("kind", ["zip", "gztar"])
@pytest.mark.parametrize("spoil", [cut, lambda path: flip_bit(path, path.stat().st_size // 3)], ids=["cut", "flip"])
def test_a_damaged_archive_is_named_and_can_be_skipped(kind, spoil, tmp_path):
    for name, one in zip(("bad", "good"), TAKES, strict=False):
        folder = sources.robotwin_classic(tmp_path / "folders" / name, [one])
        shutil.make_archive(tmp_path / "archives" / name, kind, folder)
    spoil(bad := next((tmp_path / "archives").glob("bad*")))
    assert f"{bad} is damaged" in refused(tmp_path / "archives", tmp_path / "store")
    store = build(tmp_path / "archives", tmp_path / "store", "--skip-bad-episodes")
    assert list(store.manifest.skipped) == ["archives/bad"] and len(store.episodes) == 1
    shutil.make_archive(tmp_path / "archives" / "bad", kind, tmp_path / "folders" / "bad")
    store = build(tmp_path / "archives", tmp_path / "store")
    assert not store.manifest.skipped and len(store.episodes) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--stride", "4"], "--key-frames 16,32,48"),
        (["--stride", "0"], "--stride must be from 1"),
        (["--stride", "5", "--key-frames", "12,50"], "multiples of --stride 5"),
        (["--key-frames", "35,15"], "must rise"),
        (["--key-frames", "a"], "whole numbers"),
        (["--episodes", "9-3"], "as in 0-9,12"),
        (["--image-size", "100000"], "from 28 to 2048"),
        (["--camera", "head"], "VIEW=KEY"),
        (["--camera", "../x=cam_high"], "VIEW=KEY"),
        (["--camera", "head=nose"], "observation.images.cam_high"),
        (["--state", "joints"], "observation.state (14)"),
        (["--instruction", "subtask"], "text columns: task"),
        (["--sensor-depth"], "no depth for"),
        (["--arms-only"], "is for Galaxea"),
        (["--episodes", "0", "--episodes", "1"], "--episodes is given 2 times"),
        (["--scratch", "s3://bucket/scratch"], "only a local path"),
        (["--robot", "caf\udce9"], "is not UTF-8"),
        (["--teacher", "pi4"], "Choose from pi3"),
        (["--weights", "pi=x"], "no network called 'pi'"),
        (["--teacher", "pi3", "--weights", "pi3=/no/such/file"], "/no/such/file"),
    ],
)
def test_a_wrong_option_is_explained_and_leaves_nothing_behind(flags, message, tmp_path):
    assert message in refused(sources.lerobot_v2(tmp_path / "data", TAKES[:1]), tmp_path / "store", *flags)
    assert not (tmp_path / "store").exists()


def test_a_source_with_no_episodes_is_explained(tmp_path):
    assert "There is no file or folder" in refused(tmp_path / "typo", tmp_path / "store")
    (tmp_path / "empty").mkdir()
    assert "Found no episodes" in refused(tmp_path / "empty", tmp_path / "store")


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_a_folder_that_is_not_a_store_is_left_alone(name, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / name).write_text("{}")
    refused(sources.lerobot_v2(tmp_path / "data", TAKES[:1]), tmp_path / "mine")
    assert [(path.name, path.read_text()) for path in (tmp_path / "mine").iterdir()] == [(name, "{}")]


def test_free_space_is_checked_before_any_work(tmp_path, monkeypatch):
    source = sources.lerobot_v2(tmp_path / "data", TAKES)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(50_000))
    assert "has 50 kB free" in try_build(source, tmp_path / "store", fails=True)
    assert not (tmp_path / "store").exists()
