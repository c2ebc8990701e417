"""Undoes the `resize_with_pad` of openpi's clients, where the policy's training frames had no such bars."""

from typing import Any

import numpy as np
from jaxtyping import Int, UInt8

from evoscene_trainer.policy.spec import PolicySpec

BLUR = 2  # In pixels of the store's frames. Resizing and a video codec each light the edge of a bar.


class Padding:
    """One connection's. A client pads every frame alike, so its padding is what has been pure black in all of them."""

    def __init__(self, spec: PolicySpec) -> None:
        self._spec = spec
        self._margins: dict[tuple[str, int], Int[np.ndarray, "axis end"]] = {}  # By view and the frame's side.

    def remove(self, view: str, image: Any) -> Any:
        """Only a square can be padded. What is no image at all is left for the policy to refuse."""
        is_square = isinstance(image, np.ndarray) and image.ndim == 3 and image.shape[0] == image.shape[1]
        if self._spec.resize == "pad" or not is_square or image.dtype != np.uint8 or not image.any():
            return image
        side, found = len(image), _black_margins(image)
        margins = self._margins[view, side] = np.minimum(self._margins.get((view, side), found), found)
        kept = []
        for axis, (before, after) in enumerate(margins.tolist()):
            # The picture is centred, with an odd line going after it. Any more black is the scene's.
            width = min(before, after)
            is_foreign = width > self._trained(view, axis) * side
            kept.append(slice(width, side - min(after, width + 1)) if is_foreign else slice(None))
        return image[*kept]

    def _trained(self, view: str, axis: int) -> float:
        """The widest bar that the policy knows, as a share of the side."""
        bars = self._spec.bars.get(view)
        return (bars.widest[axis] + BLUR) / self._spec.image_size if bars and bars.widest[axis] else 0


def _black_margins(image: UInt8[np.ndarray, "side side 3"]) -> Int[np.ndarray, "axis end"]:
    lit = (image.any(axis=others) for others in ((1, 2), (0, 2)))
    return np.array([[lines.argmax(), lines[::-1].argmax()] for lines in lit])
