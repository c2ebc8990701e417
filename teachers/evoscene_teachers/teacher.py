"""What every teacher is: a declaration of sizes, and one method from pixels to tokens."""

from collections.abc import Mapping
from types import MappingProxyType

import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.record import Name, Record
from evoscene_schemas.format.teacher import Role

Pixels = Float[Tensor, "batch view 3 size size"]  # RGB in [0, 1].
Metres = Float[Tensor, "batch view depth_rows depth_columns"]
Features = Float[Tensor, "batch view token width"]  # Tokens in row-major order.

DECLARATIONS = ("name", "role", "input_size", "grid", "width", "licence")


class Outline(Record):
    """What can be said of a teacher before its weights are fetched."""

    name: Name
    role: Role | None
    input_size: PositiveInt
    grid: tuple[PositiveInt, PositiveInt]
    width: PositiveInt
    licence: str = Field(min_length=1)
    networks: tuple[str, ...]  # The keys of `weights` that it reads.

    @property
    def tokens(self) -> int:
        return self.grid[0] * self.grid[1]


class Teacher(nn.Module):
    """A frozen network. A subclass declares `input_size`, `grid`, `width` and `licence`, and writes `encode`."""

    name: str  # Of its column.
    role: Role | None = None  # The target that it is meant for; None can stand in for either.
    input_size: int
    grid: tuple[int, int]  # Rows and columns of tokens.
    width: int
    licence: str
    preprocessing: Mapping[str, str] = MappingProxyType({})  # Any setting, beside the weights, that moves the output.
    uses_sensor_depth: bool = False  # Whether every call must bring `depth`.
    thread_safe: bool = False  # Whether several threads may call it at once. A hook that keeps outputs forbids that.

    def __init__(self) -> None:
        super().__init__()
        self._device_marker = nn.Buffer(torch.empty(0), persistent=False)  # Follows `.to()` even with no weights.

    @property
    def device(self) -> torch.device:
        return self._device_marker.device

    def encode(self, images: Pixels) -> Features:
        raise NotImplementedError

    def encode_with_depth(self, images: Pixels, depth: Metres) -> Features:
        raise EvoSceneError(f"The teacher {self.name} takes no depth. Call it with images alone.")

    @torch.no_grad()
    def forward(self, images: UInt8[Tensor, "batch view 3 rows columns"], depth: Metres | None = None) -> Features:
        """Float32 features on the teacher's device, from frames of any size on any device."""
        pixels = self._pixels(images)
        if depth is not None:
            features = self.encode_with_depth(pixels, self._metres(depth, images))
        elif self.uses_sensor_depth:
            raise EvoSceneError(
                f"The teacher {self.name} was loaded for sensor depth, but got none. "
                "Pass depth=..., or load it without sensor_depth."
            )
        else:
            features = self.encode(pixels)

        declared = (*images.shape[:2], self.grid[0] * self.grid[1], self.width)
        if not isinstance(features, Tensor) or not features.is_floating_point() or features.shape != declared:
            raise EvoSceneError(
                f"The teacher {self.name} returned {_kind(features)}, but its grid {self.grid} and width {self.width} "
                f"call for a float tensor {list(declared)}: batch, view, token, width. "
                "Correct `encode` or the declaration."
            )
        return features.to(self.device, torch.float32).contiguous()

    def _pixels(self, images: Tensor) -> Pixels:
        is_frames = isinstance(images, Tensor) and images.ndim == 5 and images.shape[2] == 3 and images.numel() > 0
        if not is_frames or images.dtype != torch.uint8:
            raise EvoSceneError(
                f"The teacher {self.name} got {_kind(images)} as images. "
                "Pass RGB as a uint8 tensor [batch, view, 3, height, width] with at least one frame."
            )
        pixels = self._to_device(images).contiguous() / 255
        size = (self.input_size, self.input_size)
        if pixels.shape[-2:] == size:
            return pixels
        resized = F.interpolate(pixels.flatten(0, 1), size, mode="bilinear", antialias=True)
        return resized.clamp(0, 1).unflatten(0, images.shape[:2])

    def _metres(self, depth: Tensor, images: Tensor) -> Metres:
        is_maps = isinstance(depth, Tensor) and depth.ndim == 4 and depth.numel() > 0
        if not is_maps or depth.shape[:2] != images.shape[:2] or not depth.is_floating_point():
            raise EvoSceneError(
                f"The teacher {self.name} got {_kind(depth)} as depth. Pass metres as a float tensor "
                f"[{images.shape[0]}, {images.shape[1]}, height, width], one map for each image."
            )
        return self._to_device(depth).float()

    def _to_device(self, tensor: Tensor) -> Tensor:
        # Only a copy towards a GPU is ordered with the work that reads it.
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")


def _kind(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor {list(value.shape)}"
    return f"an object of type {type(value).__name__}"
