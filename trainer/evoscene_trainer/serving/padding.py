"""Undoes the `resize_with_pad` of openpi's clients, where the training frames had no such bars."""

from typing import Any

import numpy as np
from jaxtyping import Int, UInt8

from evoscene_trainer.policy.bars import dark_ends
from evoscene_trainer.policy.spec import PolicySpec

BLUR = 2  # In pixels of the store's frames. Resizing and a video codec each light the edge of a bar.

Margins = Int[np.ndarray, "axis end"]  # [[top, bottom], [left, right]], in pixels.


class Padding:
    """Learns how one connection's images are padded, and crops that padding off.

    A client pads every frame alike, so its padding is what has been pure black in all of them.
    """

    def __init__(self, spec: PolicySpec) -> None:
        self._spec = spec
        self._margins: dict[tuple[str, int], Margins] = {}  # By view and the image's side.

    def remove(self, view: str, image: Any) -> Any:
        """Returns the image without its padding.

        A value that is no image at all comes back as it is, for the policy to refuse.
        """
        if self._spec.resize == "pad" or not _may_be_padded(image):
            return image
        side = len(image)
        margins = _black_margins(image)
        if (view, side) in self._margins:
            margins = np.minimum(self._margins[view, side], margins)
        self._margins[view, side] = margins

        (top, bottom), (left, right) = margins.tolist()
        rows = _picture_span(side, top, bottom, self._widest_trained_bar(view, axis=0))
        columns = _picture_span(side, left, right, self._widest_trained_bar(view, axis=1))
        return image[rows, columns]

    def _widest_trained_bar(self, view: str, axis: int) -> float:
        """Returns the widest bar that the policy knows, as a share of the side."""
        bars = self._spec.bars.get(view)
        if bars is None or bars.widest[axis] == 0:
            return 0
        return (bars.widest[axis] + BLUR) / self._spec.image_size


def _may_be_padded(image: Any) -> bool:
    """Only a square can be padded, and an all-black one shows nothing of its padding."""
    if not isinstance(image, np.ndarray) or image.ndim != 3 or image.dtype != np.uint8:
        return False
    return image.shape[0] == image.shape[1] and bool(image.any())


def _black_margins(image: UInt8[np.ndarray, "side side 3"]) -> Margins:
    lit_rows = np.asarray(image.any(axis=(1, 2)))
    lit_columns = np.asarray(image.any(axis=(0, 2)))
    return np.array([dark_ends(lit_rows), dark_ends(lit_columns)])


def _picture_span(side: int, black_before: int, black_after: int, trained_share: float) -> slice:
    """Returns the lines to keep along one axis: all of them, if training had bars as wide."""
    # The picture is centred, with an odd line going after it. Any more black belongs to the scene.
    before = min(black_before, black_after)
    after = min(black_after, before + 1)
    if before > trained_share * side:
        return slice(before, side - after)
    return slice(None)
