"""One chunk of an episode, with all that the objective needs."""

from dataclasses import dataclass

from jaxtyping import Bool, Float, UInt8
from torch import Tensor


@dataclass(frozen=True)
class Sample:
    episode: str
    frame: int
    images: UInt8[Tensor, "view 3 size size"]  # RGB.
    state: Float[Tensor, " state"]  # In the source's units, as are the actions.
    actions: Float[Tensor, "horizon action"]
    has_loss: Bool[Tensor, "horizon action"]  # False where an action is only padding, and must not be trained on.
    instruction: str
    targets: dict[str, Float[Tensor, "1+keys view token width"]]  # Now, then each key frame. Empty off the stride.
