"""`evoscene-policy rollout`, in environments whose outcome is known."""

import json
import multiprocessing
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from evoscene_trainer.serving.loading import open_policy
from testkit.serving import CAMERAS, policy_command
from tests.trainer.rollout import worlds
from tests.trainer.rollout.scripted import play

WORLDS = worlds.__name__


def roll_out(exported, out, env, *flags, fails=False):
    workers = [] if "--workers" in flags else ["--workers", 1]
    episodes = [] if "--episodes" in flags else ["--episodes", 2]
    arguments = ["--env", env, "--out", out, "--device", "cpu", *workers, *episodes, *flags]
    printed = policy_command("rollout", exported, *arguments, fails=fails)
    assert multiprocessing.active_children() == []
    return printed


def read_report(out):
    return json.loads((out / "report.json").read_text())


def logged(exported, folder, monkeypatch, *flags):
    """Returns what the command printed, and the actions that reached the environment, by seed."""
    (folder / "log").mkdir(parents=True)
    monkeypatch.setenv("WALK_LOG", str(folder / "log"))
    printed = roll_out(exported, folder / "out", f"{WORLDS}:Logged", "--seed", 20, *flags)
    actions = {}
    for path in (folder / "log").iterdir():
        actions[int(path.stem)] = [json.loads(line) for line in path.read_text().splitlines()]
    return printed, actions


def by_hand(policy, seed, reset_prior):
    """One episode's actions, with none of the roll-out's code."""
    np.random.seed(seed)
    env, executed = worlds.Walk(), []
    observation, _ = env.reset(seed=seed)
    policy.reset(seed)
    while len(executed) < worlds.LIMIT:
        if reset_prior:
            policy.reset()
        images = {view: observation["pixels"][camera] for view, camera in CAMERAS.items()}
        for action in policy.act(images, observation["agent_pos"], "walk to the goal").clip(-1, 1):
            observation, *_ = env.step(action.astype(np.float32))
            executed.append(action.astype(np.float32).tolist())
    return executed[: 7 if seed % 2 == 0 else worlds.LIMIT]


def test_a_walker_succeeds_exactly_where_the_goal_is_in_reach():
    def walk(seed, images, state, is_first_chunk):
        assert images["head"][0, 0, 0] == seed % 15 + 1
        return np.full((4, worlds.WIDTH), 3.0)  # Unclipped, this would reach every goal.

    episodes = play(walk, {"head": "cam_high"}, environment=f"{WORLDS}:Walk", episodes=15, seed=0, workers=2)
    assert [episode.success for episode in episodes] == [True] * 10 + [False] * 5
    assert [episode.steps for episode in episodes] == [*range(1, 11), *[10] * 5]
    assert all(episode.clipped_steps == episode.steps for episode in episodes)


@pytest.mark.parametrize("reset_prior", [False, True])
def test_each_episode_gets_the_actions_of_a_policy_of_its_own(exported, policy, tmp_path, monkeypatch, reset_prior):
    flags = ["--reset-prior"] * reset_prior
    _, actions = logged(exported, tmp_path, monkeypatch, "--episodes", 4, "--workers", 2, *flags)
    assert actions == {seed: by_hand(policy, seed, reset_prior) for seed in range(20, 24)}
    assert actions[21] != by_hand(policy, 21, not reset_prior)
    assert read_report(tmp_path / "out")["carries_prior"] is not reset_prior


def test_the_report_has_the_surprise_of_each_chunk(calibrated, tmp_path):
    printed = roll_out(calibrated, tmp_path, f"{WORLDS}:Walk", "--seed", 21, "--episodes", 1, "--videos", 0)
    policy, expected = open_policy(calibrated, "cpu"), []
    infer = policy.infer

    def noting_infer(*arguments):
        chunk = infer(*arguments)
        expected.append(chunk.scene_surprise)
        return chunk

    policy.infer = noting_infer
    by_hand(policy, 21, reset_prior=False)
    assert [value is None for value in expected] == [True, False, False]
    assert read_report(tmp_path)["episodes"][0]["scene_surprise"] == expected
    assert f"above 0.99 in {np.mean(np.greater(expected[1:], 0.99)):.1%} of the chunks of" in printed


