"""Reads an observation from a request, which may have any of three forms.

LingBot-VLA's     observation.images.NAME    observation.state    task
openpi's nested   images: {NAME: ...}        state                prompt
openpi's flat     observation/NAME           observation/state    prompt

Whatever a client sent is checked here or by the policy.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.policy.normalisation import Vector
from evoscene_trainer.policy.spec import PolicySpec
from evoscene_trainer.serving.cameras import FLAT_PREFIX, LINGBOT_PREFIX, match_cameras
from evoscene_trainer.serving.options import ServerOptions

FLAT_STATE = "observation/state"
# In the order that openpi joins them.
DROID_STATE = ("observation/joint_position", "observation/gripper_position")
# In bytes. Attention is quadratic, so one long text could stall every client.
LONGEST_INSTRUCTION = 4096

Request = Mapping[Any, Any]  # As the client sent it, so even a key may be of any type.


class Observation(NamedTuple):
    """What a request says, in one form for all clients. The policy checks the images and the state."""

    images: dict[str, Any]  # By view.
    state: Any
    instruction: str
    step: int | None  # How many actions the robot has executed in this episode, if the client tells.
    from_openpi: bool


def read_observation(request: Request, spec: PolicySpec, options: ServerOptions) -> Observation:
    """Recognises the request's form, and takes the images, the state and the instruction from it."""
    flat_fields = _fields_with_prefix(request, FLAT_PREFIX)
    if "images" in request:
        cameras, state = _read_nested(request, spec)
    elif flat_fields:
        cameras, state = _read_flat(flat_fields, spec)
    else:
        cameras, state = _read_lingbot(request, spec)
    from_openpi = "images" in request or bool(flat_fields)

    images = {}
    for view, key in match_cameras(cameras, spec, options.cameras).items():
        images[view] = _channels_last(cameras[key]) if from_openpi else cameras[key]

    text_key = "prompt" if from_openpi else "task"
    instruction = _read_instruction(request, text_key, default=options.instruction)
    step = read_count(request, "episode_step")
    return Observation(images, state, instruction, step, from_openpi)


def read_count(request: Request, key: str) -> int | None:
    """Returns a field that must be a whole number from 0, or None if the request has no such field."""
    value = request.get(key)
    if value is None:
        return None
    if type(value) is not int or value < 0:  # `isinstance` would let a boolean pass.
        raise EvoSceneError(f"`{key}` is not a count. Send a whole number from 0, or leave it out.")
    return value


def read_flag(request: Request, key: str) -> bool:
    """Returns a field that must be true or false. One that is absent is false."""
    value = request.get(key)
    if not isinstance(value, int | None):
        raise EvoSceneError(f"`{key}` is neither true nor false. Send a boolean.")
    return bool(value)


def _read_nested(request: Request, spec: PolicySpec) -> tuple[dict[str, Any], Any]:
    if not isinstance(request["images"], dict):
        raise EvoSceneError("`images` is not a map. Send each camera's image under its name.")
    cameras = _fields_with_prefix(request["images"], "")
    return cameras, _read_state(request, "state", spec)


def _read_flat(fields: Mapping[str, Any], spec: PolicySpec) -> tuple[dict[str, Any], Any]:
    cameras = {key: value for key, value in fields.items() if _may_be_camera(key, value)}
    state_keys = _flat_state_keys(fields, spec.state)
    return cameras, _concatenate_state(fields, state_keys)


def _read_lingbot(request: Request, spec: PolicySpec) -> tuple[dict[str, Any], Any]:
    cameras = _fields_with_prefix(request, LINGBOT_PREFIX)
    return cameras, _read_state(request, "observation.state", spec)


def _fields_with_prefix(fields: Request, prefix: str) -> dict[str, Any]:
    """Leaves out the keys that are not text."""
    selected = {}
    for key, value in fields.items():
        if isinstance(key, str) and key.startswith(prefix):
            selected[key] = value
    return selected


def _may_be_camera(key: str, value: Any) -> bool:
    """A malformed image counts by its name, so that the error says what is wrong with it."""
    return "image" in key or (isinstance(value, np.ndarray) and value.ndim > 1)


def _read_state(request: Request, key: str, spec: PolicySpec) -> Any:
    if key not in request:
        raise EvoSceneError(
            f"The request has no `{key}`. "
            f"Send `{LINGBOT_PREFIX}VIEW`, `observation.state` and `task` as LingBot-VLA does, "
            f"or `{FLAT_PREFIX}VIEW`, `{FLAT_STATE}` and `prompt`, "
            "or `images`, `state` and `prompt`, as openpi does. "
            f"Views: {', '.join(spec.views)}."
        )
    return request[key]


def _flat_state_keys(fields: Mapping[str, Any], state: Vector) -> list[str]:
    """Returns the keys that make up the state, in the order of training."""
    signal_keys = []
    for signal in state.signals:
        last_part = re.split(r"[./]", signal)[-1]
        signal_keys.append(FLAT_PREFIX + last_part)
    are_distinct = len(set(signal_keys)) == len(signal_keys)
    if are_distinct and all(key in fields for key in signal_keys):
        return signal_keys

    if FLAT_STATE in fields:
        return [FLAT_STATE]
    if _may_be_in_droid_order(state) and all(key in fields for key in DROID_STATE):
        return list(DROID_STATE)
    names = ", ".join(dimension.name for dimension in state.dimensions)
    raise EvoSceneError(f"Cannot tell which keys of the request are the state. Send `{FLAT_STATE}` with: {names}.")


def _may_be_in_droid_order(state: Vector) -> bool:
    """One column says nothing of its parts, but a gripper before its end rules out DROID's order."""
    has_early_gripper = any(dimension.kind == "gripper" for dimension in state.dimensions[:-1])
    return len(state.signals) == 1 and not has_early_gripper


def _concatenate_state(fields: Mapping[str, Any], keys: list[str]) -> Any:
    try:
        # A gripper may come as one bare number.
        return np.concatenate([np.atleast_1d(fields[key]) for key in keys])
    except (TypeError, ValueError):
        raise EvoSceneError(f"The state cannot be read from {', '.join(keys)}. Send a flat array in each.") from None


def _channels_last(image: Any) -> Any:
    """openpi's ALOHA clients put the channels first."""
    if isinstance(image, np.ndarray) and image.ndim == 3 and image.shape[0] == 3:
        return np.moveaxis(image, 0, -1)
    return image


def _read_instruction(request: Request, key: str, default: str | None) -> str:
    text = request.get(key, default)
    if isinstance(text, np.ndarray) and text.shape == ():
        text = text.item()
    if not isinstance(text, str):
        raise EvoSceneError(
            f"The request has no text under `{key}`. Send the instruction, or serve with --instruction."
        )
    if len(text.encode()) > LONGEST_INSTRUCTION:
        raise EvoSceneError(f"`{key}` is longer than {LONGEST_INSTRUCTION} bytes. Send a shorter instruction.")
    return text
