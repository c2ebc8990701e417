"""MoGe-2's convolutional neck, with its point and mask heads.

Upstream runs each of the three over five levels, of sides 16 to 256. Everything after the fourth
level, the "tail", is linear: a bilinear doubling, a 3 x 3 convolution and 1 x 1 convolutions. Here
the tail is folded into one 3 x 3 convolution at side 128, whose channels are the four pixels that
each position becomes. So no wide map of side 256 ever exists.
"""

import math
from typing import Annotated, Literal, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from evoscene_teachers.networks.vit import GRID
from evoscene_teachers.weights.checkpoint import Checkpoint

LEVELS = 4  # The levels that are run. It is also the index of the fifth, which is folded.

Map = Float[Tensor, "image channel side side"]
Transposed = Literal["conv_transpose"]


class StackConfig(BaseModel):
    """The options of the neck or a head. Those that no released MoGe-2 uses are refused."""

    model_config = ConfigDict(extra="forbid")

    dim_in: list[PositiveInt]
    dim_out: tuple[None, None, None, None, PositiveInt | None] | None
    dim_res_blocks: Annotated[list[PositiveInt], Field(min_length=LEVELS + 1, max_length=LEVELS + 1)]
    num_res_blocks: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, NonNegativeInt, Literal[0]]
    dim_times_res_block_hidden: PositiveInt = 1
    resamplers: tuple[Transposed, Transposed, Transposed, Literal["bilinear"]]
    res_block_in_norm: Literal["none"]
    res_block_hidden_norm: Literal["none"]
    activation: Literal["relu"] = "relu"


def view_plane(side: int) -> Float[Tensor, "2 side side"]:
    """Returns each pixel's offset from the image's centre, in half-diagonals: across, then down."""
    steps = (2 * torch.arange(side) + 1 - side) / (side * math.sqrt(2))
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"))


class Convolution(nn.Module):
    """A convolution with channels-last weights.

    A 1 x 1 or 3 x 3 kernel keeps the map's size. A 2 x 2 kernel is transposed, and doubles it.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight.to(dtype).contiguous(memory_format=torch.channels_last))
        self.bias = None if bias is None else nn.Buffer(bias.to(dtype))

    @classmethod
    def read(cls, weights: Checkpoint, inputs: int, outputs: int, kernel: int) -> Self:
        """Builds the convolution from a checkpoint's weight and bias."""
        weight, bias = _take_kernel(weights, inputs, outputs, kernel)
        return cls(weight, bias, weights.dtype)

    def forward(self, x: Map) -> Map:
        """Convolves the map. A 3 x 3 kernel sees the border pixels repeated."""
        kernel = self.weight.shape[-1]
        if kernel == 2:
            return F.conv_transpose2d(x, self.weight, self.bias, stride=2)
        if kernel == 3:
            x = F.pad(x, (1, 1, 1, 1), mode="replicate")
        return F.conv2d(x, self.weight, self.bias)


class Residual(nn.Module):
    """A residual block of two 3 x 3 convolutions, each after a ReLU."""

    def __init__(self, weights: Checkpoint, width: int, hidden: int) -> None:
        super().__init__()
        self.first = Convolution.read(weights / "layers.2", width, hidden, 3)
        self.second = Convolution.read(weights / "layers.5", hidden, width, 3)

    def forward(self, x: Map) -> Map:
        """Adds the two convolutions' result to the map."""
        return x + self.second(self.first(x.relu()).relu())


class Stack(nn.Module):
    """The first four levels of the neck or a head.

    Each level doubles the level before it, adds its own input ("entry"), and refines the sum.
    """

    def __init__(self, weights: Checkpoint, config: StackConfig) -> None:
        super().__init__()
        widths = config.dim_res_blocks
        self.refine = nn.ModuleList()
        self.doublings = nn.ModuleList()
        for level, width in enumerate(widths[:LEVELS]):
            hidden = config.dim_times_res_block_hidden * width
            residuals = nn.Sequential()
            for index in range(config.num_res_blocks[level]):
                residuals.append(Residual(weights / "res_blocks" / level / index, width, hidden))
            self.refine.append(residuals)

            if level > 0:
                resampler = weights / "resamplers" / (level - 1)
                doubling = Convolution.read(resampler / 0, widths[level - 1], width, 2)
                smoothing = Convolution.read(resampler / 1, width, width, 3)
                self.doublings.append(nn.Sequential(doubling, smoothing))

    def forward(self, entries: list[Map]) -> list[Map]:
        """Takes one entry for each level, and returns each level's output."""
        levels = [self.refine[0](entries[0])]
        for level in range(1, LEVELS):
            double = self.doublings[level - 1]
            refine = self.refine[level]
            levels.append(refine(double(levels[-1]) + entries[level]))
        return levels


