"""An episode's rows, and the members that make up a record in a tar.

A tar holds one record for each frame. A record is a few files, its members, whose names start with the same key.
The JSON member describes the frame to a reader that has only the tars.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
from jaxtyping import Bool, Float, Shaped

from evoscene_schemas.format.manifest import Settings

PHRASING_SEPARATOR = "\x1f"  # Joins the ways to say one instruction into a single text value.


@dataclass(frozen=True)
class Rows:
    """Holds all that a source has for an episode, apart from its pixels."""

    signals: dict[str, Shaped[np.ndarray, "frames width"]]
    texts: dict[str, Sequence[str]]
    usable: Bool[np.ndarray, " frames"]

    def joined(self, keys: Sequence[str]) -> Float[np.ndarray, "frames width"]:
        """Joins these signals end to end, in float32."""
        return np.concatenate([self.signals[key] for key in keys], axis=1).astype(np.float32)


class FrameInfo(TypedDict):
    """Describes one frame. It is stored as the JSON member of the frame's record."""

    episode: str
    frame: int
    state: list[float]
    action: list[float]
    instruction: str
    repeat: bool  # Here only as a target of the frames before it; it starts a sample in the next shard.
    usable_start: bool
    has_features: bool


def phrasings(text: str) -> list[str]:
    """Splits a text value into the ways to say it. The first one is the default."""
    return text.split(PHRASING_SEPARATOR)


def image_member(view: str) -> str:
    """Names the member that holds a view's image."""
    return f"{view.lower()}.webp"  # WebDataset lowers the case of what follows the key.


def depth_member(view: str) -> str:
    """Names the member that holds a view's sensor depth."""
    return f"{view.lower()}.png"


def frame_members(settings: Settings) -> list[str]:
    """Names the members of a record in the `frames` column, in order."""
    members = ["json"]
    members += [image_member(view) for view in settings.views]
    if settings.sensor_depth:
        members += [depth_member(view) for view in settings.views]
    return members


def feature_member(column: str) -> str:
    """Names the one member of a record in a teacher's column."""
    return f"{column.lower()}.safetensors"
