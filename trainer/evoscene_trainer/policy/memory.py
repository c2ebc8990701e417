"""The memory: the last channels of every slot of a scene, which stay as they are unless a gate opens.

Each pass through the VLM and the expert rewrites a scene, so that little of it outlasts three
chunks. No prediction changes these channels, and an observation changes them only through the gate.
"""

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from evoscene_trainer.policy.architecture import Architecture

GATE_BIAS = -4.0  # A new gate lets 2% through.

Scene = Float[Tensor, "batch slot width"]
FutureScenes = Float[Tensor, "batch key_frame slot width"]


class MemoryGate(nn.Module):
    """Decides, channel by channel, how much of the memory an observation overwrites."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.memory_width = arch.memory_width
        self.opening = nn.Linear(arch.backbone.width, arch.memory_width)

    def forward(self, corrected: Scene, prior: Scene, has_no_prior: Bool[Tensor, " batch"]) -> Scene:
        start = corrected.shape[-1] - self.memory_width
        opening = torch.sigmoid(self.opening(corrected).float() + GATE_BIAS)
        written = corrected[..., start:]
        memory = torch.lerp(prior[..., start:], written, opening)
        memory = torch.where(has_no_prior[:, None, None], written, memory)
        return torch.cat([corrected[..., :start], memory], dim=-1)


def with_memory_of(now: Scene, future: FutureScenes, arch: Architecture) -> FutureScenes:
    """Gives each future scene the memory of the scene now."""
    if not arch.memory_width:
        return future
    start = arch.backbone.width - arch.memory_width
    memory = now[:, None, :, start:].expand(-1, future.shape[1], -1, -1)
    return torch.cat([future[..., :start], memory], dim=-1)
