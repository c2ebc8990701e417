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

Frames = UInt8[Tensor, "batch view 3 rows columns"]  # RGB, of any size.
Pixels = Float[Tensor, "batch view 3 size size"]  # RGB in [0, 1], at the teacher's input size.
Metres = Float[Tensor, "batch view depth_rows depth_columns"]
Features = Float[Tensor, "batch view token width"]  # Tokens in row-major order.

# The attributes of a teacher that go into its outline and its card.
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
        """The number of tokens for one view."""
        return self.grid[0] * self.grid[1]


class Teacher(nn.Module):
    """A frozen network that turns images into tokens.

    A subclass declares `input_size`, `grid`, `width` and `licence`, and writes `encode`. Callers
    use `teacher(images)`, which checks and resizes the images before it calls `encode`.
    """

    name: str  # Its column in a store has the same name.
    role: Role | None = None  # The target that it is meant for; None can stand in for either.
    input_size: int  # The side of the square images that `encode` gets, in pixels.
    grid: tuple[int, int]  # Rows and columns of tokens.
    width: int  # Channels of one token.
    licence: str
    # Any setting, beside the weights, that changes the output.
    preprocessing: Mapping[str, str] = MappingProxyType({})
    uses_sensor_depth: bool = False  # Whether every call must bring `depth`.
    # Whether several threads may call it at once. A hook that keeps outputs forbids that.
    thread_safe: bool = False

    def __init__(self) -> None:
        super().__init__()
        # This empty tensor follows `.to()`, so even a teacher without weights knows its device.
        self._device_marker = nn.Buffer(torch.empty(0), persistent=False)

    @property
    def device(self) -> torch.device:
        """The device that the teacher was moved to."""
        return self._device_marker.device

    def encode(self, images: Pixels) -> Features:
        """Computes the features of images that are already resized and on the teacher's device."""
        raise NotImplementedError

    def encode_with_depth(self, images: Pixels, depth: Metres) -> Features:
        """Computes the features of images and a sensor's depth maps. Most teachers refuse."""
        raise EvoSceneError(f"The teacher {self.name} takes no depth. Call it with images alone.")

    @torch.no_grad()
    def forward(self, images: Frames, depth: Metres | None = None) -> Features:
        """Returns float32 features on the teacher's device, for frames of any size on any device."""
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

        declared_shape = (*images.shape[:2], self.grid[0] * self.grid[1], self.width)
        if not _is_float_tensor(features) or features.shape != declared_shape:
            raise EvoSceneError(
                f"The teacher {self.name} returned {_describe_value(features)}, but its grid {self.grid} "
                f"and width {self.width} call for a float tensor {list(declared_shape)}: "
                "batch, view, token, width. Correct `encode` or the declaration."
            )
        return features.to(self.device, torch.float32).contiguous()

    def _pixels(self, images: Frames) -> Pixels:
        """Checks the frames, moves them to the device, and scales and resizes them for `encode`."""
        if not _are_frames(images):
            raise EvoSceneError(
                f"The teacher {self.name} got {_describe_value(images)} as images. "
                "Pass RGB as a uint8 tensor [batch, view, 3, height, width] with at least one frame."
            )
        pixels = self._to_device(images).contiguous() / 255
        size = (self.input_size, self.input_size)
        if pixels.shape[-2:] == size:
            return pixels
        resized = F.interpolate(pixels.flatten(0, 1), size, mode="bilinear", antialias=True)
        return resized.clamp(0, 1).unflatten(0, images.shape[:2])

    def _metres(self, depth: Metres, images: Frames) -> Metres:
        """Checks that there is one depth map for each image, and moves the maps to the device."""
        are_maps = _is_float_tensor(depth) and depth.ndim == 4 and depth.numel() > 0
        if not are_maps or depth.shape[:2] != images.shape[:2]:
            batch, views = images.shape[:2]
            raise EvoSceneError(
                f"The teacher {self.name} got {_describe_value(depth)} as depth. Pass metres as a "
                f"float tensor [{batch}, {views}, height, width], one map for each image."
            )
        return self._to_device(depth).float()

    def _to_device(self, tensor: Tensor) -> Tensor:
        # Only a copy towards a GPU is ordered with the work that reads it.
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")


def declarations(teacher: Teacher | type[Teacher]) -> dict[str, object]:
    """Collects the `DECLARATIONS` of a teacher or of its class, by name."""
    return {field: getattr(teacher, field) for field in DECLARATIONS}


def _is_float_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _are_frames(value: object) -> bool:
    if not isinstance(value, Tensor) or value.dtype != torch.uint8:
        return False
    return value.ndim == 5 and value.shape[2] == 3 and value.numel() > 0


def _describe_value(value: object) -> str:
    if isinstance(value, Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        return f"a {dtype} tensor {list(value.shape)}"
    return f"an object of type {type(value).__name__}"
