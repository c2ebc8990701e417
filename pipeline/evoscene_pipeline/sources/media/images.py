"""Decodes single images: JPEG, PNG, TIFF, WebP and plain arrays.

The `path` and `row` that these functions take are only for error messages.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from io import BytesIO
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageOps

from evoscene_pipeline.sources.recording import BadInput, check_size, unreadable

# How far a pixel may lie outside black to white, as a share of white. Resizing in floats overshoots a little.
OVERSHOOT = 0.02
CHANNEL_COUNTS = (1, 3, 4)  # Grey, RGB and RGBA.

RgbImage = UInt8[np.ndarray, "height width 3"]


def open_image(path: Path, encoded: bytes, row: int) -> Image.Image:
    """Reads the header of an encoded image and checks its size, without decoding any pixels."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(BytesIO(encoded), formats=["JPEG", "PNG", "TIFF", "WEBP"])
    except Image.UnidentifiedImageError:
        raise unreadable(path, f"{path} holds no readable image at row {row}") from None
    except (OSError, Image.DecompressionBombError) as error:
        raise BadInput(f"{path} has a damaged or oversized image at row {row} ({error})") from None
    check_size(path, image.height, image.width)
    return image


def to_array(path: Path, image: Image.Image, row: int) -> np.ndarray:
    """Decodes an opened image and sets it upright. The pixels keep their stored type."""
    try:
        image.load()
        if "exif" in image.info:
            ImageOps.exif_transpose(image, in_place=True)
    except (OSError, SyntaxError) as error:
        raise BadInput(f"{path} has a damaged image at row {row} ({error})") from None
    return np.asarray(image)


def to_rgb(path: Path, image: Image.Image, row: int) -> RgbImage:
    """Decodes an opened image as RGB, and refuses a depth map."""
    pixels = to_array(path, image, row)
    if pixels.dtype != np.uint8:
        raise BadInput(f"{path} has {pixels.dtype} pixels at row {row}, which is depth and not colour. Use --camera")
    if image.mode == "RGB":
        return pixels
    return np.asarray(image.convert("RGB"))


def check_array(path: Path, dtype: np.dtype, shape: tuple[int, ...]) -> None:
    """Refuses an array that cannot be a colour image."""
    has_channels = len(shape) == 3 and (shape[0] in CHANNEL_COUNTS or shape[2] in CHANNEL_COUNTS)
    has_image_shape = len(shape) == 2 or has_channels
    has_colour_type = dtype.kind in "uif" and dtype != np.uint16  # 16 bits mean depth.
    if not has_image_shape or not has_colour_type:
        raise BadInput(f"{path} has images of type {dtype} and shape {shape}, which is not colour. Use --camera")
    check_array_size(path, shape)


def check_array_size(path: Path, shape: tuple[int, ...]) -> None:
    """Refuses an array with too many pixels, whether its channels come first or last."""
    height, width = sorted(shape)[-2:]
    check_size(path, height, width)


def from_arrays(
    path: Path, frames: Iterable[np.ndarray], length: int, frame_at: Callable[[int], np.ndarray]
) -> Iterator[RgbImage]:
    """Converts images that were stored as plain numbers to RGB.

    Floats run to 1 or to 255, and a dark frame cannot tell which. So that is settled once for the
    whole episode, which has `length` rows and whose frames `frame_at` reads.
    """
    white = None
    for pixels in frames:
        check_array(path, pixels.dtype, pixels.shape)
        if pixels.dtype != np.uint8:
            if white is None:
                white = _white_level(pixels.dtype, length, frame_at)
            pixels = _to_uint8(path, pixels, white)
        yield _with_three_channels_last(pixels)


def _white_level(dtype: np.dtype, length: int, frame_at: Callable[[int], np.ndarray]) -> int:
    sampled_rows = (0, length // 2, length - 1)
    brightest = max(frame_at(row).max() for row in sampled_rows)
    if dtype.kind == "f" and brightest <= 1 + OVERSHOOT:
        return 1
    return 255


def _to_uint8(path: Path, pixels: np.ndarray, white: int) -> np.ndarray:
    darkest = pixels.min()
    brightest = pixels.max()
    if not -OVERSHOOT <= darkest / white <= brightest / white <= 1 + OVERSHOOT:
        raise BadInput(
            f"{path} has pixels from {darkest:.3g} to {brightest:.3g}. Save the images from 0 to 1 "
            "or from 0 to 255, with no normalisation"
        )
    return np.rint(pixels * (255 / white)).clip(0, 255).astype(np.uint8)


def _with_three_channels_last(pixels: np.ndarray) -> RgbImage:
    pixels = np.atleast_3d(pixels)
    if pixels.shape[2] not in CHANNEL_COUNTS:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.shape[2] == 1:
        return pixels.repeat(3, axis=2)
    return pixels[..., :3]
