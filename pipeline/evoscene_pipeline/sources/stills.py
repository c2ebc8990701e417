"""Single encoded images: JPEG, PNG, TIFF and WebP."""

import warnings
from io import BytesIO
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from evoscene_pipeline.sources.recording import BadInput, check_size


def open_image(path: Path, encoded: bytes, row: int) -> Image.Image:
    """Reads only the header. `path` and `row` are for messages."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(BytesIO(encoded), formats=["JPEG", "PNG", "TIFF", "WEBP"])
    except Image.UnidentifiedImageError:
        raise BadInput(f"{path} holds no readable image at row {row}") from None
    except (OSError, Image.DecompressionBombError) as error:
        raise BadInput(f"{path} has a damaged or oversized image at row {row} ({error})") from None
    check_size(path, image.height, image.width)
    return image


def to_array(path: Path, image: Image.Image, row: int) -> np.ndarray:
    try:
        image.load()
    except (OSError, SyntaxError) as error:
        raise BadInput(f"{path} has a damaged image at row {row} ({error})") from None
    return np.asarray(image)


def to_rgb(path: Path, image: Image.Image, row: int) -> UInt8[np.ndarray, "height width 3"]:
    pixels = to_array(path, image, row)
    if pixels.dtype != np.uint8:
        raise BadInput(f"{path} has {pixels.dtype} pixels at row {row}, which is depth and not colour. Use --camera")
    return pixels if image.mode == "RGB" else np.asarray(image.convert("RGB"))


def from_array(path: Path, pixels: np.ndarray) -> UInt8[np.ndarray, "height width 3"]:
    """An image that was stored as plain numbers, with its channels first or last."""
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or 3 not in (pixels.shape[0], pixels.shape[2]):
        raise BadInput(f"{path} has images of type {pixels.dtype} and shape {pixels.shape}, not three uint8 channels")
    return pixels if pixels.shape[2] == 3 else pixels.transpose(1, 2, 0)
