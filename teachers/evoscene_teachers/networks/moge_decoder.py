"""MoGe-2's convolutional neck, with its point and mask heads.

Upstream runs each of the three over five levels, of sides 16 to 256. Everything after the fourth is linear: a bilinear
doubling, a 3 x 3 convolution and 1 x 1 convolutions. That is folded here into one 3 x 3 convolution at side 128, whose
channels are the four pixels that each position becomes. No wide map of side 256 ever exists.
"""

import math
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from evoscene_teachers.checkpoint import Checkpoint
from evoscene_teachers.networks.vit import GRID

LEVELS = 4  # That are run; the next is the folded one.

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
    """Each pixel's centre in half-diagonals from the image's centre: across, then down."""
    steps = (2 * torch.arange(side) + 1 - side) / (side * math.sqrt(2))
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"))


class Convolution(nn.Module):
    """Channels-last. A 1 x 1 or 3 x 3 kernel keeps the size; a 2 x 2 one is transposed and doubles it."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight.to(dtype).contiguous(memory_format=torch.channels_last))
        self.bias = None if bias is None else nn.Buffer(bias.to(dtype))

    @classmethod
    def read(cls, weights: Checkpoint, inputs: int, outputs: int, kernel: int) -> "Convolution":
        return cls(*_take(weights, inputs, outputs, kernel), weights.dtype)

    def forward(self, x: Map) -> Map:
        kernel = self.weight.shape[-1]
        if kernel == 2:
            return F.conv_transpose2d(x, self.weight, self.bias, stride=2)
        return F.conv2d(F.pad(x, (1, 1, 1, 1), mode="replicate") if kernel == 3 else x, self.weight, self.bias)


class Residual(nn.Module):
    def __init__(self, weights: Checkpoint, width: int, hidden: int) -> None:
        super().__init__()
        self.first = Convolution.read(weights / "layers.2", width, hidden, 3)
        self.second = Convolution.read(weights / "layers.5", hidden, width, 3)

    def forward(self, x: Map) -> Map:
        return x + self.second(self.first(x.relu()).relu())


class Stack(nn.Module):
    """The first four levels of the neck or a head. Each adds its entry to the doubled level before, and refines it."""

    def __init__(self, weights: Checkpoint, config: StackConfig) -> None:
        super().__init__()
        widths = config.dim_res_blocks
        self.refine, self.doublings = nn.ModuleList(), nn.ModuleList()
        for level, width in enumerate(widths[:LEVELS]):
            blocks, hidden = weights / "res_blocks" / level, config.dim_times_res_block_hidden * width
            residuals = (Residual(blocks / i, width, hidden) for i in range(config.num_res_blocks[level]))
            self.refine.append(nn.Sequential(*residuals))
            if level:
                resampler = weights / "resamplers" / (level - 1)
                doubling = Convolution.read(resampler / 0, widths[level - 1], width, 2)
                self.doublings.append(nn.Sequential(doubling, Convolution.read(resampler / 1, width, width, 3)))

    def forward(self, entries: list[Map]) -> list[Map]:
        levels = [self.refine[0](entries[0])]
        for level in range(1, LEVELS):
            levels.append(self.refine[level](self.doublings[level - 1](levels[-1]) + entries[level]))
        return levels


class Head(nn.Module):
    def __init__(self, weights: Checkpoint, config: StackConfig, neck_widths: list[int], outputs: int) -> None:
        super().__init__()
        widths = config.dim_res_blocks
        self.entries = nn.ModuleList(
            Convolution.read(weights / "input_blocks" / level, neck_widths[level], widths[level], 1)
            for level in range(LEVELS)
        )
        self.stack = Stack(weights, config)

        out, out_bias = _take_matrix(weights / "output_blocks" / LEVELS, widths[LEVELS], outputs)
        entry, entry_bias = _take_matrix(weights / "input_blocks" / LEVELS, neck_widths[LEVELS], widths[LEVELS])
        self.tail, tail_bias = _fold_tail(weights, widths, out)
        # The decoder folds these two into the neck's tail and into its constant.
        self.from_neck = out @ entry
        self.offset = tail_bias + out @ entry_bias + out_bias

    def forward(self, neck_levels: list[Map]) -> Map:
        entries = [entry(level) for entry, level in zip(self.entries, neck_levels, strict=True)]
        return self.tail(self.stack(entries)[-1])


class Decoder(nn.Module):
    def __init__(
        self, weights: Checkpoint, features: int, neck: StackConfig, points: StackConfig, mask: StackConfig
    ) -> None:
        super().__init__()
        widths = neck.dim_res_blocks
        # Apart from the encoder's features at the first level, the neck's only input is the constant view plane.
        planes = []
        for level, width in enumerate(widths):
            matrix, bias = _take_matrix(weights / "neck.input_blocks" / level, 2 if level else features + 2, width)
            planes.append(_mix(matrix[:, -2:], view_plane(GRID * 2**level)) + bias[:, None, None])
            if level == 0:
                self.entry = Convolution(matrix[:, :-2, None, None], None, weights.dtype)
        self.planes = nn.ParameterList(
            plane[None].to(weights.dtype).contiguous(memory_format=torch.channels_last) for plane in planes[:LEVELS]
        )
        self.neck = Stack(weights / "neck", neck)
        self.points = Head(weights / "points_head", points, widths, outputs=3)
        self.mask = Head(weights / "mask_head", mask, widths, outputs=1)

        from_neck = torch.cat([self.points.from_neck, self.mask.from_neck])
        self.neck_tail, tail_bias = _fold_tail(weights / "neck", widths, from_neck)
        offset = tail_bias + torch.cat([self.points.offset, self.mask.offset])
        self.constant = nn.Buffer(_mix(from_neck, planes[LEVELS]) + offset[:, None, None])

    def forward(self, features: Float[Tensor, "image 256 width"]) -> Float[Tensor, "image 4 256 256"]:
        """In float32: x / z, y / z, log z and the mask's logit."""
        first, *others = self.planes
        channels_last = features.to(first.dtype).unflatten(1, (GRID, GRID)).permute(0, 3, 1, 2)
        levels = self.neck([self.entry(channels_last) + first, *others])
        heads = torch.cat([self.points(levels), self.mask(levels)], dim=1)
        return F.pixel_shuffle(heads.float() + self.neck_tail(levels[-1]), 2) + self.constant


