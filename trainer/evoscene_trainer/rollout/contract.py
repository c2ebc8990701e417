"""Reads what an environment gives: its observations, its instruction and its word on success.

docs/deploying.md states this contract for users.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, UInt8

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.text import listing

ONLY_CAMERA = "pixels"  # The name of the camera, if `pixels` is one image.
IMAGE_PREFIX = "observation.images."
STATE_KEYS = ("agent_pos", "observation.state")
SUCCESS_KEYS = ("is_success", "success")
FORM = 'Return {"pixels": {CAMERA: image}, "agent_pos": state}, for example through a gymnasium.ObservationWrapper.'

Picture = UInt8[np.ndarray, "height width 3"]


class Observation(NamedTuple):
    """All that the policy may know of one moment."""

    images: dict[str, Picture]
    state: Float[np.ndarray, " state"]
    instruction: str


def read_cameras(observation: Any) -> dict[str, Any]:
    """Returns the observation's images by camera. They are not checked, since some may go unused."""
    if not isinstance(observation, Mapping):
        raise EvoSceneError(f"The environment's observation is a {type(observation).__name__}, not a dict. {FORM}")
    pixels = observation.get("pixels", {})
    cameras = dict(pixels) if isinstance(pixels, Mapping) else {ONLY_CAMERA: pixels}
    for key, value in observation.items():
        if str(key).startswith(IMAGE_PREFIX):
            cameras[key.removeprefix(IMAGE_PREFIX)] = value
    if not cameras:
        raise EvoSceneError(f"The environment's observation has no images, only {_keys(observation)}. {FORM}")
    return {str(name): image for name, image in cameras.items()}


def read_images(observation: Any, camera_of_view: Mapping[str, str]) -> dict[str, Picture]:
    """Returns the image for each of the policy's views."""
    cameras = read_cameras(observation)
    images = {}
    for view, camera in camera_of_view.items():
        if camera not in cameras:
            raise EvoSceneError(f"An observation lacks the camera {camera}. Return the same cameras at every step.")
        image = np.asarray(cameras[camera])
        if image.dtype != np.uint8 or image.shape[2:] != (3,) or image.size == 0:
            raise EvoSceneError(
                f"The environment's camera {camera} gives {image.dtype} {image.shape}. "
                "Return uint8 RGB as [height, width, 3]."
            )
        images[view] = image
    return images


def read_state(observation: Mapping[str, Any]) -> Float[np.ndarray, " state"]:
    """Returns the robot's state."""
    key = next((key for key in STATE_KEYS if key in observation), None)
    if key is None:
        raise EvoSceneError(f"The environment's observation has no state, only {_keys(observation)}. {FORM}")
    state = np.asarray(observation[key])
    if state.ndim != 1 or state.dtype.kind not in "biuf" or not np.isfinite(state).all():
        raise EvoSceneError(
            f"The environment's `{key}` is {observation[key]!r:.200}. Return one flat array of finite numbers."
        )
    return state


def read_instruction(observation: Mapping[str, Any], env: Any) -> str:
    """Returns the observation's `task`, or else the environment's `task_description`."""
    text = observation.get("task")
    if not isinstance(text, str) and env.has_wrapper_attr("task_description"):
        text = env.get_wrapper_attr("task_description")
    if not isinstance(text, str) or not text.strip():
        raise EvoSceneError(
            "The environment gives no instruction, as `task` in its observation or as its attribute "
            "`task_description`. Pass --instruction with the text of training."
        )
    return text


def read_success(info: Mapping[str, Any]) -> bool | None:
    """Says whether a step's `info` reports success. Returns None if it says nothing."""
    key = next((key for key in SUCCESS_KEYS if key in info), None)
    if key is None:
        return None
    value = np.asarray(info[key])
    if value.size != 1 or value.item() not in (0, 1):
        raise EvoSceneError(f'The environment\'s info["{key}"] is {info[key]!r:.200}. Make it True or False.')
    return bool(value.item())


def missing_success(info: Mapping[str, Any]) -> EvoSceneError:
    """Makes the error for an episode in which no step said whether it had succeeded."""
    return EvoSceneError(
        f"An episode ended, and the environment never said whether it succeeded. Its last info had {_keys(info)}. "
        'Make `step` set info["is_success"] to True or False.'
    )


def _keys(mapping: Mapping[Any, Any]) -> str:
    return f"the keys {listing([str(key) for key in mapping])}" if mapping else "no keys"
