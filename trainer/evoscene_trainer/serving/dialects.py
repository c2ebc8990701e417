"""Reads an observation in LingBot-VLA's or openpi's form. Whatever a client sent is checked here or by the policy."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import UInt8

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.policy.spec import PolicySpec

IMAGE_PREFIX = "observation.images."
ALIASES = {"cam_high": "head", "cam_left_wrist": "left_wrist", "cam_right_wrist": "right_wrist"}
LONGEST_INSTRUCTION = 4096  # In bytes. Attention is quadratic, so one long text could stall every client.


class Observation(NamedTuple):
    images: dict[str, Any]  # By view.
    state: Any
    instruction: str
    step: int | None  # The actions that the robot has executed in this episode, if the client tells.
    from_openpi: bool


def read_observation(request: Mapping[Any, Any], spec: PolicySpec, default_instruction: str | None) -> Observation:
    from_openpi = "images" in request
    if from_openpi:
        if not isinstance(request["images"], dict):
            raise EvoSceneError("`images` is not a map. Send each camera's image under its name.")
        cameras, state_key, text_key = request["images"], "state", "prompt"
    else:
        keys = (key for key in request if isinstance(key, str) and key.startswith(IMAGE_PREFIX))
        cameras = {key.removeprefix(IMAGE_PREFIX): request[key] for key in keys}
        state_key, text_key = "observation.state", "task"
    if state_key not in request:
        raise EvoSceneError(
            f"The request has no `{state_key}`. Send `{IMAGE_PREFIX}VIEW`, `observation.state` and `task` as "
            f"LingBot-VLA does, or `images`, `state` and `prompt` as openpi does. Views: {', '.join(spec.views)}."
        )
    images = _by_view(cameras, spec)
    if from_openpi:
        padded_by_client = spec.resize == "stretch" and not request.get("keep_bars")
        images = {view: _as_from_camera(image, padded_by_client) for view, image in images.items()}
    instruction = _instruction(request.get(text_key, default_instruction), text_key)
    return Observation(images, request[state_key], instruction, whole_number(request, "episode_step"), from_openpi)


def whole_number(request: Mapping[Any, Any], key: str) -> int | None:
    value = request.get(key)
    if value is not None and (type(value) is not int or value < 0):
        raise EvoSceneError(f"`{key}` is not a count. Send a whole number from 0, or leave it out.")
    return value


def _by_view(cameras: Mapping[Any, Any], spec: PolicySpec) -> dict[str, Any]:
    """Leaves out the cameras that the policy was not trained on."""
    images = {}
    for name, image in cameras.items():
        view = name if name in spec.views else ALIASES.get(name)
        if view in images:
            raise EvoSceneError(f"Two cameras of the request are the view {view}. Send only one.")
        if view in spec.views:
            images[view] = image
    return images


def _as_from_camera(image: Any, remove_bars: bool) -> Any:
    """openpi's clients put the channels first, and most of them pad the frame to a square."""
    if not isinstance(image, np.ndarray) or image.ndim != 3:
        return image
    image = np.moveaxis(image, 0, -1) if image.shape[0] == 3 else image
    return _without_bars(image) if remove_bars and image.shape[0] == image.shape[1] else image


def _without_bars(square: UInt8[np.ndarray, "side side 3"]) -> UInt8[np.ndarray, "height width 3"]:
    """Undoes `resize_with_pad`, whose bars are pure black, on two opposite sides, and equal to within a pixel."""
    rows, columns = (np.flatnonzero(square.any(axis=others)) for others in ((1, 2), (0, 2)))
    if not len(rows):
        return square
    inner = square[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    centred = [rows[0], columns[0]] == [(len(square) - side) // 2 for side in inner.shape[:2]]
    return inner if centred and len(square) in inner.shape[:2] else square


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