def _fold_tail(stack: Checkpoint, widths: list[int], then: Float[Tensor, "out in"]) -> tuple[Convolution, Tensor]:
    """A stack's last resampler followed by the matrix `then`, as a convolution before a pixel shuffle, and a bias."""
    kernel, bias = _take(stack / "resamplers" / (LEVELS - 1) / 1, widths[LEVELS - 1], widths[LEVELS], 3)
    # Doubled pixels 2i - 1 to 2i + 2, in terms of pixels i - 1 to i + 1. With replicated borders it holds there too.
    doubled = torch.tensor([[3, 1, 0], [1, 3, 0], [0, 3, 1], [0, 1, 3]]) / 4
    taps = torch.stack([doubled[:3], doubled[1:]])  # [even or odd output pixel, kernel tap, source pixel]
    folded = torch.einsum("oiyx,ayr,bxc->oabirc", _mix(then, kernel), taps, taps)
    return Convolution(folded.flatten(0, 2), None, stack.dtype), then @ bias


def _mix(matrix: Float[Tensor, "out in"], channels: Float[Tensor, "in ..."]) -> Float[Tensor, "out ..."]:
    return torch.tensordot(matrix, channels, dims=1)


def _take(weights: Checkpoint, inputs: int, outputs: int, kernel: int) -> tuple[Tensor, Tensor]:
    channels = (inputs, outputs) if kernel == 2 else (outputs, inputs)
    return weights.take("weight", *channels, kernel, kernel), weights.take("bias", outputs)


def _take_matrix(weights: Checkpoint, inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
    weight, bias = _take(weights, inputs, outputs, 1)
    return weight.flatten(1), bias
