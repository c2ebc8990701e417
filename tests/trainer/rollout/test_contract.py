"""What an environment may give, and what it is told when it gives something else."""

import io
import re
import sys

import gymnasium
import numpy as np
import pytest
from PIL import Image

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.rollout import contract, player, video
from evoscene_trainer.rollout.checks import check_fit
from evoscene_trainer.rollout.environments import make_environment
from evoscene_trainer.rollout.options import RolloutOptions
from evoscene_trainer.rollout.player import Description, Player
from tests.trainer.rollout import worlds

WORLDS = worlds.__name__
OPTIONS = RolloutOptions(environment="", episodes=1, seed=0)
IMAGE = np.zeros((8, 8, 3), np.uint8)
STILL = np.zeros((4, worlds.WIDTH))


def refused(message):
    return pytest.raises(EvoSceneError, match=re.escape(message))


def started(env):
    one = Player(env, OPTIONS)
    one.start(0, {"head": "cam_high"}, None)
    return one


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("CartPole-v1", "neither metaworld/TASK nor module:function"),
        ("no_such_module:make", "Cannot import the environment"),
        (f"{WORLDS}:absent", "no function called 'absent'"),
        ("gymnasium:make", "Give every parameter a default"),
        (f"{WORLDS}:vector", "not a vector"),
        (f"{WORLDS}:discrete", "action space is Discrete(2)"),
        (f"{WORLDS}:no_images", "is a ndarray, not a dict"),
    ],
)
def test_what_is_no_environment_is_refused(name, message):
    with refused(message):
        Player(make_environment(name), OPTIONS).describe()


@pytest.mark.parametrize("package", ["gymnasium", "mujoco"])
def test_a_missing_extra_is_named(monkeypatch, package):
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, "evoscene_trainer.rollout.meta_world", raising=False)
    with refused(f"{package} is not installed. In EvoScene's folder, run `make install-metaworld`"):
        make_environment("metaworld/push-v3")


def test_the_flat_form_is_read():
    observation = {"observation.images.top": IMAGE, "observation.state": [1, 2], "task": "go"}
    assert contract.read_images(observation, {"head": "top"})["head"] is IMAGE
    assert contract.read_state(observation).tolist() == [1, 2]
    assert contract.read_instruction(observation, worlds.Walk()) == "go"


def test_a_single_image_is_a_policys_only_view(policy):
    cameras = list(contract.read_cameras({"pixels": IMAGE}))
    description = Description(cameras, 14, 14, 30, repeats_layout=True)
    spec = policy.spec.model_copy(update={"views": ("front",)})
    assert check_fit(description, spec, {}) == {"front": "pixels"}
    with refused("cameras (pixels) do not fit"):
        check_fit(description, policy.spec, {})


def test_bad_observations_are_refused():
    with refused("no images, only the keys rgb"):
        contract.read_cameras({"rgb": IMAGE})
    for image in (IMAGE / 255, IMAGE.transpose(2, 0, 1)):
        with refused("Return uint8 RGB"):
            contract.read_images({"pixels": image}, {"head": "pixels"})
    with refused("no state"):
        contract.read_state({"pixels": IMAGE})
    for state in ([np.nan], [[1.0]], {"arm": [1.0]}):
        with refused("one flat array of finite numbers"):
            contract.read_state({"agent_pos": state})
    with refused("Pass --instruction"):
        contract.read_instruction({}, gymnasium.Env())


@pytest.mark.parametrize("value", [None, 0.4, np.nan, "False", [True, False]])
def test_success_must_be_true_or_false(value):
    with refused("Make it True or False"):
        contract.read_success({"success": value})


def test_success_may_be_reported_only_at_the_end():
    env = worlds.Walk(limit=6)
    env.info = lambda: {"is_success": np.array([False])} if env.steps == 6 else {}
    one = started(env)
    one.execute(STILL)
    assert one.execute(STILL) == (False, 6, 0)


def test_an_endless_episode_is_refused(monkeypatch):
    monkeypatch.setattr(player, "LONGEST_EPISODE", 3)
    with refused("Pass --max-steps"):
        started(worlds.Walk(limit=None)).execute(STILL)


def test_images_are_skipped_within_a_chunk_but_never_around_a_wrapper():
    class Lazy(worlds.Walk):
        skipped = 0

        def step_without_images(self, action):
            self.skipped += 1
            return None, *self.step(action)[1:]

    bare, wrapped = Lazy(), Lazy()
    started(bare).execute(STILL)
    started(gymnasium.Wrapper(wrapped)).execute(STILL)
    assert (bare.skipped, wrapped.skipped) == (3, 0)


def test_a_long_video_is_thinned_and_keeps_its_length(monkeypatch):
    monkeypatch.setattr(video, "MOST_FRAMES", 10)
    film = video.Film(fps=10)
    for step in range(33):
        if film.wants(step):
            film.add(step, [IMAGE + np.uint8(7 * step)])
    with Image.open(io.BytesIO(film.encode())) as result:
        durations = []
        for number in range(result.n_frames):
            result.seek(number)
            result.load()
            durations.append(result.info["duration"])
    assert len(durations) == 9
    assert sum(durations) == 3200 + 2 * video.PAUSE_MS
