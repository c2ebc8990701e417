"""Running a build again: after a failure, with more episodes, or with another teacher."""

import errno
import os
import shutil

import h5py
import pytest
import torch

from evoscene_pipeline.output.lock import locked
from evoscene_schemas import EvoSceneError, open_store
from evoscene_schemas.storage.folder import Folder
from testkit import sources
from testkit.commands import TOY, build, contents, pipeline, refused, stamps, try_build, weight_flags
from testkit.sources import take
from testkit.teachers import write_dinov2
from tests.pipeline.checks import assert_holds

OTHER = "testkit.toy_teachers:Other"
TAKES = [take(5), take(20, 100), take(6, 200), take(4, 300)]
SMALL_SHARDS = ("--key-frames", "1,2", "--shard-size", 0.09)


@pytest.fixture
def source(tmp_path):
    return sources.robotwin_classic(tmp_path / "task" / "demo", TAKES)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "store"


def fail_at_write(monkeypatch, count):
    """The disk fills as the nth file is about to get its name."""
    moves, move = iter(range(count)), Folder.move

    def limited(folder, path, to):
        if next(moves, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        move(folder, path, to)

    monkeypatch.setattr(Folder, "move", limited)


@pytest.mark.integration
def test_a_full_disk_at_any_write_costs_only_the_file_in_hand(source, tmp_path, monkeypatch):
    shards = len(build(source, tmp_path / "clean", *SMALL_SHARDS).manifest.shards)
    assert shards == 4
    for count in range(1 + 4 * shards + 4):  # The plan; two tars and two receipts a shard; the index; the manifests.
        out = tmp_path / f"store{count}"
        with monkeypatch.context() as patch:
            fail_at_write(patch, count)
            assert "No space left" in refused(source, out, *SMALL_SHARDS)
        with pytest.raises(EvoSceneError, match=r"has not finished|is not a store"):
            open_store(out)
        finished = stamps(out)
        build(source, out, *SMALL_SHARDS)
        assert contents(out) == contents(tmp_path / "clean")
        assert len(finished.items() - stamps(out).items()) <= 1


def test_lost_frames_are_decoded_again_without_naming_an_own_teacher(source, out):
    build(source, out, *SMALL_SHARDS)
    clean = contents(out)
    (out / "frames/000/000001.tar").unlink()
    pipeline("build-teachers", source, "--out", out, "--no-ray")
    assert contents(out) == clean


def test_running_again_does_only_what_is_missing(source, out):
    build(source, out, *SMALL_SHARDS)
    clean, written = contents(out), stamps(out)
    assert "shards to build" not in try_build(source, out, *SMALL_SHARDS)
    assert stamps(out) == written

    lost = {"frames/000/000001.tar", "toy/000/000003.tar"}
    for path in lost:
        (out / path).unlink()
    assert "INCOMPLETE" in pipeline("inspect", out)
    build(source, out)
    assert contents(out) == clean
    assert {path for path, _ in stamps(out).items() - written.items()} == lost


def test_more_episodes_and_another_teacher_rewrite_nothing(source, out, tmp_path):
    build(source, out, "--episodes", "2-3", *SMALL_SHARDS)
    before, written = contents(out), stamps(out)
    assert_holds(build(source, out), TAKES)

    shutil.rmtree(source)
    store = build(out, out, "--teacher", OTHER, "--codec", "fp32")
    assert {name: column.codec for name, column in store.manifest.columns.items()} == {"toy": "int8", "other": "fp32"}
    assert written.items() <= stamps(out).items()
    assert {path for path, _ in before.items() - contents(out).items()} == {"manifest.json", "index/manifest.json"}

    more = sources.lerobot_v2(tmp_path / "more", [take(3, 400)], fps=17)
    assert "Give a --teacher for each of its columns: toy, other" in refused(more, out)
    store = build(more, out, "--teacher", TOY, "--teacher", OTHER)
    assert_holds(store, [*TAKES, take(3, 400)])
    assert "is whole" in pipeline("verify", out)


def test_the_last_version_stays_whole_while_a_store_grows(source, out, monkeypatch):
    build(source, out, "--episodes", 0)
    with monkeypatch.context() as patch:
        fail_at_write(patch, 4)
        refused(source, out)
    assert_holds(open_store(out), TAKES[:1])
    assert "has not finished" in pipeline("verify", out)


def test_a_partial_download_can_be_the_source_of_a_new_store_or_grow_in_place(source, out, tmp_path):
    expected = build(source, out, "--teacher", TOY, "--teacher", OTHER).sample("task/demo/episode1", 3).targets["other"]
    download = tmp_path / "download"
    build(source, download)
    for name in ("toy", "index/toy"):
        shutil.rmtree(download / name)
    before = contents(download)

    copy = build(download, tmp_path / "copy", "--teacher", OTHER)
    assert copy.columns == ("other",) and contents(download) == before
    assert torch.equal(copy.sample("task/demo/episode1", 3).targets["other"], expected)
    assert "is whole" in pipeline("verify", tmp_path / "copy")

    assert list(build(download, download, "--teacher", OTHER).manifest.columns) == ["toy", "other"]
    assert "is whole" in pipeline("verify", download, "--column", "other")


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        (["--stride", 2], "--stride is 1 there and 2 here"),
        (["--key-frames", "10,20"], "--key-frames is 15,35,50 there and 10,20 here"),
        (["--image-size", 56, "--resize", "pad"], "--image-size is 48 there and 56 here; --resize is stretch there"),
        (["--codec", "int4"], "--codec was int8 and is int4"),
        (
            [
                "--camera",
                "head=front_camera",
                "--camera",
                "left_wrist=left_camera",
                "--camera",
                "right_wrist=right_camera",
            ],
            "its cameras were {'head': 'head_camera'",
        ),
    ],
)
def test_changed_settings_are_refused_with_the_difference(flags, difference, source, out):
    build(source, out)
    before = contents(out)
    assert difference in refused(source, out, *flags)
    assert contents(out) == before


