"""The three functions that RoboTwin 2.0's `script/eval_policy.py` calls."""

import os
from collections.abc import Mapping
from typing import Any

from .client import DEFAULT_HOST, DEFAULT_PORT, Client, PolicyError

VIEWS = {"head_camera": "head", "left_camera": "left_wrist", "right_camera": "right_wrist"}
GRIPPERS = 2


def get_model(usr_args: Mapping[str, Any]) -> Client:
    """Connects to the server, and checks that its policy has this embodiment's number of joints."""
    host = usr_args.get("host") or DEFAULT_HOST
    port = usr_args.get("port") or DEFAULT_PORT
    model = Client(host, int(port), os.environ.get("EVOSCENE_API_KEY"))
    robot_width = usr_args["left_arm_dim"] + usr_args["right_arm_dim"] + GRIPPERS
    policy_width = len(model.metadata["action"])
    if policy_width != robot_width:
        model.close()
        raise PolicyError(
            f"The served policy has {policy_width} action dimensions and this embodiment has {robot_width}. "
            "Serve a policy that was trained on this embodiment's joint actions."
        )
    return model


def reset_model(model: Client) -> None:
    """Starts a new episode."""
    model.reset()


def eval(task: Any, model: Client, observation: Mapping[str, Any]) -> None:
    """Asks for one chunk of actions, and executes all of it.

    The server's prior describes the moment after the last action, so the chunk must not be cut short.
    """
    images = {}
    for camera_name, camera in observation["observation"].items():
        view = VIEWS.get(camera_name, camera_name)
        images[view] = camera["rgb"]
    state = observation["joint_action"]["vector"]
    reply = model.act(images, state, task.get_instruction())
    for action in reply.actions:
        task.take_action(action)
