"""The recorder of Meta-World's experts. It draws in a process of its own, so that this one loads no graphics driver."""

import subprocess
import sys

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

from evoscene_demo.commands import run_command
from evoscene_schemas.reader.store import open_store

pytestmark = pytest.mark.integration

EPISODES = 3


def record(folder, task, *options):
    run_command("evoscene-demo", "record", f"metaworld/{task}", "--out", folder, "--episodes", EPISODES, *options)
    table = pq.read_table(folder / "data/chunk-000/file-000.parquet")
    return {name: np.array(table[name].to_pylist()) for name in table.column_names}


def hand_jumps(rows):
    """Between two frames, the hand moves by little more than a centimetre along an axis."""
    moves = np.abs(np.diff(rows["observation.state"][:, :3], axis=0)).max(axis=1)
    return np.count_nonzero((moves > 0.018) & (np.diff(rows["episode_index"]) == 0))


def test_calm_episodes_replay_to_success_and_show_a_hidden_goal_for_one_spacing(tmp_path, monkeypatch):
    rows = record(tmp_path / "data", "push-v3-hidden-goal", "--no-recoveries")
    assert hand_jumps(rows) == 0
    with av.open(tmp_path / "data/videos/observation.images.behind/chunk-000/file-000.mp4") as video:
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)], int)
    shows_green = (frames[..., 1] > frames[..., 0] + frames[..., 2] + 60).any(axis=(1, 2))
    assert np.flatnonzero(shows_green).tolist() == [0, 1, 2, 3, 4]

    monkeypatch.setenv("MUJOCO_GL", "disable")
    from evoscene_trainer.rollout.meta_world import MetaWorld

    env = MetaWorld("push-v3", cameras={})
    observation, _ = env.reset(seed=0)
    first = rows["episode_index"] == 0
    assert len(frames) == first.sum()
    for state, action in zip(rows["observation.state"][first], rows["action"][first], strict=True):
        np.testing.assert_allclose(observation["agent_pos"], state, atol=1e-6)
        observation, *_, info = env.step(action.astype(np.float32))
    assert info["is_success"]


def test_recoveries_are_recorded_and_build_into_a_store(tmp_path):
    rows = record(tmp_path / "data", "push-v3")
    assert hand_jumps(rows) > 0
    options = ["--teacher", "evoscene_demo.small_teachers:ShallowDinov2", "--stride", 5, "--image-size", 28, "--no-ray"]
    run_command("evoscene-pipeline", "build-teachers", tmp_path / "data", "--out", tmp_path / "store", *options)
    store = open_store(tmp_path / "store")
    assert store.views == ("behind", "wrist")
    np.testing.assert_array_equal(store.index.signals(["action"]), rows["action"].astype(np.float32))


def test_dropping_unseen_meshes_changes_no_pixel():
    script = """
import numpy as np
from evoscene_trainer.rollout import meta_world

env = meta_world.MetaWorld("pick-place-v3")
env.reset(seed=0)
drop = meta_world._drop_unseen_meshes
for _ in range(8):
    for _ in range(8):
        env.step_without_images(env.expert_action())
    pictures = []
    for meta_world._drop_unseen_meshes in (drop, lambda *_: None):
        pictures.append(list(env.observe()["pixels"].values()))
    assert np.array_equal(*pictures)
env.close()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
