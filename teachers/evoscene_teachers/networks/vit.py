"""The DINOv2 vision transformer that each network starts with."""

from typing import Annotated

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from evoscene_teachers.networks.transformer import HEAD_WIDTH, Block, Linear, Norm, Tokens
from evoscene_teachers.weights.checkpoint import Checkpoint

PATCH = 14  # Pixels along one side of a patch.
GRID = 16  # Patches along one side of an image.
SIZE = GRID * PATCH
PATCHES = GRID * GRID
TRAINED_GRID = 37  # The grid that the checkpoints' position tables were learned on.
# Blocks by width. Counting keys alone would accept a released model that has lost its last block.
RELEASED_DEPTHS = {384: 12, 768: 12, 1024: 24}

Images = Float[Tensor, "image 3 224 224"]


def patchify(maps: Float[Tensor, "image channel 224 224"]) -> Float[Tensor, "image 256 pixel"]:
    """Cuts maps into patches, each flattened like a convolution's kernel.

    Embedding the patches is then a matrix product.
    """
    split = maps.unflatten(3, (GRID, PATCH)).unflatten(2, (GRID, PATCH))
    by_patch = split.permute(0, 2, 4, 1, 3, 5)  # [image, row, column, channel, 14, 14]
    return by_patch.flatten(3).flatten(1, 2)


def width_and_depth(backbone: Checkpoint) -> tuple[int, int]:
    """Reads a backbone's width and its number of blocks from its tensors."""
    width = backbone.size("cls_token", -1)
    if width % HEAD_WIDTH != 0:
        raise backbone.error(f"its width, {width}, is no multiple of {HEAD_WIDTH}")
    if width in RELEASED_DEPTHS:
        return width, RELEASED_DEPTHS[width]
    blocks = backbone / "blocks"
    return width, max(blocks.count_layers(), 1)


class Embedding(nn.Module):
    """Turns pixels into the sequence [class token, registers, patches]."""

    def __init__(self, backbone: Checkpoint, statistics: Checkpoint, width: int, registers: int = 0) -> None:
        super().__init__()
        self.mean = nn.Buffer(statistics.take("image_mean", 1, 3, 1, 1))
        self.std = nn.Buffer(statistics.take("image_std", 1, 3, 1, 1))
        self.project = Linear(backbone / "patch_embed.proj", width, 3, PATCH, PATCH)

        position_table = backbone.take("pos_embed", 1, 1 + TRAINED_GRID**2, width)
        leading = backbone.take("cls_token", 1, 1, width) + position_table[:, :1]
        grid = position_table[:, 1:].unflatten(1, (TRAINED_GRID, TRAINED_GRID)).permute(0, 3, 1, 2)
        # DINOv2 resizes its table in one way when it has registers and in another when it has none.
        # The 0.1 moves the sampling positions, so the second is not the same as asking for 16 rows.
        if registers:
            register_tokens = backbone.take("register_tokens", 1, registers, width)
            leading = torch.cat([leading, register_tokens], dim=1)
            grid = F.interpolate(grid, size=GRID, mode="bicubic", antialias=True)
        else:
            grid = F.interpolate(grid, scale_factor=(GRID + 0.1) / TRAINED_GRID, mode="bicubic")
        self.leading = nn.Buffer(leading)
        self.positions = nn.Buffer(grid.flatten(2).mT.contiguous())

    def forward(self, images: Images) -> Tokens:
        """Normalises the colours, embeds the patches, and puts the leading tokens before them."""
        patches = patchify((images - self.mean) / self.std)
        tokens = self.project(patches) + self.positions
        leading = self.leading.expand(len(images), -1, -1)
        return torch.cat([leading, tokens], dim=1)


class EncoderConfig(BaseModel):
    """The `model_config["encoder"]` of MoGe-2 and LingBot-Depth. Upstream ignores unknown fields too."""

    backbone: str = Field(pattern=r"^dinov2_[a-z]+14$")
    # A number means the last so many blocks; a list gives block indices.
    intermediate_layers: PositiveInt | Annotated[list[NonNegativeInt], Field(min_length=1)]
    dim_out: PositiveInt


class TappedEncoder(nn.Module):
    """The encoder of MoGe-2 and LingBot-Depth.

    Some of its blocks are "taps". Their outputs are normed, projected and summed.
    """

    def __init__(self, weights: Checkpoint, config: EncoderConfig) -> None:
        super().__init__()
        backbone = weights / "backbone"
        self.width, depth = width_and_depth(backbone)
        self.taps = _tapped_blocks(weights, config, depth)
        self.embed = Embedding(backbone, weights, self.width)

        last_tap = self.taps[-1]
        self.blocks = nn.ModuleList()
        for index in range(depth):
            # Nothing reads the extra tokens after the last tap.
            kept = 1 + PATCHES if index == last_tap else None
            block = Block(backbone / "blocks" / index, self.width, kept=kept)
            if index <= last_tap:  # Later blocks are built only to check their tensors.
                self.blocks.append(block)

        self.norm = Norm(backbone / "norm", self.width)
        self.projections = nn.ModuleList()
        for index in range(len(self.taps)):
            projection = weights / "output_projections" / index
            self.projections.append(Linear(projection, config.dim_out, self.width, 1, 1))

    def forward(
        self,
        images: Images,
        extra: Float[Tensor, "image extra width"] | None = None,
        extra_visible: Bool[Tensor, "image extra"] | None = None,
    ) -> tuple[Float[Tensor, "image 256 out"], Float[Tensor, "image width"]]:
        """Returns the patches' features and the last tap's class token.

        The `extra` tokens join the sequence at its end.
        """
        x = self.embed(images)
        visible = None
        if extra_visible is not None:
            visible = F.pad(extra_visible, (x.shape[1], 0), value=True)
        if extra is not None:
            x = torch.cat([x, extra], dim=1)

        features = x.new_zeros(())
        for index, block in enumerate(self.blocks):
            x = block(x, visible)
            if index in self.taps:
                projection = self.projections[self.taps.index(index)]
                features = features + projection(self.norm(x[:, 1 : 1 + PATCHES])).float()
        return features, self.norm(x[:, 0])


def _tapped_blocks(weights: Checkpoint, config: EncoderConfig, depth: int) -> list[int]:
    """Returns the indices of the blocks that the config taps, in rising order."""
    layers = config.intermediate_layers
    taps = list(range(depth - layers, depth)) if isinstance(layers, int) else sorted(layers)
    has_repeats = len(set(taps)) < len(taps)
    if has_repeats or taps[0] < 0 or taps[-1] >= depth:
        raise weights.error(f"its intermediate_layers, {layers}, do not name distinct blocks among its {depth}")
    return taps
