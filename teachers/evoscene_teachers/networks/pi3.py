"""The trunk of Pi3 and Pi3X.

Each view is encoded alone. The decoder then alternates attention within a view and across views.
"""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from evoscene_teachers.networks.transformer import HEAD_WIDTH, Block, Heads, Norm
from evoscene_teachers.networks.vit import GRID, PATCHES, Embedding, width_and_depth
from evoscene_teachers.weights.checkpoint import Checkpoint

ENCODER_REGISTERS = 4
DECODER_REGISTERS = 5
ROTARY_BASE = 100.0
RELEASED_DECODER_DEPTHS = {1024: 36}  # By width, as for the encoder.


class Rotary(nn.Module):
    """Applies 2-D rotary position embeddings to queries or keys.

    Registers sit at (0, 0) and patch (r, c) at (r + 1, c + 1), the same in every view. A head's
    channels are laid out as (axis: row or column, member of the pair, frequency).
    """

    def __init__(self) -> None:
        super().__init__()
        steps = torch.arange(1.0, GRID + 1)
        rows, columns = torch.meshgrid(steps, steps, indexing="ij")
        patch_positions = torch.stack([rows, columns], dim=-1).flatten(0, 1)
        positions = torch.cat([torch.zeros(DECODER_REGISTERS, 2), patch_positions])
        positions = positions[:, None, :, None]  # [token, 1, axis, 1]
        frequency_count = HEAD_WIDTH // 4
        frequencies = ROTARY_BASE ** (-torch.arange(frequency_count) / frequency_count)
        angles = positions * frequencies
        # Both are [token, 1, axis, member, frequency].
        self.cos = nn.Buffer(torch.stack([angles.cos(), angles.cos()], dim=-2))
        self.sin = nn.Buffer(torch.stack([-angles.sin(), angles.sin()], dim=-2))

    def forward(self, heads: Heads) -> Heads:
        """Rotates each pair of channels. The sequence may hold one view or several."""
        tokens_per_view = len(self.cos)
        # [sequence, view, token, head, axis, member, frequency]
        pairs = heads.unflatten(-1, (2, 2, -1)).unflatten(1, (-1, tokens_per_view))
        rotated = torch.addcmul(pairs * self.cos, pairs.flip(-2), self.sin)
        return rotated.reshape(heads.shape)


class Pi3(nn.Module):
    """Pi3's encoder and decoder, without the heads that predict points and cameras."""

    def __init__(self, weights: Checkpoint) -> None:
        super().__init__()
        encoder = weights / "encoder"
        self.width, encoder_depth = width_and_depth(encoder)
        self.embed = Embedding(encoder, weights, self.width, ENCODER_REGISTERS)
        self.encoder = nn.Sequential()
        for index in range(encoder_depth):
            self.encoder.append(Block(encoder / "blocks" / index, self.width))
        self.encoder_norm = Norm(encoder / "norm", self.width)

        decoder = weights / "decoder"
        registers = weights.take("register_token", 1, 1, DECODER_REGISTERS, self.width)
        self.registers = nn.Buffer(registers[0])
        depth = RELEASED_DECODER_DEPTHS.get(self.width)
        if depth is None:
            depth = max(decoder.count_layers(), 2)
        rotary = Rotary()
        self.within_view = nn.ModuleList()
        for index in range(0, depth, 2):
            self.within_view.append(Block(decoder / index, self.width, rotary))
        self.across_views = nn.ModuleList()
        for index in range(0, depth, 2):
            self.across_views.append(Block(decoder / (index + 1), self.width, rotary))

    def forward(self, images: Float[Tensor, "batch view 3 224 224"]) -> Float[Tensor, "batch view 256 twice_width"]:
        """Returns the outputs of the last two blocks side by side, with no final norm.

        That is what Pi3's own heads read.
        """
        batch, views = images.shape[:2]
        encoded = self.encoder(self.embed(images.flatten(0, 1)))
        encoded = self.encoder_norm(encoded[:, -PATCHES:])
        registers = self.registers.expand(batch * views, -1, -1)
        x = torch.cat([registers, encoded], dim=1)

        for within_view, across_views in zip(self.within_view, self.across_views, strict=True):
            before_last = within_view(x)
            all_views = before_last.reshape(batch, -1, self.width)
            x = across_views(all_views).reshape(before_last.shape)

        features = torch.cat([before_last[:, -PATCHES:], x[:, -PATCHES:]], dim=-1)
        return features.unflatten(0, (batch, views))
