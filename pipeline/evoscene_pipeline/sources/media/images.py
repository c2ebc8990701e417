"""Single images: JPEG, PNG, TIFF, WebP and plain arrays."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from io import BytesIO
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageOps

from evoscene_pipeline.sources.recording import BadInput, check_size, unreadable

ROUNDING = 0.02  # Of white. Resizing in floats overshoots a little.


def open_image(path: Path, encoded: bytes, row: int) -> Image.Image:
    """Reads only the header. `path` and `row` are for messages."""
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
    try:
        image.load()
        if "exif" in image.info:
            ImageOps.exif_transpose(image, in_place=True)
    except (OSError, SyntaxError) as error:
        raise BadInput(f"{path} has a damaged image at row {row} ({error})") from None
    return np.asarray(image)


def to_rgb(path: Path, image: Image.Image, row: int) -> UInt8[np.ndarray, "height width 3"]:
    pixels = to_array(path, image, row)
    if pixels.dtype != np.uint8:
        raise BadInput(f"{path} has {pixels.dtype} pixels at row {row}, which is depth and not colour. Use --camera")
    return pixels if image.mode == "RGB" else np.asarray(image.convert("RGB"))


def check_array(path: Path, dtype: np.dtype, shape: tuple[int, ...]) -> None:
    """Refuses an array that cannot be a colour image."""
    has_channels = len(shape) == 2 or (len(shape) == 3 and {shape[0], shape[2]} & {1, 3, 4})
    if not has_channels or dtype.kind not in "uif" or dtype == np.uint16:
        raise BadInput(f"{path} has images of type {dtype} and shape {shape}, which is not colour. Use --camera")
    check_size(path, *sorted(shape)[-2:])


def from_arrays(
    path: Path, frames: Iterable[np.ndarray], rows: int, frame_at: Callable[[int], np.ndarray]
) -> Iterator[UInt8[np.ndarray, "height width 3"]]:
    """Images that were stored as plain numbers, with their channels first or last.

    Floats run to 1 or to 255. A dark frame cannot tell which, so that is settled once, from the episode's `rows`.
    """
    white = None
    for pixels in frames:
        check_array(path, pixels.dtype, pixels.shape)
        if pixels.dtype != np.uint8:
            if white is None:
                brightest = max(frame_at(row).max() for row in (0, rows // 2, rows - 1))
                white = 1 if pixels.dtype.kind == "f" and brightest <= 1 + ROUNDING else 255
            if not -ROUNDING <= pixels.min() / white <= pixels.max() / white <= 1 + ROUNDING:
                raise BadInput(
                    f"{path} has pixels from {pixels.min():.3g} to {pixels.max():.3g}. Save the images from 0 to 1 "
                    "or from 0 to 255, with no normalisation"
                )
            pixels = np.rint(pixels * (255 / white)).clip(0, 255).astype(np.uint8)
        pixels = np.atleast_3d(pixels)
        pixels = pixels if pixels.shape[2] in (1, 3, 4) else pixels.transpose(1, 2, 0)
        yield pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels[..., :3]
