"""Black bars on two opposite sides of a frame: finding them, and putting them on."""

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from evoscene_schemas.format.record import Record

BLACK = 4  # The brightest mean that still counts as black, of 255. A video codec leaves noise in a bar.
Square = UInt8[np.ndarray, "size size 3"]
Widths = tuple[int, int]  # Of a bar above or below, and of one on the left or right, in pixels of the store's frames.


class Bars(Record):
    """What one view's training frames had."""

    narrowest: Widths  # Every frame had at least these.
    widest: Widths  # Frames with these were still usual.


def find_bars(frame: Square) -> Widths | None:
    """None for a frame that is black all over, which could have any bars."""
    lit = [frame.mean(axis=others) > BLACK for others in ((1, 2), (0, 2))]
    if not all(lines.any() for lines in lit):
        return None
    # The narrower end counts, because a dark part of the scene can only widen a bar.
    rows, columns = (int(min(lines.argmax(), lines[::-1].argmax())) for lines in lit)
    return rows, columns


def lacks(frame: Square, widths: Widths) -> bool:
    """Most of a bar's place must be lit, since an arm may reach into a black background that was taken for bars."""
    (rows, columns), size = widths, len(frame)
    places = (frame[:rows], frame[size - rows :], frame[:, :columns], frame[:, size - columns :])
    return any(place.size and np.median(place.mean(axis=2)) > BLACK for place in places)


def between_bars(image: UInt8[np.ndarray, "height width 3"], size: int, widths: Widths) -> Square:
    rows, columns = widths
    picture = Image.fromarray(image).resize((size - 2 * columns, size - 2 * rows), Image.Resampling.BILINEAR)
    return np.pad(np.asarray(picture), ((rows, rows), (columns, columns), (0, 0)))