def test_the_report_and_videos_do_not_depend_on_the_workers(exported, tmp_path, monkeypatch):
    results = []
    for workers in (1, 3):
        folder = tmp_path / str(workers)
        printed, actions = logged(exported, folder, monkeypatch, "--episodes", 8, "--videos", 2, "--workers", workers)
        results.append((actions, {path.name: path.read_bytes() for path in (folder / "out").iterdir()}))
    assert results[0] == results[1]

    videos = ["success-20.webp", "failure-21.webp", "success-22.webp", "failure-23.webp"]
    report = read_report(folder / "out")
    assert set(results[0][1]) == {"report.json", *videos}
    assert [episode["video"] for episode in report["episodes"]] == videos + [None] * 4
    assert (report["format_version"], report["successes"], report["success_rate"]) == (1, 4, 0.5)
    assert report["interval"] == pytest.approx([0.2152, 0.7848], abs=1e-4)
    assert "50.0%, with a 95% interval of 21.5% to 78.5%" in printed
    with Image.open(folder / "out" / videos[0]) as video:
        assert (video.n_frames, video.size) == (5, (3 * 299, 224))  # Steps 0, 2, 4 and 6, and the last.


@pytest.mark.parametrize(
    ("function", "flags", "message"),
    [
        ("Silent", [], 'had the keys distance. Make `step` set info["is_success"]'),
        ("narrow_state", [], "state has 4 values, and the policy's has 14"),
        ("narrow_action", [], "action has 4 values, and the policy's has 14"),
        ("fast", [], "80 steps a second, and the policy was trained at 30"),
        ("other_cameras", [], "among sky, pass --camera VIEW=KEY"),
        ("Walk", ["--camera", "nose=cam_high"], "names the view nose"),
        ("Walk", ["--camera", "head=sky"], "names the camera sky"),
        ("Walk", ["--fps", "nan"], "no frame rate"),
        ("Broken", ["--workers", 2], "ZeroDivisionError: the simulator's own words"),
        ("Crashing", [], "exit code 7"),
    ],
)
def test_an_environment_that_does_not_fit_gives_no_rate(exported, tmp_path, function, flags, message):
    assert message in roll_out(exported, tmp_path, f"{WORLDS}:{function}", *flags, fails=True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("env", "flags", "warning"),
    [
        (f"{WORLDS}:fast", ["--fps", 30], None),
        (f"{worlds.__file__}:other_cameras", ["--camera", "head=sky"], None),
        (f"{WORLDS}:no_rate", [], "states no frame rate"),
        (f"{WORLDS}:Unseeded", [], "may not repeat"),
        (f"{WORLDS}:OneLayout", [], "only one layout"),
    ],
)
def test_remedies_and_warnings(exported, tmp_path, env, flags, warning):
    printed = roll_out(exported, tmp_path, env, "--max-steps", 1, "--instruction", "go", *flags)
    report = read_report(tmp_path)
    assert [(episode["steps"], episode["instruction"]) for episode in report["episodes"]] == [(1, "go")] * 2
    assert len(report["warnings"]) == bool(warning)
    assert warning is None or warning in printed


def test_only_an_earlier_rollout_is_replaced(exported, tmp_path):
    roll_out(exported, tmp_path, f"{WORLDS}:Walk")
    roll_out(exported, tmp_path, f"{WORLDS}:Walk", "--videos", 0)
    assert [path.name for path in tmp_path.iterdir()] == ["report.json"]
    (tmp_path / "report.json").write_text('{"format_version": 1}')
    assert "something other than a roll-out" in roll_out(exported, tmp_path, f"{WORLDS}:Walk", fails=True)


def test_a_worker_loads_no_torch():
    code = "import sys, evoscene_trainer.rollout.workers; print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
