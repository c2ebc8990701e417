"""Reads an observation in any of three forms. Whatever a client sent is checked here or by the policy.

LingBot-VLA's     observation.images.NAME    observation.state    task
openpi's nested   images: {NAME: ...}        state                prompt
openpi's flat     observation/NAME           observation/state    prompt
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.policy.normalisation import Vector
from evoscene_trainer.policy.spec import PolicySpec
from evoscene_trainer.serving.cameras import FLAT_PREFIX, LINGBOT_PREFIX, match_cameras
from evoscene_trainer.serving.options import Options

FLAT_STATE = "observation/state"
DROID_STATE = ("observation/joint_position", "observation/gripper_position")  # In the order that openpi joins them.
LONGEST_INSTRUCTION = 4096  # In bytes. Attention is quadratic, so one long text could stall every client.


class Observation(NamedTuple):
    images: dict[str, Any]  # By view.
    state: Any
    instruction: str
    step: int | None  # The actions that the robot has executed in this episode, if the client tells.
    from_openpi: bool


def read_observation(request: Mapping[Any, Any], spec: PolicySpec, options: Options) -> Observation:
    flat = _under(FLAT_PREFIX, request)
    from_openpi = "images" in request or bool(flat)
    if "images" in request:
        if not isinstance(request["images"], dict):
            raise EvoSceneError("`images` is not a map. Send each camera's image under its name.")
        cameras, state = _under("", request["images"]), _state(request, "state", spec)
    elif flat:
        cameras = {key: value for key, value in flat.items() if _may_be_camera(key, value)}
        state = _joined(flat, _flat_state_keys(flat, spec.state))
    else:
        cameras, state = _under(LINGBOT_PREFIX, request), _state(request, "observation.state", spec)
    images = {view: cameras[key] for view, key in match_cameras(cameras, spec, options.cameras).items()}
    if from_openpi:
        images = {view: _channels_last(image) for view, image in images.items()}
    text_key = "prompt" if from_openpi else "task"
    instruction = _instruction(request.get(text_key, options.instruction), text_key)
    return Observation(images, state, instruction, whole_number(request, "episode_step"), from_openpi)


def whole_number(request: Mapping[Any, Any], key: str) -> int | None:
    value = request.get(key)
    if value is not None and (type(value) is not int or value < 0):
        raise EvoSceneError(f"`{key}` is not a count. Send a whole number from 0, or leave it out.")
    return value


def flag(request: Mapping[Any, Any], key: str) -> bool:
    value = request.get(key)
    if not isinstance(value, int | None):
        raise EvoSceneError(f"`{key}` is neither true nor false. Send a boolean.")
    return bool(value)


def _under(prefix: str, fields: Mapping[Any, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if isinstance(key, str) and key.startswith(prefix)}


def _may_be_camera(key: str, value: Any) -> bool:
    """A malformed image counts by its name, so that the error says what is wrong with it."""
    return "image" in key or (isinstance(value, np.ndarray) and value.ndim > 1)


def _state(request: Mapping[Any, Any], key: str, spec: PolicySpec) -> Any:
    if key not in request:
        raise EvoSceneError(
            f"The request has no `{key}`. Send `{LINGBOT_PREFIX}VIEW`, `observation.state` and `task` as LingBot-VLA "
            f"does, or `{FLAT_PREFIX}VIEW`, `{FLAT_STATE}` and `prompt`, or `images`, `state` and `prompt`, as openpi "
            f"does. Views: {', '.join(spec.views)}."
        )
    return request[key]


def _flat_state_keys(flat: Mapping[str, Any], state: Vector) -> list[str]:
    """The keys that make up the state, in the order of training."""
    namesakes = [FLAT_PREFIX + re.split(r"[./]", signal)[-1] for signal in state.signals]
    if len(set(namesakes)) == len(namesakes) and all(key in flat for key in namesakes):
        return namesakes
    if FLAT_STATE in flat:
        return [FLAT_STATE]
    # One column says nothing of its parts, but a gripper before its end shows that the order is not DROID's.
    in_droids_order = len(state.signals) == 1 and all(d.kind != "gripper" for d in state.dimensions[:-1])
    if in_droids_order and all(key in flat for key in DROID_STATE):
        return list(DROID_STATE)
    names = ", ".join(dimension.name for dimension in state.dimensions)
    raise EvoSceneError(f"Cannot tell which keys of the request are the state. Send `{FLAT_STATE}` with: {names}.")


def _joined(flat: Mapping[str, Any], keys: list[str]) -> Any:
    try:
        return np.concatenate([np.atleast_1d(flat[key]) for key in keys])  # A gripper may come as one bare number.
    except (TypeError, ValueError):
        raise EvoSceneError(f"The state cannot be read from {', '.join(keys)}. Send a flat array in each.") from None


def _channels_last(image: Any) -> Any:
    """openpi's ALOHA clients put the channels first."""
    is_first = isinstance(image, np.ndarray) and image.ndim == 3 and image.shape[0] == 3
    return np.moveaxis(image, 0, -1) if is_first else image


def _instruction(text: Any, key: str) -> str:
    if isinstance(text, np.ndarray) and text.shape == ():
        text = text.item()
    if not isinstance(text, str):
        raise EvoSceneError(
            f"The request has no text under `{key}`. Send the instruction, or serve with --instruction."
        )
    if len(text.encode()) > LONGEST_INSTRUCTION:
        raise EvoSceneError(f"`{key}` is longer than {LONGEST_INSTRUCTION} bytes. Send a shorter instruction.")
    return text
