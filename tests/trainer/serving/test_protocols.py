"""The keys of openpi's LIBERO and DROID clients, and which view each camera becomes."""

import numpy as np
import pytest

from evoscene_client import Client
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.robot import Dimension
from evoscene_trainer.policy.normalisation import Vector
from evoscene_trainer.serving.cameras import match_cameras
from evoscene_trainer.serving.options import ServerOptions
from evoscene_trainer.serving.protocols import read_observation
from testkit.serving import observation, serving
from tests.trainer.serving.clients import stock_client

IMAGE, WRIST = LIBERO = ("observation/image", "observation/wrist_image")
DROID = ("observation/exterior_image_1_left", "observation/wrist_image_left")
JOINTS = {"observation/gripper_position": 7.0, "observation/joint_position": np.arange(7.0)}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Of how openpi's client connects.


def seeing(policy, *views):
    return policy.spec.replace(views=views, camera_sets=[views])


def test_flat_keys_get_what_the_python_policy_gives(exported, policy):
    with serving(exported, "--camera", f"right_wrist={WRIST}") as port, Client(port=port) as ours:
        theirs = stock_client(port)
        for chunk in range(2):
            images, state, text = observation(chunk)
            cameras = {IMAGE: images["head"], WRIST: images["right_wrist"], DROID[1]: images["left_wrist"]}
            reply = theirs.infer(cameras | {"observation/state": state, "prompt": text, "episode_step": 4 * chunk})
            assert np.array_equal(reply["actions"], expected := policy.act(images, state, text))
            assert np.array_equal(ours.act(images, state, text).actions, expected)


@pytest.mark.parametrize(
    ("keys", "views"),
    [
        (LIBERO, ("image", "wrist_image")),
        (LIBERO, ("head", "right_wrist")),
        (LIBERO, ("agentview", "eye_in_hand")),
        (DROID, ("exterior_image_1_left", "left_wrist")),
        (DROID, ("exterior_1_left", "wrist_left")),
        (DROID, ("front", "wrist")),
        (("cam_high", "cam_right_wrist", "cam_low"), ("head", "right_wrist")),
        ((*LIBERO, "observation/depth_image"), ("head",)),
    ],
)
def test_a_camera_fills_the_one_view_that_it_can_be(policy, keys, views):
    expected = dict(zip(views, keys, strict=False))
    for order in (keys, keys[::-1]):
        assert match_cameras(order, seeing(policy, *views), {}) == expected


@pytest.mark.parametrize(
    ("keys", "views", "remedy"),
    [
        (LIBERO, ("head", "left_wrist", "right_wrist"), f"--camera left_wrist={WRIST}"),
        (LIBERO, ("front", "side", "wrist"), f"--camera front={IMAGE}"),
        ((IMAGE, DROID[0]), ("head",), f"--camera head={IMAGE}"),
        (LIBERO, ("image", "image2"), f"among {WRIST}, pass --camera VIEW=KEY"),
        (("cam_high", "cam_left_wrist"), ("head", "right_wrist"), "among cam_left_wrist"),
    ],
)
def test_a_camera_is_never_guessed(policy, keys, views, remedy):
    with pytest.raises(EvoSceneError, match=remedy):
        match_cameras(keys, seeing(policy, *views), {})


def test_the_camera_option_comes_before_the_names(policy):
    swapped = {"left_wrist": "right_wrist", "right_wrist": "left_wrist"}
    assert match_cameras(["head", *swapped], policy.spec, swapped) == {"head": "head", **swapped}


def state_of(policy, request, signals, gripper=7):
    dimensions = [Dimension(name=f"d{i}", kind="gripper" if i == gripper else "position") for i in range(8)]
    state = Vector(signals=signals, dimensions=dimensions, centre=[0] * 8, spread=[1] * 8, places=range(8))
    request = request | {IMAGE: observation(0)[0]["head"], "prompt": "go"}
    return read_observation(request, seeing(policy, "head").replace(state=state), ServerOptions()).state.tolist()


def test_droids_state_is_joined_in_the_order_of_training(policy):
    assert state_of(policy, JOINTS, ["observation.state"]) == [0, 1, 2, 3, 4, 5, 6, 7]
    assert state_of(policy, JOINTS, ["gripper_position", "state.joint_position"], 0) == [7, 0, 1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(("signals", "gripper"), [(["observation.state"], 0), (["pose", "gripper_position"], 7)])
def test_droids_state_is_refused_where_training_had_another(policy, signals, gripper):
    with pytest.raises(EvoSceneError, match="Send `observation/state` with: d0, d1"):
        state_of(policy, JOINTS, signals, gripper)


def test_a_ragged_state_is_explained(policy):
    with pytest.raises(EvoSceneError, match="Send a flat array in each"):
        state_of(policy, JOINTS | {"observation/joint_position": np.zeros((1, 7))}, ["observation.state"])
