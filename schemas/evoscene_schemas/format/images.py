"""The one resize that building and serving share, and the lossless encodings of the `frames` column."""

from io import BytesIO
from typing import Literal

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

Resize = Literal["stretch", "pad"]
MILLIMETRES_PER_METRE = 1000


def resize_image(rgb: UInt8[np.ndarray, "height width 3"], size: int, mode: Resize) -> UInt8[np.ndarray, "size size 3"]:
    """Resizes an image to a square, with Pillow's bilinear filter on uint8 as LingBot-VLA's server does."""
    image = Image.fromarray(rgb)
    return np.array(_to_square(image, size, mode, Image.Resampling.BILINEAR))


def resize_depth(metres: Float[np.ndarray, "height width"], size: int, mode: Resize) -> Float[np.ndarray, "size size"]:
    """Resizes a depth map to a square.

    It takes the nearest neighbour, because a blend of two surfaces, or of a surface and a hole, is neither.
    """
    image = Image.fromarray(metres.astype(np.float32))
    return np.array(_to_square(image, size, mode, Image.Resampling.NEAREST))


def encode_image(rgb: UInt8[np.ndarray, "size size 3"]) -> bytes:
    """Encodes an image as lossless WebP, whose fastest setting is both smaller than PNG and quicker to decode."""
    encoded = BytesIO()
    Image.fromarray(rgb).save(encoded, "WEBP", lossless=True, method=0, quality=0)
    return encoded.getvalue()


def decode_image(encoded: bytes, size: int) -> UInt8[np.ndarray, "size size 3"]:
    """Decodes the output of `encode_image`. An image of another size is a ValueError."""
    return _decode(encoded, "WEBP", size)


def encode_depth(metres: Float[np.ndarray, "size size"]) -> bytes:
    """Encodes a depth map as a 16-bit PNG in millimetres.

    Zero is a hole, and any reading that 16 bits cannot hold becomes one.
    """
    millimetres = np.rint(metres * MILLIMETRES_PER_METRE)
    is_measured = (millimetres > 0) & (millimetres < 2**16)
    pixels = np.where(is_measured, millimetres, 0).astype(np.uint16)
    encoded = BytesIO()
    Image.fromarray(pixels).save(encoded, "PNG", compress_level=1)
    return encoded.getvalue()


def decode_depth(encoded: bytes, size: int) -> Float[np.ndarray, "size size"]:
    """Decodes the output of `encode_depth` into metres."""
    return _decode(encoded, "PNG", size).astype(np.float32) / MILLIMETRES_PER_METRE


def _to_square(image: Image.Image, size: int, mode: Resize, resampling: Image.Resampling) -> Image.Image:
    if mode == "stretch":
        return image.resize((size, size), resampling)
    # The longer side fills the square and the other is rounded down, then centred: openpi's `resize_with_pad`.
    shrink = max(image.size) / size
    width = max(1, int(image.width / shrink))
    height = max(1, int(image.height / shrink))
    top_left = ((size - width) // 2, (size - height) // 2)
    square = Image.new(image.mode, (size, size))
    square.paste(image.resize((width, height), resampling), top_left)
    return square


def _decode(encoded: bytes, file_format: str, size: int) -> np.ndarray:
    image = Image.open(BytesIO(encoded), formats=[file_format])
    if image.size != (size, size):
        raise ValueError(f"an image of {image.size} in a store of {size} px")
    # Decodes in one piece: the default of 64 kB copies the pixels twice more.
    image.decodermaxblock = 4 * size * size
    return np.asarray(image)
