"""The trunk of Pi3 and Pi3X: each view is encoded alone, then attention alternates within and across views."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from evoscene_teachers.checkpoint import Checkpoint
from evoscene_teachers.networks.transformer import HEAD_WIDTH, Block, Heads, Norm
from evoscene_teachers.networks.vit import GRID, PATCHES, Embedding, measure

ENCODER_REGISTERS = 4
DECODER_REGISTERS = 5
ROTARY_BASE = 100.0
RELEASED_DECODER_DEPTHS = {1024: 36}  # By width, as for the encoder.


class Rotary(nn.Module):
    """2-D rotary positions. Registers sit at (0, 0) and patch (r, c) at (r + 1, c + 1), the same in every view.

    A head's channels are laid out as (axis: row or column, member of the pair, frequency).
    """

    def __init__(self) -> None:
        super().__init__()
        steps = torch.arange(1.0, GRID + 1)
        patch_positions = torch.stack(torch.meshgrid(steps, steps, indexing="ij"), dim=-1).flatten(0, 1)
        positions = torch.cat([torch.zeros(DECODER_REGISTERS, 2), patch_positions])
        frequencies = HEAD_WIDTH // 4
        angles = positions[:, None, :, None] * ROTARY_BASE ** (-torch.arange(frequencies) / frequencies)
        self.cos = nn.Buffer(torch.stack([angles.cos(), angles.cos()], dim=-2))  # [token, 1, axis, member, frequency]
        self.sin = nn.Buffer(torch.stack([-angles.sin(), angles.sin()], dim=-2))

    def forward(self, heads: Heads) -> Heads:
        pairs = heads.unflatten(-1, (2, 2, -1)).unflatten(1, (-1, len(self.cos)))
        return torch.addcmul(pairs * self.cos, pairs.flip(-2), self.sin).reshape(heads.shape)


class Pi3(nn.Module):
    def __init__(self, weights: Checkpoint) -> None:
        super().__init__()
        encoder, decoder = weights / "encoder", weights / "decoder"
        self.width, encoder_depth = measure(encoder)
        self.embed = Embedding(encoder, weights, self.width, ENCODER_REGISTERS)
        self.encoder = nn.Sequential(*(Block(encoder / "blocks" / i, self.width) for i in range(encoder_depth)))
        self.encoder_norm = Norm(encoder / "norm", self.width)

        self.registers = nn.Buffer(weights.take("register_token", 1, 1, DECODER_REGISTERS, self.width)[0])
        depth = RELEASED_DECODER_DEPTHS.get(self.width) or max(decoder.count(), 2)
        rotary = Rotary()
        self.within_view = nn.ModuleList(Block(decoder / i, self.width, rotary) for i in range(0, depth, 2))
        self.across_views = nn.ModuleList(Block(decoder / (i + 1), self.width, rotary) for i in range(0, depth, 2))

    def forward(self, images: Float[Tensor, "batch view 3 224 224"]) -> Float[Tensor, "batch view 256 twice_width"]:
        """The outputs of the last two blocks side by side, with no final norm: what Pi3's own heads read."""
        batch, views = images.shape[:2]
        encoded = self.encoder_norm(self.encoder(self.embed(images.flatten(0, 1)))[:, -PATCHES:])
        x = torch.cat([self.registers.expand(batch * views, -1, -1), encoded], dim=1)
        for within_view, across_views in zip(self.within_view, self.across_views, strict=True):
            before_last = within_view(x)
            x = across_views(before_last.reshape(batch, -1, self.width)).reshape(before_last.shape)
        return torch.cat([before_last[:, -PATCHES:], x[:, -PATCHES:]], dim=-1).unflatten(0, (batch, views))
