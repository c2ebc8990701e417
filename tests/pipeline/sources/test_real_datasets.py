"""Files from other people's writers. The expected values were measured with PyAV and pyarrow alone."""

import re

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

from testkit import sources
from testkit.commands import build, refused, try_build
from testkit.paths import SHARED
from tests.marks import needs_shared

pytestmark = needs_shared
DATASETS = SHARED / "datasets"
THREE = ("head", "left_wrist", "right_wrist")
# Name: lengths by episode, views, state and action widths, first instruction, mean RGB by (episode, frame, view).
EXPECTED = {
    "lerobot-v21-bimanual-3cam": (
        {0: 241, 1: 367, 2: 342, 3: 367, 4: 280},
        THREE,
        (14, 14),
        "Stack the three bowls together.",
        {(0, 0, 0): (76.1, 84.9, 105.4), (1, 50, 2): (42.5, 48.0, 60.9), (3, 0, 1): (104.4, 110.7, 122.6)},
    ),
    "lerobot-v21-g1-av1": (
        {1: 393, 2: 343, 4: 357},
        ("head",),
        (26, 26),
        "Pick up the yellow bottle on the table.",
        {(1, 0, 0): (111.5, 114.6, 116.2), (2, 50, 0): (116.4, 118.0, 117.0), (4, 0, 0): (116.4, 117.5, 115.8)},
    ),
    "lerobot-v20-gr1-h264": (
        {0: 416, 1: 470, 2: 470, 3: 412, 4: 328},
        ("ego_view",),
        (44, 44),
        "pick the pear from the counter and place it in the plate",
        {(0, 0, 0): (109.2, 98.2, 85.4), (1, 50, 0): (89.1, 73.0, 54.2), (2, 50, 0): (72.1, 66.7, 60.9)},
    ),
    "lerobot-v30-r1-h264": ({0: 790}, ("rgb",), (41, 17), "robot_arm_control", {(0, 400, 0): (113.5, 102.0, 90.3)}),
    "lerobot-tiny-synthetic/lerobotv2": ({0: 3, 1: 3}, ("cam",), (1, 1), None, {(1, 0, 0): (0, 0, 254)}),
    "lerobot-tiny-synthetic/lerobotv2-image": ({0: 3, 1: 3}, ("cam",), (1, 1), None, {(0, 0, 0): (0, 100, 255)}),
    "lerobot-tiny-synthetic/lerobotv3": ({0: 3, 1: 3}, ("cam",), (1, 1), "pick cube", {(1, 0, 0): (0, 0, 254)}),
}


def video(path, count):
    with av.open(str(DATASETS / path)) as file:
        return np.array(
            [frame.to_ndarray(format="rgb24") for _, frame in zip(range(count), file.decode(), strict=False)]
        )


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.integration
def test_a_real_dataset_builds_with_no_flags_and_its_size_was_foreseen(name, tmp_path):
    lengths, views, widths, instruction, means = EXPECTED[name]
    flags = ("--stride", 10, "--image-size", 64)
    preview = try_build(DATASETS / name, tmp_path / "store", *flags, "--dry-run")
    assert not (tmp_path / "store").exists()
    store = build(DATASETS / name, tmp_path / "store", *flags)

    assert {episode.number: episode.length for episode in store.episodes} == lengths
    assert store.views == views
    first, names = store.sample(store.episodes[0].name, 0), {episode.number: episode.name for episode in store.episodes}
    assert (len(first.state), first.actions.shape[1]) == widths
    assert first.instruction == (instruction or first.instruction)
    for (number, frame, view), mean in means.items():
        assert store.sample(names[number], frame).images[view].float().mean((1, 2)).tolist() == pytest.approx(
            mean, abs=0.5
        )
    for column in ("frames", "toy"):
        amount, unit = re.search(rf"^{column} +([\d.]+) (\w+)$", preview, re.MULTILINE).groups()
        foreseen = float(amount) * {"kB": 1e3, "MB": 1e6}[unit]
        assert foreseen == pytest.approx(store.manifest.column_bytes(column), rel=0.05)


def test_values_and_grippers_of_the_bimanual_dataset(tmp_path):
    store = build(DATASETS / "lerobot-v21-bimanual-3cam", tmp_path / "store", "--episodes", 0, "--stride", 50)
    sample = store.sample(store.episodes[0].name, 49)
    expected = [0, 0, 0, 0, 0, 0, 1, -0.351, 1.984, 1.392, -0.617, -0.719, -0.08, 1]
    assert sample.actions[0].tolist() == pytest.approx(expected, abs=6e-4)
    assert store.sample(store.episodes[0].name, 50).state.tolist() == sample.actions[0].tolist()
    assert [i for i, d in enumerate(store.robot.dimensions(["action"])) if d.kind == "gripper"] == [6, 13]


@pytest.mark.parametrize("name", ["robotwin-lerobot-meta-only", "robotwin-zarr-meta-only"])
def test_metadata_alone_is_refused(name, tmp_path):
    assert "only metadata" in refused(DATASETS / name, tmp_path / "store")


def test_the_red_block_is_red_in_marked_unmarked_and_mixed_files(tmp_path):
    frames = video("robotwin-head-videos/beat_block_hammer/episode0.mp4", 1).repeat(5, axis=0)
    table = pq.read_table(DATASETS / "robotwin-joint-tracks/adjust_bottle/data/chunk-000/episode_000040.parquet")
    joints = np.array(table["observation.state"].to_pylist())[:5, np.r_[0:7, 13:20]]
    source = sources.robotwin_classic(tmp_path / "data", [sources.Take(frames[:, None], joints)], [0, 1, 1, 0, 1])
    (source / "instructions/episode0.json").write_bytes(
        (DATASETS / "robotwin-instructions/instructions/episode1.json").read_bytes()
    )
    store = build(source, tmp_path / "store", "--image-size", 320, "--resize", "pad")
    for t in range(4):
        sample = store.sample(store.episodes[0].name, t)
        assert sample.images[0, :, 40 + 77, 148].tolist() == pytest.approx([255, 0, 1], abs=6)
    assert sample.instruction.startswith("Center all blocks and build a stack: blue block on green block")
    assert store.index.texts("task")[1][0].count("\x1f") == 5


def test_the_real_galaxea_columns(tmp_path):
    source = sources.galaxea(tmp_path / "data", [sources.take(868)])
    sources.data_file(source, 0).write_bytes((DATASETS / "galaxea-r1lite-parquet/episode_000000.parquet").read_bytes())
    preview = try_build(source, tmp_path / "store", "--dry-run")
    constant = re.search(r"Constant action dimensions: (.*)", preview)[1]
    assert [int(found) for found in re.findall(r"(\d+) \(", constant)] == [8, 9, *range(13, 26)]
    store = build(source, tmp_path / "store", "--stride", 50)
    sample = store.sample("data/episode0", 400)
    assert (len(sample.state), sample.actions.shape[1]) == (21, 26)
    state = [-0.232, 1.998, -0.887, -0.653, -0.064, -0.101, 61.22, 0, -0.001, 0, 0, 0, -0.003, 96.718]
    action = [-0.232, 1.99, -0.887, -0.653, -0.064, -0.101, 30.356, 0, 0, 0, 0, 0.001, -0.003, 100]
    assert sample.state[:14].tolist() == pytest.approx(state, abs=6e-4)
    assert sample.actions[0, :14].tolist() == pytest.approx(action, abs=6e-4)
    assert len(store.robot.signals["observation.state.torso"]) == 4
