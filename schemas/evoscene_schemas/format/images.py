"""The one resize that building and serving share, and the lossless encodings of the `frames` column."""

from io import BytesIO
from typing import Literal

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

Resize = Literal["stretch", "pad"]
MILLIMETRES_PER_METRE = 1000


def _fit(image: Image.Image, size: int, mode: Resize, resampling: Image.Resampling) -> Image.Image:
    if mode == "stretch":
        return image.resize((size, size), resampling)
    # The longer side fills the square and the other is rounded down, then centred: openpi's `resize_with_pad`.
    shrink = max(image.size) / size
    width, height = (max(1, int(side / shrink)) for side in image.size)
    square = Image.new(image.mode, (size, size))
    square.paste(image.resize((width, height), resampling), ((size - width) // 2, (size - height) // 2))
    return square


def resize_image(rgb: UInt8[np.ndarray, "height width 3"], size: int, mode: Resize) -> UInt8[np.ndarray, "size size 3"]:
    """Pillow's bilinear filter on uint8, which is what LingBot-VLA's server applies."""
    return np.array(_fit(Image.fromarray(rgb), size, mode, Image.Resampling.BILINEAR))


def resize_depth(metres: Float[np.ndarray, "height width"], size: int, mode: Resize) -> Float[np.ndarray, "size size"]:
    """Nearest neighbour, because a blend of two surfaces, or of a surface and a hole, is neither."""
    return np.array(_fit(Image.fromarray(metres.astype(np.float32)), size, mode, Image.Resampling.NEAREST))


def encode_image(rgb: UInt8[np.ndarray, "size size 3"]) -> bytes:
    """Lossless WebP at its fastest setting, which is both smaller than PNG and quicker to decode."""
    encoded = BytesIO()
    Image.fromarray(rgb).save(encoded, "WEBP", lossless=True, method=0, quality=0)
    return encoded.getvalue()


def decode_image(encoded: bytes, size: int) -> UInt8[np.ndarray, "size size 3"]:
    return _decode(encoded, "WEBP", size)


def encode_depth(metres: Float[np.ndarray, "size size"]) -> bytes:
    """16-bit PNG in millimetres. Zero is a hole, as is any reading that 16 bits cannot hold."""
    millimetres = np.rint(metres * MILLIMETRES_PER_METRE)
    measured = (millimetres > 0) & (millimetres < 2**16)
    encoded = BytesIO()
    Image.fromarray(np.where(measured, millimetres, 0).astype(np.uint16)).save(encoded, "PNG", compress_level=1)
    return encoded.getvalue()


def decode_depth(encoded: bytes, size: int) -> Float[np.ndarray, "size size"]:
    return _decode(encoded, "PNG", size).astype(np.float32) / MILLIMETRES_PER_METRE


def _decode(encoded: bytes, kind: str, size: int) -> np.ndarray:
    image = Image.open(BytesIO(encoded), formats=[kind])
    if image.size != (size, size):
        raise ValueError(f"an image of {image.size} in a store of {size} px")
    image.decodermaxblock = 4 * size * size  # In one piece: the default of 64 kB copies the pixels twice more.
    return np.asarray(image)
