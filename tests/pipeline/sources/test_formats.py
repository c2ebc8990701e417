"""The same episodes in every format."""

import shutil
import subprocess
import sys
import tarfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import evoscene_pipeline
from testkit import sources
from testkit.commands import build, contents, refused, stamps, try_build
from tests.pipeline.checks import assert_holds

TAKES = [sources.take(9, text='叠碗 "stack" <b>'), sources.take(15, 100), sources.take(4, 200)]
WRITERS = {
    "classic": sources.robotwin_classic,
    "classic-marked": partial(sources.robotwin_classic, marked=True),
    "2026": sources.robotwin_2026,
    "2026-unmarked": partial(sources.robotwin_2026, marked=False),
    "pi0": sources.robotwin_aloha,
    "act": partial(sources.robotwin_aloha, act=True),
    "zarr": sources.robotwin_zarr,
    "v2.0-mpeg4": partial(sources.lerobot_v2, codec="mpeg4", version="v2.0"),
    "v2.1-h264": sources.lerobot_v2,
    "v2.1-av1": partial(sources.lerobot_v2, codec="libsvtav1"),
    "v2.1-images": partial(sources.lerobot_v2, codec=None),
    "v3.0-h264": sources.lerobot_v3,
    "v3.0-images": partial(sources.lerobot_v3, codec=None),
    "galaxea-2026": sources.galaxea,
    "galaxea-2025": partial(sources.galaxea, year=2025),
}
TOY_FORMAT = """
from dataclasses import dataclass
from functools import partial

import numpy as np

from evoscene_pipeline.sources.recording import Dataset, EpisodeRef, Recording, dimensions, numbered
from evoscene_schemas.format.members import Rows


@dataclass
class Black:
    files: list

    def check(self):
        return None

    def read(self, rows):
        return (np.zeros((32, 32, 3), np.uint8) for _ in rows)


def read(path):
    length = int(path.read_text())
    signals = {key: np.ones((length, 2)) for key in ("state", "action")}
    rows = Rows(signals=signals, texts={"task": ["wave"] * length}, usable=np.ones(length, bool))
    described = {key: dimensions(key, numbered(key, 2)) for key in signals}
    return Recording(file=path, rows=rows, dimensions=described, cameras={"head": Black([path])})


def find(place):
    files = sorted(place.path.glob("*.toy"))
    entries = [EpisodeRef(number, partial(read, path)) for number, path in enumerate(files)]
    return Dataset(place=place, format="Toy", entries=entries) if files else None
"""


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_episodes(name, tmp_path):
    source = WRITERS[name](tmp_path / "我的 data.v1 [a]", TAKES)
    # Shards so small that the longer episodes are cut, and read from their middle.
    store = build(source, tmp_path / "store", "--key-frames", "1,3", "--shard-size", 0.06)
    views = 1 if name == "zarr" else 3
    assert store.views == ("head", "left_wrist", "right_wrist")[:views]
    assert [episode.number for episode in store.episodes] == [0, 1, 2]
    assert len(store.manifest.shards) > 3 or name == "zarr"
    assert_holds(store, TAKES, views)
    if not name.startswith(("act", "zarr", "galaxea")):
        assert [store.sample(episode.name, 0).instruction for episode in store.episodes] == [t.text for t in TAKES]


def test_formats_mix_in_one_store(tmp_path):
    for name, takes in zip(("2026", "classic", "v2.1-h264"), TAKES, strict=True):
        WRITERS[name](tmp_path / "all" / name, [takes])
    store = build(tmp_path / "all", tmp_path / "store", "--fps", 16.7)
    assert [source.format for source in store.manifest.sources] == ["RoboTwin HDF5", "RoboTwin HDF5", "LeRobot v2.1"]
    assert_holds(store, TAKES)


