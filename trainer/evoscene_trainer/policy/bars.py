"""Finds and adds the black bars that some datasets have on two opposite sides of a frame."""

import numpy as np
from jaxtyping import Bool, UInt8
from PIL import Image

from evoscene_schemas.format.record import Record

# The brightest mean that still counts as black, of 255. A video codec leaves noise in a bar.
BLACK = 4

Square = UInt8[np.ndarray, "size size 3"]
# The width of a bar above or below, and of one on the left or right, in pixels of the store's frames.
Widths = tuple[int, int]


class Bars(Record):
    """The bars that one view's training frames had."""

    narrowest: Widths  # Every frame had at least these.
    widest: Widths  # Frames with these were still usual.


def find_bars(frame: Square) -> Widths | None:
    """Measures a frame's bars. Returns None for an all-black frame, which could have any bars."""
    lit_rows = frame.mean(axis=(1, 2)) > BLACK
    lit_columns = frame.mean(axis=(0, 2)) > BLACK
    if not lit_rows.any() or not lit_columns.any():
        return None
    # The narrower end counts, because a dark part of the scene can only widen a bar.
    return min(dark_ends(lit_rows)), min(dark_ends(lit_columns))


def dark_ends(is_lit: Bool[np.ndarray, " line"]) -> tuple[int, int]:
    """Counts the dark lines before the first lit one, and those after the last."""
    return int(is_lit.argmax()), int(is_lit[::-1].argmax())


def lacks_bars(frame: Square, widths: Widths) -> bool:
    """Says whether the frame shows a picture where one of these bars should be.

    Most of a bar's area must be lit, since an arm may reach into a black background that was taken
    for bars.
    """
    rows, columns = widths
    size = len(frame)
    top = frame[:rows]
    bottom = frame[size - rows :]
    left = frame[:, :columns]
    right = frame[:, size - columns :]
    return any(_is_mostly_lit(area) for area in (top, bottom, left, right))


def add_bars(image: UInt8[np.ndarray, "height width 3"], size: int, widths: Widths) -> Square:
    """Resizes the image to fit between the bars of a square frame."""
    rows, columns = widths
    inner_size = (size - 2 * columns, size - 2 * rows)
    picture = Image.fromarray(image).resize(inner_size, Image.Resampling.BILINEAR)
    return np.pad(np.asarray(picture), ((rows, rows), (columns, columns), (0, 0)))


def _is_mostly_lit(area: UInt8[np.ndarray, "height width 3"]) -> bool:
    return area.size > 0 and bool(np.median(area.mean(axis=2)) > BLACK)
