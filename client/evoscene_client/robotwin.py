"""The three functions that RoboTwin 2.0's `script/eval_policy.py` calls."""

import os
from collections.abc import Mapping
from typing import Any

from .client import DEFAULT_HOST, DEFAULT_PORT, Client, PolicyError

VIEWS = {"head_camera": "head", "left_camera": "left_wrist", "right_camera": "right_wrist"}
GRIPPERS = 2


def get_model(usr_args: Mapping[str, Any]) -> Client:
    host, port = usr_args.get("host") or DEFAULT_HOST, usr_args.get("port") or DEFAULT_PORT
    model = Client(host, int(port), os.environ.get("EVOSCENE_API_KEY"))
    joints = usr_args["left_arm_dim"] + usr_args["right_arm_dim"] + GRIPPERS
    if (trained := len(model.metadata["action"])) != joints:
        model.close()
        raise PolicyError(
            f"The served policy has {trained} action dimensions and this embodiment has {joints}. Serve a policy that "
            "was trained on this embodiment's joint actions."
        )
    return model


def reset_model(model: Client) -> None:
    model.reset()


def eval(task: Any, model: Client, observation: Mapping[str, Any]) -> None:
    """Runs one whole chunk, since the server's prior describes the moment after its last action."""
    images = {VIEWS.get(name, name): camera["rgb"] for name, camera in observation["observation"].items()}
    for action in model.act(images, observation["joint_action"]["vector"], task.get_instruction()).actions:
        task.take_action(action)