def test_robotwin_zips_build_as_downloaded(tmp_path):
    for task, one in zip(("click_bell", "place_shoe"), TAKES, strict=False):
        folder = sources.robotwin_classic(tmp_path / "unpacked" / task / "aloha-agilex_clean_50", [one])
        shutil.make_archive(tmp_path / "dataset" / task / folder.name, "zip", folder.parent, folder.name)
    before = contents(tmp_path / "dataset")
    store = build(tmp_path / "dataset" / "*" / "*_clean_50.zip", tmp_path / "store")
    names = [f"{task}/aloha-agilex_clean_50/episode0" for task in ("click_bell", "place_shoe")]
    assert [episode.name for episode in store.episodes] == names
    assert store.robot.name == "aloha-agilex"
    assert_holds(store, TAKES[:2])
    assert contents(tmp_path / "dataset") == before
    assert {path.name for path in (tmp_path / "store").iterdir()} == {"manifest.json", "index", "frames", "toy"}

    written = stamps(tmp_path / "store")
    for again in ("dataset", "unpacked"):
        assert len(build(tmp_path / again, tmp_path / "store").episodes) == 2
    assert stamps(tmp_path / "store") == written


def test_a_choice_of_episodes_passes_over_archives_that_lack_them(tmp_path):
    for name, takes in (("long", TAKES), ("short", TAKES[:1])):
        shutil.make_archive(tmp_path / "archives" / name, "gztar", sources.lerobot_v2(tmp_path / name, takes))
    assert_holds(build(tmp_path / "archives", tmp_path / "store", "--episodes", 2), TAKES[2:])
    assert "matches no episode" in refused(tmp_path / "archives", tmp_path / "none", "--episodes", 7)


def test_an_archive_beside_its_own_folder_counts_once(tmp_path):
    folder = sources.robotwin_classic(tmp_path / "task" / "demo_clean", TAKES[:1])
    shutil.make_archive(folder, "zip", folder.parent, folder.name)
    assert len(build([tmp_path / "task", folder / "data"], tmp_path / "store").episodes) == 1


def test_galaxea_archives_of_both_exports_share_a_store_with_arms_only(tmp_path):
    for name, year, one in (("Wipe_Mirror_20250625_002", 2025, TAKES[0]), ("Wipe_Sink20260401_001", 2026, TAKES[1])):
        with tarfile.open(tmp_path / f"{name}.tar.gz", "w:gz") as tar:
            tar.add(sources.galaxea(tmp_path / "folders" / name, [one], year), name)
    message = refused(tmp_path / "*.tar.gz", tmp_path / "store")
    assert "Wipe_Sink20260401_001 cannot share a store with Wipe_Mirror_20250625_002" in message
    assert "--arms-only" in message
    store = build(tmp_path / "*.tar.gz", tmp_path / "store", "--arms-only")
    assert store.sample(store.episodes[0].name, 0).actions.shape == (50, 14)
    assert_holds(store, TAKES[:2])


def test_a_single_file_and_a_choice_of_episodes_keep_their_numbers(tmp_path):
    source = sources.robotwin_classic(tmp_path / "task" / "demo_clean", [sources.take(2, 10 * n) for n in range(12)])
    store = build(source / "data" / "episode1*.hdf5", tmp_path / "a")
    assert [episode.name for episode in store.episodes] == [f"task/demo_clean/episode{n}" for n in (1, 10, 11)]
    assert [episode.number for episode in build(source, tmp_path / "b", "--episodes", "9-10,2").episodes] == [2, 9, 10]
    assert "numbered from 0 to 11" in refused(source, tmp_path / "c", "--episodes", "50-99")


def test_datasets_with_one_name_are_told_apart(tmp_path):
    folders = [sources.lerobot_v2(tmp_path / owner / "pick", [one]) for owner, one in zip("ab", TAKES, strict=False)]
    assert [e.name for e in build(folders, tmp_path / "store").episodes] == ["a/pick/episode0", "b/pick/episode0"]


def test_robotwin_keeps_every_numeric_column_and_each_seen_wording(tmp_path):
    wide = sources.take(5, width=16)
    source = sources.robotwin_classic(tmp_path / "open_laptop" / "franka_clean_50", [wide, wide])
    (source / "instructions" / "episode1.json").unlink()
    assert "1 of 2 episodes: no instruction" in try_build(source, tmp_path / "store")
    store = build(source, tmp_path / "store")
    kinds = [dimension.kind for dimension in store.robot.dimensions(store.robot.action)]
    assert kinds == (["position"] * 7 + ["gripper"]) * 2
    assert np.array_equal(store.index.signals(["next/endpose/left_endpose"])[:5], wide.joints[1:, :7] + 1)
    assert store.index.texts("task")[1] == ["pick up the block\x1fagain", "open laptop"]


