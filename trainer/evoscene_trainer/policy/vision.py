"""Qwen2.5-VL's vision tower for square images of one size. It makes a token of each 28 x 28 pixels.

Patches are laid out window by window from the start, so attending within windows is a reshape.
Where the windows do not divide the image, it is padded to whole windows and the padding is hidden
as keys.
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
    """Attention among the patches of each window. With one window, that is the whole image."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(
        self,
        x: Float[Tensor, "image patch width"],
        rope: Float[Tensor, "2 patch 1 half_head"],
        patch_mask: Bool[Tensor, " patch"] | None,
        windows: int,
    ) -> Float[Tensor, "image patch width"]:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        q = rotate(q, cos=rope[0], sin=rope[1])
        k = rotate(k, cos=rope[0], sin=rope[1])
        q = _split_windows(q, windows)
        k = _split_windows(k, windows)
        v = _split_windows(v, windows)
        mask = None
        if patch_mask is not None:
            mask = patch_mask.view(windows, 1, 1, -1).repeat(len(x), 1, 1, 1)
        attended = F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).reshape(x.shape)
        return self.proj(attended)


def _split_windows(
    x: Float[Tensor, "image patch head head_size"], windows: int
) -> Float[Tensor, "image_x_window head window_patch head_size"]:
    return x.unflatten(1, (windows, -1)).flatten(0, 1).transpose(1, 2)


class VisionBlock(nn.Module):
    """One transformer block of the vision tower."""

    def __init__(self, backbone: Backbone, windows: int) -> None:
        super().__init__()
        width = backbone.vision_width
        self.windows = windows
        self.norm1 = RMSNorm(width)
        self.attn = VisionAttention(width, backbone.vision_heads)
        self.norm2 = RMSNorm(width)
        # Tensor cores need a multiple of 8, which 3420 is not. The added units load as zeros and
        # stay zero.
        mlp_width = 8 * math.ceil(backbone.vision_mlp / 8)
        self.mlp = SwiGLU(width, mlp_width, bias=True)

    def forward(
        self,
        x: Float[Tensor, "image patch width"],
        rope: Float[Tensor, "2 patch 1 half_head"],
        patch_mask: Bool[Tensor, " patch"] | None,
    ) -> Float[Tensor, "image patch width"]:
        x = x + self.attn(self.norm1(x), rope, patch_mask, self.windows)
        return x + self.mlp(self.norm2(x))


class Merger(nn.Module):
    """Merges each square of 2 x 2 patches into one token of the language model's width."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        merged_width = MERGE**2 * backbone.vision_width
        self.ln_q = RMSNorm(backbone.vision_width)
        self.mlp = nn.Sequential(
            nn.Linear(merged_width, merged_width),
            nn.GELU(),
            nn.Linear(merged_width, backbone.width),
        )

    def forward(self, x: Float[Tensor, "image patch vision_width"]) -> Float[Tensor, "image token width"]:
        merged = self.ln_q(x).unflatten(1, (-1, MERGE**2)).flatten(2)
        return self.mlp(merged)


class VisionTower(nn.Module):
    """Turns images into tokens for the language model."""

    rope: Tensor  # The cosines and the sines of each patch's rotary position.
    patch_mask: Tensor | None  # False for the padding. None if the image needs no padding.
    pixel_statistics: Tensor  # The mean and the standard deviation of each colour.

    def __init__(self, backbone: Backbone, image_size: int) -> None:
        super().__init__()
        self.image_size = image_size
        self.tokens_per_side = image_size // TOKEN_PIXELS
        self.window_size = min(WINDOW, self.tokens_per_side)
        self.windows_per_side = math.ceil(self.tokens_per_side / self.window_size)
        self.patch_weight = nn.Parameter(torch.randn(backbone.vision_width, 3, 2, PATCH, PATCH))
        self.blocks = nn.ModuleList()
        for index in range(backbone.vision_layers):
            windows = 1 if index in backbone.vision_full_layers else self.windows_per_side**2
            self.blocks.append(VisionBlock(backbone, windows))
        self.merger = Merger(backbone)
        with torch.device("cpu"):  # Tables are real even while the weights are on the meta device.
            self._add_tables(backbone.vision_width // backbone.vision_heads)

    def forward(self, images: Shaped[Tensor, "image 3 y x"]) -> Float[Tensor, "image token width"]:
        """Encodes RGB images with values from 0 to 255. The tokens come out row by row."""
        pixels = (images - self.pixel_statistics[0]).div_(self.pixel_statistics[1])
        if pixels.shape[-1] != self.image_size:
            pixels = F.interpolate(pixels, size=self.image_size, mode="bilinear", antialias=True)
        if self.patch_mask is not None:
            margin = self.windows_per_side * self.window_size * TOKEN_PIXELS - self.image_size
            pixels = F.pad(pixels, (0, margin, 0, margin))

        # Qwen convolves two identical frames, which is one product with the sum of the two kernels.
        x = F.linear(self._patches(pixels), self.patch_weight.sum(dim=2).flatten(1))
        for block in self.blocks:
            x = block(x, self.rope, self.patch_mask)
        return self._in_row_order(self.merger(x))

    def _add_tables(self, head_size: int) -> None:
        line = torch.arange(self._patches_per_side())
        grid = torch.stack(torch.meshgrid(line, line, indexing="ij"))
        coordinates = self._patches(grid[None])[0]  # [patch, (y, x)]
        half_head = head_size // 2
        frequencies = ROPE_THETA ** (-torch.arange(0, half_head, 2) / half_head)
        angles = (coordinates[:, :, None] * frequencies).flatten(1)[:, None]
        patch_mask = None
        if self.tokens_per_side % self.window_size:
            patch_mask = (coordinates < self.tokens_per_side * MERGE).all(dim=1)
        self.register_buffer("rope", torch.stack([angles.cos(), angles.sin()]), persistent=False)
        self.register_buffer("patch_mask", patch_mask, persistent=False)
        statistics = 255 * torch.tensor([PIXEL_MEAN, PIXEL_STD])[:, :, None, None]
        self.register_buffer("pixel_statistics", statistics, persistent=False)

    def _patches_per_side(self) -> int:
        """Counts the padding too."""
        return self.windows_per_side * self.window_size * MERGE

    def _patches(self, grid: Shaped[Tensor, "image channel y x"]) -> Shaped[Tensor, "image patch values"]:
        """Cuts a grid into patches, ordered by window, then by token, then by patch in the token."""
        patch_size = grid.shape[-1] // self._patches_per_side()
        side = (self.windows_per_side, self.window_size, MERGE, patch_size)
        # [image, channel, window y, token y, patch y, pixel y, window x, token x, patch x, pixel x]
        cells = grid.reshape(*grid.shape[:2], *side, *side)
        # [image, window y, window x, token y, token x, patch y, patch x, channel, pixel y, pixel x]
        cells = cells.permute(0, 2, 6, 3, 7, 4, 8, 1, 5, 9)
        return cells.flatten(7).flatten(1, 6)

    def _in_row_order(self, tokens: Float[Tensor, "image padded_token width"]) -> Float[Tensor, "image token width"]:
        """Undoes the order by windows, and drops the padding."""
        windows = self.windows_per_side
        tokens = tokens.unflatten(1, (windows, windows, self.window_size, self.window_size))
        grid = tokens.transpose(2, 3).flatten(3, 4).flatten(1, 2)  # [image, y, x, width]
        return grid[:, : self.tokens_per_side, : self.tokens_per_side].flatten(1, 2)
