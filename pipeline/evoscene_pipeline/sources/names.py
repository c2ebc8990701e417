"""The usual names of cameras and columns, and which arrays are pictures."""

import re
from collections.abc import Collection, Mapping
from typing import Literal

from evoscene_schemas.format.record import MAX_NAME_BYTES
from evoscene_schemas.format.robot import words

Shows = Literal["colour", "depth", "either"]  # "either" may be a colour camera, and may be something else.

SMALLEST_IMAGE, SMALLEST_NAMED_IMAGE = 16, 8
VIEWS = ("head", "left_wrist", "right_wrist")
USUAL_SIGNALS = {
    "state": ("observation.state", "state", "observation.qpos", "qpos"),
    "action": ("action", "actions"),
}

_FILLER = {"observation", "observations", "image", "images", "cam", "camera", "rgb", "color", "depth", "depths", "0"}
_USUAL = {
    frozenset(spelling.split()): view
    for view, spellings in {
        "head": ("head", "high", "top head"),
        "left_wrist": ("left wrist", "left hand"),
        "right_wrist": ("right wrist", "right hand"),
    }.items()
    for spelling in spellings
}
_ROBOTWIN_WRISTS = {"left_camera": "left_wrist", "right_camera": "right_wrist"}
_COLOUR_WORDS = {"rgb", "color", "colour"}
_PICTURE_WORDS = _COLOUR_WORDS | {"image", "images", "img", "cam", "camera", "pixels"}
_MEASUREMENT_WORDS = {"intrinsic", "intrinsics", "extrinsic", "extrinsics", "tactile", "touch", "pressure", "force"}
_MEASUREMENT_WORDS |= {"mask", "segmentation", "flow", "normal", "normals", "points", "pointcloud", "cloud", "xyz"}


def camera_words(key: str) -> frozenset[str]:
    """What tells a camera from the others: `observation.images.cam_left_wrist` is {left, wrist}."""
    return frozenset(re.findall(r"[^\W_]+", key.lower())) - _FILLER


def usual_view(key: str) -> str | None:
    return _ROBOTWIN_WRISTS.get(key.rpartition(".")[2]) or _USUAL.get(camera_words(key))


def own_view(key: str) -> str:
    """A camera's own name, in the characters that a tar member's name can hold."""
    name = re.sub(r"[^\w-]+", "_", re.sub(r"^observations?\.(images?\.)?", "", key)).strip("_-")
    return name.encode()[:MAX_NAME_BYTES].decode(errors="ignore") or "camera"


def usual_columns(role: str, keys: Collection[str]) -> list[str]:
    """The column with a usual name for the "state" or the "action", or else its parts, such as `action.joints`."""
    whole = [key for key in USUAL_SIGNALS[role] if key in keys][:1]
    return whole or [key for key in keys if key.startswith(tuple(f"{name}." for name in USUAL_SIGNALS[role]))]


def camera_shows(key: str, is_grey: bool) -> Shows:
    """For what is known to be a picture."""
    if {"depth", "depths"}.isdisjoint(words(key)) or _COLOUR_WORDS.intersection(words(key)):
        return "colour"
    return "depth" if is_grey else "either"


def array_shows(key: str, shape: tuple[int, ...], is_bytes: bool) -> Shows | None:
    """For an array of plain numbers in each row. None if it is no picture, such as a camera's matrix."""
    is_named = not _PICTURE_WORDS.isdisjoint(words(key))
    has_channels = len(shape) == 2 or (len(shape) == 3 and bool({shape[0], shape[2]} & {1, 3, 4}))
    if not has_channels or sorted(shape)[-2] < (SMALLEST_NAMED_IMAGE if is_named else SMALLEST_IMAGE):
        return None
    is_grey = len(shape) == 2 or 1 in shape
    if (shows := camera_shows(key, is_grey)) != "colour" or (is_bytes and not is_grey):
        return shows
    if _MEASUREMENT_WORDS.intersection(words(key)):
        return None
    if is_named and (is_bytes or not is_grey):
        return "colour"
    return None if len(shape) == 2 and not is_named else "either"


def camera_doubts(shown: Mapping[str, Shows]) -> tuple[dict[str, str], frozenset[str]]:
    """Why each doubtful camera must not be taken unasked, and those among them that are surely depth."""
    colours = {camera_words(key) for key, shows in shown.items() if shows == "colour"}
    doubts, spare = {}, set()
    for key in (key for key, shows in shown.items() if shows == "either"):
        if camera_shows(key, is_grey=True) != "depth":
            doubts[key] = f"{key} holds arrays that may be pictures, or other measurements"
            continue
        doubts[key] = f"{key} is named like a depth map, and is not declared as one"
        # It is depth if it is named so and nothing else, or after another camera.
        if key.rpartition(".")[2].lower() == "depth" or camera_words(key) in colours:
            spare.add(key)
    return doubts, frozenset(spare)


def is_bookkeeping(key: str) -> bool:
    """Whether a column counts or labels rows. In `action.index` and `index_finger`, the index is a finger."""
    found = words(key)
    is_counter = found[-1:] == ("index",) and not key.startswith("action.")
    return is_counter or found[-1:] == ("timestamp",) or found[-2:] == ("is", "pad") or "annotation" in found
