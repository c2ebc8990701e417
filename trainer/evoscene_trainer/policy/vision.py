"""Qwen2.5-VL's vision tower for square images of one size: pixels in, one token per 28 x 28 pixels out.

Patches are laid out window by window from the start, so attending within windows is a reshape. Where the windows do
not divide the image, it is padded to whole windows and the padding is hidden as keys.
"""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Shaped
from torch import Tensor, nn

from evoscene_trainer.policy.architecture import MERGE, PATCH, TOKEN_PIXELS, Backbone
from evoscene_trainer.policy.layers import ROPE_THETA, RMSNorm, SwiGLU, rotate

WINDOW = 4  # Image tokens along a side of an attention window.
PIXEL_MEAN = (0.48145466, 0.4578275, 0.40821073)
PIXEL_STD = (0.26862954, 0.26130258, 0.27577711)


class VisionAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(
        self,
        x: Float[Tensor, "image patch width"],
        rope: Float[Tensor, "2 patch 1 half_head"],
        real: Bool[Tensor, " patch"] | None,
        windows: int,
    ) -> Float[Tensor, "image patch width"]:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        q, k, v = (
            part.unflatten(1, (windows, -1)).flatten(0, 1).transpose(1, 2)
            for part in (rotate(q, rope[0], rope[1]), rotate(k, rope[0], rope[1]), v)
        )
        mask = None if real is None else real.view(windows, 1, 1, -1).repeat(len(x), 1, 1, 1)
        return self.proj(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).reshape(x.shape))


class VisionBlock(nn.Module):
    def __init__(self, sizes: Backbone, windows: int) -> None:
        super().__init__()
        self.windows = windows
        self.norm1 = RMSNorm(sizes.vision_width)
        self.attn = VisionAttention(sizes.vision_width, sizes.vision_heads)
        self.norm2 = RMSNorm(sizes.vision_width)
        # Tensor cores need a multiple of 8, which 3420 is not. The added units load as zeros and stay zero.
        self.mlp = SwiGLU(sizes.vision_width, 8 * math.ceil(sizes.vision_mlp / 8), bias=True)

    def forward(
        self,
        x: Float[Tensor, "image patch width"],
        rope: Float[Tensor, "2 patch 1 half_head"],
        real: Bool[Tensor, " patch"] | None,
    ) -> Float[Tensor, "image patch width"]:
        x = x + self.attn(self.norm1(x), rope, real, self.windows)
        return x + self.mlp(self.norm2(x))


class Merger(nn.Module):
    def __init__(self, sizes: Backbone) -> None:
        super().__init__()
        joined = MERGE**2 * sizes.vision_width
        self.ln_q = RMSNorm(sizes.vision_width)
        self.mlp = nn.Sequential(nn.Linear(joined, joined), nn.GELU(), nn.Linear(joined, sizes.width))

    def forward(self, x: Float[Tensor, "image patch vision_width"]) -> Float[Tensor, "image token width"]:
        return self.mlp(self.ln_q(x).unflatten(1, (-1, MERGE**2)).flatten(2))


class VisionTower(nn.Module):
    rope: Tensor
    real: Tensor | None
    pixel_statistics: Tensor

    def __init__(self, sizes: Backbone, image_size: int) -> None:
        super().__init__()
        self.image_size = image_size
        self.side = image_size // TOKEN_PIXELS
        self.window = min(WINDOW, self.side)
        self.across = math.ceil(self.side / self.window)
        self.patch_weight = nn.Parameter(torch.randn(sizes.vision_width, 3, 2, PATCH, PATCH))
        self.blocks = nn.ModuleList(
            VisionBlock(sizes, windows=1 if index in sizes.vision_full_layers else self.across**2)
            for index in range(sizes.vision_layers)
        )
        self.merger = Merger(sizes)
        with torch.device("cpu"):  # Tables are real even while the weights are on the meta device.
            self._add_tables(sizes.vision_width // sizes.vision_heads)

    def _add_tables(self, head_size: int) -> None:
        line = torch.arange(self.across * self.window * MERGE)
        places = self._patches(torch.stack(torch.meshgrid(line, line, indexing="ij"))[None])[0]  # [patch, (y, x)]
        frequencies = ROPE_THETA ** (-torch.arange(0, head_size // 2, 2) / (head_size // 2))
        angles = (places[:, :, None] * frequencies).flatten(1)[:, None]
        real = (places < self.side * MERGE).all(dim=1) if self.side % self.window else None
        self.register_buffer("rope", torch.stack([angles.cos(), angles.sin()]), persistent=False)
        self.register_buffer("real", real, persistent=False)
        statistics = 255 * torch.tensor([PIXEL_MEAN, PIXEL_STD])[:, :, None, None]
        self.register_buffer("pixel_statistics", statistics, persistent=False)

    def _patches(self, grid: Shaped[Tensor, "image channel y x"]) -> Shaped[Tensor, "image patch values"]:
        """Cuts a grid into patches, ordered by window, then by token in the window, then by patch in the token."""
        axis = (self.across, self.window, MERGE, grid.shape[-1] // (self.across * self.window * MERGE))
        cells = grid.reshape(*grid.shape[:2], *axis, *axis)
        return cells.permute(0, 2, 6, 3, 7, 4, 8, 1, 5, 9).flatten(7).flatten(1, 6)

    def forward(self, images: Shaped[Tensor, "image 3 y x"]) -> Float[Tensor, "image token width"]:
        """Takes RGB from 0 to 255. Tokens come out in row order."""
        pixels = (images - self.pixel_statistics[0]).div_(self.pixel_statistics[1])
        if pixels.shape[-1] != self.image_size:
            pixels = F.interpolate(pixels, size=self.image_size, mode="bilinear", antialias=True)
        if self.real is not None:
            margin = self.across * self.window * TOKEN_PIXELS - self.image_size
            pixels = F.pad(pixels, (0, margin, 0, margin))
        # Qwen convolves two identical frames, which is one product with the sum of the two kernels.
        x = F.linear(self._patches(pixels), self.patch_weight.sum(dim=2).flatten(1))
        for block in self.blocks:
            x = block(x, self.rope, self.real)
        tokens = self.merger(x).unflatten(1, (self.across, self.across, self.window, self.window))
        rows = tokens.transpose(2, 3).flatten(3, 4).flatten(1, 2)
        return rows[:, : self.side, : self.side].flatten(1, 2)
