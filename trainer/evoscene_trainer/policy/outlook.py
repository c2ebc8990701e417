"""The outlook: where the robot will be many chunks later, as far as the scene can tell.

Gradients reach back only `batch.unroll` chunks, so the action loss cannot teach a scene to keep what
is needed later than that. The outlook's loss asks for it at every chunk in between. The expert reads
the outlook too, which is far easier than to decode the memory once more.
"""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from evoscene_trainer.policy.architecture import Architecture
from evoscene_trainer.policy.memory import Scene

OUTLOOK_CHUNKS = (4, 8, 16)  # How far ahead its states lie. An episode's last frame ends them.
# The first layer reads a whole scene. At the full-size expert's width, it would cost `lora` a third pass on 24 GB.
WIDEST = 128


class Outlook(nn.Module):
    """Predicts later states. It is given the present state, so that the scene need not spend room on that."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        backbone = arch.backbone
        width = min(backbone.expert_width, WIDEST)
        output_width = len(OUTLOOK_CHUNKS) * backbone.state_width
        self.mlp = nn.Sequential(
            nn.Linear(arch.slots * backbone.width + backbone.state_width, width),
            nn.GELU(),
            nn.Linear(width, output_width),
        )
        self.to_expert = nn.Linear(output_width, backbone.expert_width)

    def later_states(self, scene: Scene, state: Float[Tensor, "batch state"]) -> Float[Tensor, "batch moment state"]:
        """Returns the state at each of `OUTLOOK_CHUNKS`."""
        predicted = self.mlp(torch.cat([scene.flatten(1), state], dim=1))
        return predicted.float().unflatten(1, (len(OUTLOOK_CHUNKS), -1))

    def forward(self, scene: Scene, state: Float[Tensor, "batch state"]) -> Float[Tensor, "batch expert_width"]:
        """Tells the expert how far the robot still has to move."""
        moves = self.later_states(scene, state) - state[:, None]
        return self.to_expert(moves.flatten(1))
