"""What the reader gives a trainer."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, UInt8
from torch import Tensor


@dataclass(frozen=True)
class Sample:
    """Holds one chunk of an episode, with all that the objective needs."""

    episode: str
    frame: int
    images: UInt8[Tensor, "view 3 size size"]  # RGB.
    state: Float[Tensor, " state"]  # In the source's units, as are the actions.
    actions: Float[Tensor, "horizon action"]
    # False where an action is only padding, and must not be trained on.
    has_loss: Bool[Tensor, "horizon action"]
    instruction: str
    # Each teacher's features now, and then at each key frame. Empty for a chunk off the stride.
    targets: dict[str, Float[Tensor, "1+keys view token width"]]


def channels_first(images: UInt8[np.ndarray, "view size size 3"]) -> UInt8[Tensor, "view 3 size size"]:
    """Puts decoded images into the order of axes that a sample has."""
    return torch.from_numpy(images).permute(0, 3, 1, 2).contiguous()
