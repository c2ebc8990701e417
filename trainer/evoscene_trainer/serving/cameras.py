"""Which of a request's cameras is which of the policy's views.

A view takes the key that `serve --camera` gives it, or else the camera of its name. openpi's four stock keys name only
a kind of camera, so each of those is the policy's view of that kind, if there is just one.
"""

import re
from collections.abc import Collection, Mapping

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.text import listing
from evoscene_trainer.policy.spec import PolicySpec

LINGBOT_PREFIX, FLAT_PREFIX = "observation.images.", "observation/"
FILLER = {"image", "images", "cam", "camera", "rgb"}
ON_ARM = {"wrist", "hand", "gripper"}
ON_SCENE = {"head", "top", "overhead", "front", "side", "base", "main", "exterior", "agentview"}
# From openpi's LIBERO and DROID clients. DROID's "left" is a stereo camera's lens, and not an arm.
STOCK_KEYS = {
    "observation/image": "scene",
    "observation/exterior_image_1_left": "scene",
    "observation/wrist_image": "arm",
    "observation/wrist_image_left": "arm",
}


def match_cameras(keys: Collection[str], spec: PolicySpec, chosen: Mapping[str, str]) -> dict[str, str]:
    """The key for each view. Cameras that the policy was not trained on are left out."""
    found = {view: key for view, name in chosen.items() for key in keys if name in (key, _name(key))}
    # A view's own name always counts, so that EvoScene's client works beside those that need --camera.
    own = {_name(key): key for key in keys if key not in found.values() and _name(key) in spec.views}
    found = own | found
    open_views = [view for view in spec.views if view not in chosen]
    for key in [key for key in keys if key not in found.values()]:
        namesakes = [view for view in open_views if _words(view) and _words(view) == _words(_name(key))]
        if len(namesakes) == 1:
            if (view := namesakes[0]) in found:
                raise EvoSceneError(
                    f"Two cameras of the request, {found[view]} and {key}, are the view {view}. Send only one, or "
                    f"serve with --camera {view}=KEY."
                )
            found[view] = key
    stock = [key for key in keys if key in STOCK_KEYS and key not in found.values()]
    for key in stock:
        alike = [view for view in open_views if view not in found and _kind(view) == STOCK_KEYS[key]]
        rivals = [other for other in stock if STOCK_KEYS[other] == STOCK_KEYS[key]]
        if alike and max(len(alike), len(rivals)) > 1:
            raise EvoSceneError(
                f"Cannot tell how {' and '.join(rivals)} should fill the views {', '.join(alike)}. Say it, as in "
                f"`serve --camera {alike[0]}={key}`."
            )
        found |= dict.fromkeys(alike, key)
    unused = [key[:100] for key in keys if key not in found.values()]
    remedy = f"If one of them is among {listing(unused)}, serve with --camera VIEW=KEY." if unused else ""
    spec.check_views(found, remedy)
    return found


def _name(key: str) -> str:
    return key.removeprefix(LINGBOT_PREFIX).removeprefix(FLAT_PREFIX)


def _words(name: str) -> set[str]:
    """What tells a camera from the others: `cam_left_wrist` and `wrist_image_left` are both {left, wrist}."""
    words = set(re.findall(r"[^\W_]+", name.lower())) - FILLER
    return {"head"} if words == {"high"} else words


def _kind(view: str) -> str | None:
    if _words(view) & ON_ARM:
        return "arm"
    return "scene" if _words(view) & ON_SCENE else None
