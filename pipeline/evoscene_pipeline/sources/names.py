"""The usual names of cameras and columns."""

import re

from evoscene_schemas.record import MAX_NAME_BYTES

VIEWS = ("head", "left_wrist", "right_wrist")
USUAL_SIGNALS = {
    "state": ("observation.state", "state", "observation.qpos", "qpos"),
    "action": ("action", "actions"),
}

_FILLER = {"observation", "observations", "image", "images", "cam", "camera", "rgb", "color", "depth", "depths", "0"}
_USUAL = {
    frozenset(words.split()): view
    for view, spellings in {
        "head": ("head", "high", "top head"),
        "left_wrist": ("left wrist", "left hand"),
        "right_wrist": ("right wrist", "right hand"),
    }.items()
    for words in spellings
}
_ROBOTWIN_WRISTS = {"left_camera": "left_wrist", "right_camera": "right_wrist"}


def camera_words(key: str) -> frozenset[str]:
    """What tells a camera from the others: `observation.images.cam_left_wrist` is {left, wrist}."""
    return frozenset(re.findall(r"[^\W_]+", key.lower())) - _FILLER


def usual_view(key: str) -> str | None:
    return _ROBOTWIN_WRISTS.get(key.rpartition(".")[2]) or _USUAL.get(camera_words(key))


def own_view(key: str) -> str:
    """A camera's own name, in the characters that a tar member's name can hold."""
    name = re.sub(r"[^\w-]+", "_", re.sub(r"^observations?\.(images?\.)?", "", key)).strip("_-")
    return name.encode()[:MAX_NAME_BYTES].decode(errors="ignore") or "camera"