def test_changed_weights_are_refused_and_moved_ones_are_not(source, out, tmp_path):
    def flags(folder):
        return ["--teacher", "dinov2", *weight_flags({"dinov2": folder}), "--episodes", 0]

    build(source, out, *flags(first := write_dinov2(tmp_path / "first")))
    build(source, out, *flags(moved := shutil.move(first, tmp_path / "moved")))
    weights = bytearray((moved / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (moved / "model.safetensors").write_bytes(weights)
    assert "the SHA-256 of the dinov2 weights was" in refused(source, out, *flags(moved))


def swap_two_frames(path):
    with h5py.File(path, "r+") as file:
        images = file["observation/head_camera/rgb"]
        images[1:3] = images[1:3][::-1]


def test_changed_source_files_are_refused_and_copied_ones_are_not(source, out, tmp_path):
    build(source, out)
    before = contents(out)
    copy = shutil.copytree(source, tmp_path / "elsewhere" / "renamed")
    build(copy, out)
    assert contents(out) == before

    swap_two_frames(source / "data/episode2.hdf5")
    assert "task/demo/episode2 is not what" in (message := refused(source, out))
    assert "the contents of episode2.hdf5 have changed" in message
    sources.robotwin_classic(source, [take(7)])
    assert "it had 5 rows and has 7" in refused(source, out)
    assert contents(out) == before


def test_an_unfinished_build_follows_a_changed_source(source, out, monkeypatch):
    with monkeypatch.context() as patch:
        fail_at_write(patch, 14)
        refused(source, out, *SMALL_SHARDS)
    swap_two_frames(source / "data/episode1.hdf5")
    (source / "data/episode3.hdf5").unlink()
    store = build(source, out, *SMALL_SHARDS)
    assert [episode.number for episode in store.episodes] == [0, 1, 2]
    assert list(store.manifest.skipped) == ["task/demo/episode3"]
    shown = [sources.frame_number(store.sample("task/demo/episode1", t).images[0]) for t in range(4)]
    assert shown == [100, 102, 101, 103]
    assert set(contents(out)) == {"manifest.json", "index/manifest.json", *dict(store.manifest.files())}


def test_two_builds_cannot_share_a_store(source, out):
    with locked(Folder(out)):
        assert "Another command is writing" in refused(source, out)
    assert_holds(build(source, out), TAKES)
