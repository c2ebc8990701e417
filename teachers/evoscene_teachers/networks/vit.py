"""The DINOv2 vision transformer that each network starts with."""

from typing import Annotated

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from evoscene_teachers.checkpoint import Checkpoint
from evoscene_teachers.networks.transformer import HEAD_WIDTH, Block, Linear, Norm, Tokens

PATCH = 14
GRID = 16
SIZE = GRID * PATCH
PATCHES = GRID * GRID
TRAINED_GRID = 37
# Blocks by width. Counting keys alone would accept a released model that has lost its last block.
RELEASED_DEPTHS = {384: 12, 768: 12, 1024: 24}

Images = Float[Tensor, "image 3 224 224"]


def patches(maps: Float[Tensor, "image channel 224 224"]) -> Float[Tensor, "image 256 pixel"]:
    """Each patch flattened like a convolution's kernel, so that embedding it is a matrix product."""
    split = maps.unflatten(3, (GRID, PATCH)).unflatten(2, (GRID, PATCH))
    return split.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)


def measure(backbone: Checkpoint) -> tuple[int, int]:
    """A backbone's width and number of blocks."""
    width = backbone.size("cls_token", -1)
    if width % HEAD_WIDTH:
        raise backbone.error(f"its width, {width}, is no multiple of {HEAD_WIDTH}")
    return width, RELEASED_DEPTHS.get(width) or max((backbone / "blocks").count(), 1)


class Embedding(nn.Module):
    """Pixels to the sequence [class, registers, patches]."""

    def __init__(self, backbone: Checkpoint, statistics: Checkpoint, width: int, registers: int = 0) -> None:
        super().__init__()
        self.mean = nn.Buffer(statistics.take("image_mean", 1, 3, 1, 1))
        self.std = nn.Buffer(statistics.take("image_std", 1, 3, 1, 1))
        self.project = Linear(backbone / "patch_embed.proj", width, 3, PATCH, PATCH)

        table = backbone.take("pos_embed", 1, 1 + TRAINED_GRID**2, width)
        leading = backbone.take("cls_token", 1, 1, width) + table[:, :1]
        grid = table[:, 1:].unflatten(1, (TRAINED_GRID, TRAINED_GRID)).permute(0, 3, 1, 2)
        # DINOv2 resizes its table in one way when it has registers and in another when it has none. The 0.1 moves
        # the sampling positions, so the second is not the same as asking for 16 rows.
        if registers:
            leading = torch.cat([leading, backbone.take("register_tokens", 1, registers, width)], dim=1)
            grid = F.interpolate(grid, size=GRID, mode="bicubic", antialias=True)
        else:
            grid = F.interpolate(grid, scale_factor=(GRID + 0.1) / TRAINED_GRID, mode="bicubic")
        self.leading = nn.Buffer(leading)
        self.positions = nn.Buffer(grid.flatten(2).mT.contiguous())

    def forward(self, images: Images) -> Tokens:
        tokens = self.project(patches((images - self.mean) / self.std)) + self.positions
        return torch.cat([self.leading.expand(len(images), -1, -1), tokens], dim=1)


class EncoderConfig(BaseModel):
    """`model_config["encoder"]` of MoGe-2 and LingBot-Depth. Upstream ignores unknown fields too."""

    backbone: str = Field(pattern=r"^dinov2_[a-z]+14$")
    # A number means the last so many blocks; a list gives block indices.
    intermediate_layers: PositiveInt | Annotated[list[NonNegativeInt], Field(min_length=1)]
    dim_out: PositiveInt


class TappedEncoder(nn.Module):
    """The encoder of MoGe-2 and LingBot-Depth: some blocks' outputs are normed, projected and summed."""

    def __init__(self, weights: Checkpoint, config: EncoderConfig) -> None:
        super().__init__()
        backbone = weights / "backbone"
        self.width, depth = measure(backbone)
        layers = config.intermediate_layers
        self.taps = list(range(depth - layers, depth)) if isinstance(layers, int) else sorted(layers)
        if len(set(self.taps) & set(range(depth))) != len(self.taps):
            raise weights.error(f"its intermediate_layers, {layers}, do not name distinct blocks among its {depth}")

        self.embed = Embedding(backbone, weights, self.width)
        last = self.taps[-1]  # Nothing reads the extra tokens after this block.
        blocks = [
            Block(backbone / "blocks" / i, self.width, kept=1 + PATCHES if i == last else None) for i in range(depth)
        ]
        self.blocks = nn.ModuleList(blocks[: last + 1])
        self.norm = Norm(backbone / "norm", self.width)
        self.projections = nn.ModuleList(
            Linear(weights / "output_projections" / i, config.dim_out, self.width, 1, 1) for i in range(len(self.taps))
        )

    def forward(
        self,
        images: Images,
        extra: Float[Tensor, "image extra width"] | None = None,
        extra_visible: Bool[Tensor, "image extra"] | None = None,
    ) -> tuple[Float[Tensor, "image 256 out"], Float[Tensor, "image width"]]:
        """The patches' features and the last tap's class token. `extra` tokens join the sequence at its end."""
        x = self.embed(images)
        visible = None if extra_visible is None else F.pad(extra_visible, (x.shape[1], 0), value=True)
        if extra is not None:
            x = torch.cat([x, extra], dim=1)
        features = x.new_zeros(())
        for index, block in enumerate(self.blocks):
            x = block(x, visible)
            if index in self.taps:
                projection = self.projections[self.taps.index(index)]
                features = features + projection(self.norm(x[:, 1 : 1 + PATCHES])).float()
        return features, self.norm(x[:, 0])
