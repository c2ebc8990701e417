"""Meta-World, with its scripted expert as the policy whose success is known."""

import numpy as np
import pytest

from evoscene_trainer.rollout.meta_world import HIDDEN_GOAL, MetaWorld
from testkit.serving import policy_command
from tests.trainer.rollout.scripted import play

pytestmark = pytest.mark.integration

VIEWS = {"behind": "behind", "wrist": "wrist"}
SPACING = 5


@pytest.fixture(autouse=True, scope="module")
def no_opengl_here():
    """Only the workers draw. This process goes on to other tests, and so should load no graphics driver."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MUJOCO_GL", "disable")
        MetaWorld("push-v3", cameras={})


def green_pixels(images):
    """Only the goal's marker is green."""
    red, green, blue = np.moveaxis(images["behind"].astype(int), -1, 0)
    return np.argwhere(green > red + blue + 60)


class Expert:
    """Plans each chunk in a copy of the episode, which has no cameras."""

    def __init__(self, task):
        self.task, self.copies, self.saw_goal = task, {}, {}

    def __call__(self, seed, images, state, is_first_chunk):
        if is_first_chunk:
            env = MetaWorld(self.task, cameras={})
            self.copies[seed] = env, env.reset(seed=seed)[0]
        env, observation = self.copies[seed]
        np.testing.assert_array_equal(state, observation["agent_pos"])
        self.saw_goal.setdefault(seed, []).append(len(green_pixels(images)) > 0)
        actions = []
        for _ in range(SPACING):
            actions.append(env.expert_action())
            observation, *_ = env.step(actions[-1])
        self.copies[seed] = env, observation
        return np.array(actions)


@pytest.mark.parametrize("task", ["push-v3", "pick-place-v3", HIDDEN_GOAL])
def test_the_expert_succeeds(task):
    expert = Expert(task)
    episodes = play(expert, VIEWS, environment=f"metaworld/{task}", episodes=6, seed=10_000, workers=2)
    assert [episode.success for episode in episodes] == [True] * 6
    assert len({episode.layout for episode in episodes}) == 6
    for first, second, *later in expert.saw_goal.values():
        if task == HIDDEN_GOAL:
            assert first
            assert not any([second, *later])
        elif task == "push-v3":
            assert first and second


def test_a_still_policy_fails_at_the_time_limit():
    def keep_still(seed, images, state, is_first_chunk):
        assert state.shape == (4,)
        return np.zeros((50, 4))

    episodes = play(keep_still, VIEWS, environment="metaworld/push-v3", episodes=3, seed=10_000, workers=1)
    assert [(episode.success, episode.steps) for episode in episodes] == [(False, 500)] * 3


def test_episodes_and_videos_do_not_depend_on_the_workers():
    settings = {"environment": "metaworld/push-v3", "episodes": 3, "seed": 0, "videos": 2, "max_steps": 30}
    alone, together = (play(Expert("push-v3"), VIEWS, workers=workers, **settings) for workers in (1, 2))
    assert alone == together


def test_the_first_image_shows_the_goal_where_it_stays():
    places = {}

    def look(seed, images, state, is_first_chunk):
        places.setdefault(seed, []).append(green_pixels(images).mean(axis=0))
        return np.zeros((1, 4))

    play(look, VIEWS, environment="metaworld/push-v3", episodes=4, seed=0, workers=1, max_steps=2)
    first, second = np.swapaxes(list(places.values()), 0, 1)
    assert np.abs(first - second).max() < 1
    assert np.ptp(first[:, 1]) > 5


@pytest.mark.parametrize(
    ("task", "variables", "message"),
    [
        ("push-v2", {}, "Give one such as push-v3"),
        ("push-v3", {}, "state has 4 values, and the policy's has 14"),
        ("push-v3", {"__EGL_VENDOR_LIBRARY_FILENAMES": "/nonexistent"}, "apt-get install libegl1"),
        ("push-v3", {"MUJOCO_GL": "nonsense"}, "cannot render off screen"),
    ],
)
def test_refusals(exported, tmp_path, monkeypatch, task, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    arguments = ["--env", f"metaworld/{task}", "--out", tmp_path, "--workers", 1, "--device", "cpu"]
    assert message in policy_command("rollout", exported, *arguments, fails=True)