class Head(nn.Module):
    """The point head or the mask head: a stack whose entries are the neck's levels."""

    def __init__(self, weights: Checkpoint, config: StackConfig, neck_widths: list[int], outputs: int) -> None:
        super().__init__()
        widths = config.dim_res_blocks
        input_blocks = weights / "input_blocks"
        self.entries = nn.ModuleList()
        for level in range(LEVELS):
            self.entries.append(Convolution.read(input_blocks / level, neck_widths[level], widths[level], 1))
        self.stack = Stack(weights, config)

        output, output_bias = _take_matrix(weights / "output_blocks" / LEVELS, widths[LEVELS], outputs)
        entry, entry_bias = _take_matrix(input_blocks / LEVELS, neck_widths[LEVELS], widths[LEVELS])
        self.tail, tail_bias = _fold_tail(weights, widths, output)
        # The decoder folds these two into the neck's tail and into its constant.
        self.from_neck = output @ entry
        self.offset = tail_bias + output @ entry_bias + output_bias

    def forward(self, neck_levels: list[Map]) -> Map:
        """Returns the head's share of its outputs at side 128, with four channels for each output."""
        entries = []
        for entry, level in zip(self.entries, neck_levels, strict=True):
            entries.append(entry(level))
        levels = self.stack(entries)
        return self.tail(levels[-1])


class Decoder(nn.Module):
    """Turns the encoder's features into a point map and a mask, through the neck and both heads."""

    def __init__(
        self, weights: Checkpoint, feature_width: int, neck: StackConfig, points: StackConfig, mask: StackConfig
    ) -> None:
        super().__init__()
        widths = neck.dim_res_blocks
        # Apart from the encoder's features at the first level, the neck's only input is the constant
        # view plane, in the last two channels. So what it adds to each level is worked out here.
        planes = []
        for level, width in enumerate(widths):
            inputs = feature_width + 2 if level == 0 else 2
            matrix, bias = _take_matrix(weights / "neck.input_blocks" / level, inputs, width)
            plane = _mix_channels(matrix[:, -2:], view_plane(GRID * 2**level))
            planes.append(plane + bias[:, None, None])
            if level == 0:
                self.entry = Convolution(matrix[:, :-2, None, None], None, weights.dtype)
        self.planes = nn.ParameterList()
        for plane in planes[:LEVELS]:
            self.planes.append(plane[None].to(weights.dtype).contiguous(memory_format=torch.channels_last))

        self.neck = Stack(weights / "neck", neck)
        self.points = Head(weights / "points_head", points, widths, outputs=3)
        self.mask = Head(weights / "mask_head", mask, widths, outputs=1)

        from_neck = torch.cat([self.points.from_neck, self.mask.from_neck])
        self.neck_tail, tail_bias = _fold_tail(weights / "neck", widths, from_neck)
        offset = tail_bias + torch.cat([self.points.offset, self.mask.offset])
        self.constant = nn.Buffer(_mix_channels(from_neck, planes[LEVELS]) + offset[:, None, None])

    def forward(self, features: Float[Tensor, "image 256 width"]) -> Float[Tensor, "image 4 256 256"]:
        """Returns four float32 maps: x / z, y / z, log z and the mask's logit."""
        first_plane, *other_planes = self.planes
        feature_map = features.to(first_plane.dtype).unflatten(1, (GRID, GRID)).permute(0, 3, 1, 2)
        levels = self.neck([self.entry(feature_map) + first_plane, *other_planes])
        heads = torch.cat([self.points(levels), self.mask(levels)], dim=1)
        subpixels = heads.float() + self.neck_tail(levels[-1])
        return F.pixel_shuffle(subpixels, 2) + self.constant


def _fold_tail(stack: Checkpoint, widths: list[int], matrix: Float[Tensor, "out in"]) -> tuple[Convolution, Tensor]:
    """Folds a stack's last resampler, and the `matrix` after it, into one convolution and a bias.

    The convolution's output needs a pixel shuffle.
    """
    resampler = stack / "resamplers" / (LEVELS - 1)
    kernel, bias = _take_kernel(resampler / 1, widths[LEVELS - 1], widths[LEVELS], 3)
    # Doubled pixels 2i - 1 to 2i + 2, in terms of pixels i - 1 to i + 1. Borders are replicated, so
    # this holds there too.
    doubled = torch.tensor([[3, 1, 0], [1, 3, 0], [0, 3, 1], [0, 1, 3]]) / 4
    taps = torch.stack([doubled[:3], doubled[1:]])  # [even or odd output pixel, kernel tap, source pixel]
    # o, i: channels out and in. y, x: kernel taps. a, b: even or odd output. r, c: source pixels.
    folded = torch.einsum("oiyx,ayr,bxc->oabirc", _mix_channels(matrix, kernel), taps, taps)
    convolution = Convolution(folded.flatten(0, 2), None, stack.dtype)
    return convolution, matrix @ bias


def _mix_channels(matrix: Float[Tensor, "out in"], channels: Float[Tensor, "in ..."]) -> Float[Tensor, "out ..."]:
    return torch.tensordot(matrix, channels, dims=1)


def _take_kernel(weights: Checkpoint, inputs: int, outputs: int, kernel: int) -> tuple[Tensor, Tensor]:
    """Takes a convolution's weight and bias. A transposed one stores its input channels first."""
    channels = (inputs, outputs) if kernel == 2 else (outputs, inputs)
    weight = weights.take("weight", *channels, kernel, kernel)
    bias = weights.take("bias", outputs)
    return weight, bias


def _take_matrix(weights: Checkpoint, inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
    """Takes a 1 x 1 convolution as a matrix and a bias."""
    weight, bias = _take_kernel(weights, inputs, outputs, 1)
    return weight.flatten(1), bias
