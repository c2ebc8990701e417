"""Decides which of a request's or an environment's cameras is which of the policy's views.

A view takes the key that `--camera` gives it, or else the camera of its name. openpi's four
stock keys name only a kind of camera, so each of those is the policy's view of that kind, if there
is just one.
"""

import re
from collections.abc import Collection, Mapping, Sequence

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.text import listing
from evoscene_trainer.policy.spec import PolicySpec

LINGBOT_PREFIX = "observation.images."
FLAT_PREFIX = "observation/"
FILLER_WORDS = {"image", "images", "cam", "camera", "rgb"}
ARM_WORDS = {"wrist", "hand", "gripper"}
SCENE_WORDS = {"head", "top", "overhead", "front", "side", "base", "main", "exterior", "agentview"}
# From openpi's LIBERO and DROID clients. DROID's "left" is a stereo camera's lens, and not an arm.
STOCK_KEYS = {
    "observation/image": "scene",
    "observation/exterior_image_1_left": "scene",
    "observation/wrist_image": "arm",
    "observation/wrist_image_left": "arm",
}
LONGEST_SHOWN_KEY = 100  # In characters. A client could send a key of any length.


def match_cameras(keys: Collection[str], spec: PolicySpec, chosen: Mapping[str, str]) -> dict[str, str]:
    """Returns the request's key for each view. `chosen` holds what `--camera` gave.

    Cameras that the policy was not trained on are left out.
    """
    matches = _match_exact_names(keys, spec.views, chosen)
    unchosen_views = [view for view in spec.views if view not in chosen]
    _add_similar_names(matches, keys, unchosen_views)
    _add_stock_keys(matches, keys, unchosen_views)

    unused = [key[:LONGEST_SHOWN_KEY] for key in _unmatched_keys(keys, matches)]
    remedy = ""
    if unused:
        remedy = f"If one of them is among {listing(unused)}, pass --camera VIEW=KEY."
    spec.check_views(matches, remedy)
    return matches


def _match_exact_names(keys: Collection[str], views: Sequence[str], chosen: Mapping[str, str]) -> dict[str, str]:
    by_choice = {}
    for view, name in chosen.items():
        for key in keys:
            if name in (key, _camera_name(key)):
                by_choice[view] = key

    # A view's own name always counts, so that EvoScene's client works beside those that need --camera.
    by_name = {}
    for key in _unmatched_keys(keys, by_choice):
        name = _camera_name(key)
        if name in views:
            by_name[name] = key
    return by_name | by_choice


def _add_similar_names(matches: dict[str, str], keys: Collection[str], views: Sequence[str]) -> None:
    """Matches each remaining key whose distinctive words are those of exactly one view."""
    for key in _unmatched_keys(keys, matches):
        words = _distinctive_words(_camera_name(key))
        if not words:
            continue
        candidates = [view for view in views if _distinctive_words(view) == words]
        if len(candidates) != 1:
            continue
        view = candidates[0]
        if view in matches:
            raise EvoSceneError(
                f"Two cameras, {matches[view]} and {key}, are the view {view}. "
                f"Send only one, or pass --camera {view}=KEY."
            )
        matches[view] = key


def _add_stock_keys(matches: dict[str, str], keys: Collection[str], views: Sequence[str]) -> None:
    """Matches each remaining stock key of openpi's to the one remaining view of its kind."""
    stock_keys = [key for key in _unmatched_keys(keys, matches) if key in STOCK_KEYS]
    for key in stock_keys:
        kind = STOCK_KEYS[key]
        candidates = [view for view in views if view not in matches and _kind(view) == kind]
        if not candidates:
            continue
        rivals = [other for other in stock_keys if STOCK_KEYS[other] == kind]
        if len(candidates) > 1 or len(rivals) > 1:
            raise EvoSceneError(
                f"Cannot tell how {' and '.join(rivals)} should fill the views {', '.join(candidates)}. "
                f"Say it, as in `--camera {candidates[0]}={key}`."
            )
        matches[candidates[0]] = key


def _unmatched_keys(keys: Collection[str], matches: Mapping[str, str]) -> list[str]:
    return [key for key in keys if key not in matches.values()]


def _camera_name(key: str) -> str:
    return key.removeprefix(LINGBOT_PREFIX).removeprefix(FLAT_PREFIX)


def _distinctive_words(name: str) -> set[str]:
    """`cam_left_wrist` and `wrist_image_left` both give {left, wrist}."""
    words = set(re.findall(r"[^\W_]+", name.lower())) - FILLER_WORDS
    if words == {"high"}:  # ALOHA's `cam_high`.
        return {"head"}
    return words


def _kind(view: str) -> str | None:
    words = _distinctive_words(view)
    if words & ARM_WORDS:
        return "arm"
    if words & SCENE_WORDS:
        return "scene"
    return None