@pytest.mark.parametrize(
    ("path", "name"),
    [("sim-open_laptop/demo_clean-50", "act"), ("data/open_laptop-demo_clean-50.zarr", "zarr")],
)
def test_a_format_without_text_takes_the_task_from_its_name(path, name, tmp_path):
    store = build(WRITERS[name](tmp_path / path, TAKES[:1]), tmp_path / "store")
    assert store.sample(store.episodes[0].name, 0).instruction == "open laptop"


def test_rlds_points_to_the_lerobot_release(tmp_path):
    folder = tmp_path / "rlds" / "part1_r1_lite" / "1.0.0"
    folder.mkdir(parents=True)
    for name in ("dataset_info.json", "features.json", "part1-train.tfrecord-00000-of-02048"):
        (folder / name).touch()
    assert "Use its LeRobot release" in refused(tmp_path / "rlds", tmp_path / "store")


def test_hdf5_files_are_never_lost_to_a_shared_number(tmp_path):
    data = sources.robotwin_classic(tmp_path / "raw", TAKES) / "data"
    for number, target in enumerate(["loose/demo_0.hdf5", "loose/demo_1.hdf5", "days/episodes_a/episode0.hdf5"]):
        (tmp_path / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(data / f"episode{number}.hdf5", tmp_path / target)
    shutil.copytree(data, tmp_path / "days/episodes_b")
    assert_holds(build(tmp_path / "loose" / "*.hdf5", tmp_path / "a"), TAKES[:2])
    assert_holds(build(tmp_path / "days", tmp_path / "b"), [TAKES[2], *TAKES])
    shutil.copy(data / "episode1.hdf5", data / "episode_0.hdf5")
    assert "are both episode 0" in refused(data, tmp_path / "c")


def test_2026_zips_with_the_same_folder_inside_add_up_and_count_once(tmp_path):
    for name, one in zip(("demo_clean", "demo_randomized"), TAKES, strict=False):
        sources.robotwin_2026(tmp_path / name / "bell" / "aloha_agilex", [one])
        archive = shutil.make_archive(tmp_path / "dataset" / "bell" / name, "zip", tmp_path / name)
        store = build(tmp_path / "dataset", tmp_path / "store")
    assert_holds(store, TAKES[:2])
    shutil.unpack_archive(archive, tmp_path / "dataset" / "bell")
    assert len(build(tmp_path / "dataset", tmp_path / "again").episodes) == 2


@pytest.mark.integration
def test_a_new_format_is_one_file_and_one_line(tmp_path):
    package = Path(shutil.copytree(Path(evoscene_pipeline.__file__).parent, tmp_path / "evoscene_pipeline"))
    (package / "sources/toy.py").write_text(TOY_FORMAT)
    registry, last = package / "sources/__init__.py", '    _register("rlds"),\n'
    registry.write_text(registry.read_text().replace(last, last + '    _register("toy", "toy files", (".toy",)),\n'))

    def dry_run(source):
        script = "from evoscene_pipeline.cli import app; app()"  # It finds the copy in its working folder.
        command = [sys.executable, "-c", script, "build-teachers", source, "--out", "store", "--dry-run"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return " ".join((result.stdout + result.stderr).split())

    folder = tmp_path / "data" / "wave"
    folder.mkdir(parents=True)
    assert "or zarr, toy files, a zip" in dry_run("data")
    for number in range(2):
        (folder / f"episode{number}.toy").write_text(str(60 + number))
    shutil.make_archive(folder, "zip", folder)
    assert "Sources: wave (Toy)" in dry_run("data/wave.zip")
    (folder / "episode1.toy").unlink()
    assert "beside it lacks: episode1.toy" in dry_run("data")
