"""An episode's rows, and the JSON member that describes one frame to a reader of the tars alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
from jaxtyping import Bool, Float, Shaped

from evoscene_schemas.format.manifest import Settings

PHRASING_SEPARATOR = "\x1f"  # Joins the ways to say one instruction into a single text value.


@dataclass(frozen=True)
class Rows:
    """All that a source holds for an episode, apart from its pixels."""

    signals: dict[str, Shaped[np.ndarray, "frames width"]]
    texts: dict[str, Sequence[str]]
    usable: Bool[np.ndarray, " frames"]

    def joined(self, keys: Sequence[str]) -> Float[np.ndarray, "frames width"]:
        return np.concatenate([self.signals[key] for key in keys], axis=1).astype(np.float32)


class FrameInfo(TypedDict):
    episode: str
    frame: int
    state: list[float]
    action: list[float]
    instruction: str
    repeat: bool  # Here only as a target of the frames before it; it starts a sample in the next shard.
    usable_start: bool
    has_features: bool


def phrasings(text: str) -> list[str]:
    return text.split(PHRASING_SEPARATOR)


def image_member(view: str) -> str:
    return f"{view.lower()}.webp"  # WebDataset lowers the case of what follows the key.


def depth_member(view: str) -> str:
    return f"{view.lower()}.png"


def frame_members(settings: Settings) -> list[str]:
    """The members of a record in the `frames` column, in order."""
    depths = map(depth_member, settings.views if settings.sensor_depth else ())
    return ["json", *map(image_member, settings.views), *depths]


def feature_member(column: str) -> str:
    return f"{column.lower()}.safetensors"
