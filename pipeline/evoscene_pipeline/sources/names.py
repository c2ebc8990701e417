"""Knows the usual names of cameras and columns, and tells which arrays are pictures."""

import re
from collections.abc import Collection, Mapping
from typing import Literal

from evoscene_schemas.format.record import MAX_NAME_BYTES
from evoscene_schemas.format.robot import words

# What a picture shows. "either" may be a colour camera, and may be something else.
Shows = Literal["colour", "depth", "either"]

# In pixels, for the shorter side. An array that is named like a picture may be smaller.
SMALLEST_IMAGE = 16
SMALLEST_NAMED_IMAGE = 8
VIEWS = ("head", "left_wrist", "right_wrist")
USUAL_SIGNALS = {
    "state": ("observation.state", "state", "observation.qpos", "qpos"),
    "action": ("action", "actions"),
}

_FILLER = {"observation", "observations", "image", "images", "cam", "camera", "rgb", "color", "depth", "depths", "0"}
_VIEW_BY_WORDS = {
    frozenset({"head"}): "head",
    frozenset({"high"}): "head",
    frozenset({"top", "head"}): "head",
    frozenset({"left", "wrist"}): "left_wrist",
    frozenset({"left", "hand"}): "left_wrist",
    frozenset({"right", "wrist"}): "right_wrist",
    frozenset({"right", "hand"}): "right_wrist",
}
_ROBOTWIN_WRISTS = {"left_camera": "left_wrist", "right_camera": "right_wrist"}
_DEPTH_WORDS = {"depth", "depths"}
_COLOUR_WORDS = {"rgb", "color", "colour"}
_PICTURE_WORDS = _COLOUR_WORDS | {"image", "images", "img", "cam", "camera", "pixels"}
_MEASUREMENT_WORDS = {"intrinsic", "intrinsics", "extrinsic", "extrinsics", "tactile", "touch", "pressure", "force"}
_MEASUREMENT_WORDS |= {"mask", "segmentation", "flow", "normal", "normals", "points", "pointcloud", "cloud", "xyz"}


def camera_words(key: str) -> frozenset[str]:
    """Returns the words that tell a camera apart: `observation.images.cam_left_wrist` gives {left, wrist}."""
    return frozenset(re.findall(r"[^\W_]+", key.lower())) - _FILLER


def view_name(key: str) -> str:
    """Returns the usual view that a camera's key stands for, or else the camera's own name."""
    last_part = key.rpartition(".")[2]
    usual_view = _ROBOTWIN_WRISTS.get(last_part) or _VIEW_BY_WORDS.get(camera_words(key))
    if usual_view:
        return usual_view
    name = re.sub(r"^observations?\.(images?\.)?", "", key)
    # It becomes part of a tar member's name, which limits its characters and its length.
    name = re.sub(r"[^\w-]+", "_", name).strip("_-")
    name = name.encode()[:MAX_NAME_BYTES].decode(errors="ignore")
    return name or "camera"


def usual_columns(role: str, keys: Collection[str]) -> list[str]:
    """Returns the column with a usual name for the "state" or the "action".

    If there is none, it returns the parts of one, such as `action.joints`.
    """
    for name in USUAL_SIGNALS[role]:
        if name in keys:
            return [name]
    prefixes = tuple(f"{name}." for name in USUAL_SIGNALS[role])
    return [key for key in keys if key.startswith(prefixes)]


def camera_shows(key: str, is_grey: bool) -> Shows:
    """Tells by its name what a column shows that is known to hold pictures."""
    if not _is_named_like_depth(key):
        return "colour"
    return "depth" if is_grey else "either"


def array_shows(key: str, shape: tuple[int, ...], is_bytes: bool) -> Shows | None:
    """Tells what a column shows that holds an array of plain numbers in each row.

    It returns None if the array is no picture, such as a camera's matrix.
    """
    is_named_like_picture = _has_word(key, _PICTURE_WORDS)
    smallest_side = SMALLEST_NAMED_IMAGE if is_named_like_picture else SMALLEST_IMAGE
    if not _is_shaped_like_picture(shape, smallest_side):
        return None

    is_grey = len(shape) == 2 or 1 in shape
    if _is_named_like_depth(key):
        return camera_shows(key, is_grey)
    if is_bytes and not is_grey:
        return "colour"
    if _has_word(key, _MEASUREMENT_WORDS):
        return None
    if is_named_like_picture:
        return "colour" if is_bytes or not is_grey else "either"
    return None if len(shape) == 2 else "either"


def camera_doubts(shown: Mapping[str, Shows]) -> tuple[dict[str, str], frozenset[str]]:
    """Returns why each doubtful camera must not be taken unasked, and those that are surely depth."""
    colour_cameras = {camera_words(key) for key, shows in shown.items() if shows == "colour"}
    doubts = {}
    surely_depth = set()
    for key, shows in shown.items():
        if shows != "either":
            continue
        if not _is_named_like_depth(key):
            doubts[key] = f"{key} holds arrays that may be pictures, or other measurements"
            continue
        doubts[key] = f"{key} is named like a depth map, and is not declared as one"
        # It is depth if it is named so and nothing else, or is named after another camera.
        last_part = key.rpartition(".")[2]
        if last_part.lower() == "depth" or camera_words(key) in colour_cameras:
            surely_depth.add(key)
    return doubts, frozenset(surely_depth)


def is_bookkeeping(key: str) -> bool:
    """Tells whether a column only counts or labels rows."""
    key_words = words(key)
    # In `action.index` and `index_finger`, the index is a finger.
    if key_words[-1:] == ("index",) and not key.startswith("action."):
        return True
    return key_words[-1:] == ("timestamp",) or key_words[-2:] == ("is", "pad") or "annotation" in key_words


def _has_word(key: str, wanted: set[str]) -> bool:
    return not wanted.isdisjoint(words(key))


def _is_named_like_depth(key: str) -> bool:
    return _has_word(key, _DEPTH_WORDS) and not _has_word(key, _COLOUR_WORDS)


def _is_shaped_like_picture(shape: tuple[int, ...], smallest_side: int) -> bool:
    if len(shape) not in (2, 3):
        return False
    channel_counts = (1, 3, 4)
    if len(shape) == 3 and shape[0] not in channel_counts and shape[2] not in channel_counts:
        return False
    shorter_side = sorted(shape)[-2]
    return shorter_side >= smallest_side
