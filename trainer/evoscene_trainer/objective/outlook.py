"""The outlook: a head that tells from the scene where the robot will be many chunks later.

Gradients reach back only `batch.unroll` chunks, so the action loss cannot teach a scene to keep what
is needed later than that. This loss asks for it at every chunk in between.
"""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from evoscene_trainer.objective.batch import OUTLOOK_CHUNKS
from evoscene_trainer.policy.architecture import Architecture
from evoscene_trainer.policy.memory import Scene

# The first layer reads a whole scene. At the full-size expert's width, it would cost `lora` a third pass on 24 GB.
WIDEST = 128


class OutlookHead(nn.Module):
    """Predicts later states. It is given the present state, so that the scene need not spend room on that."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        backbone = arch.backbone
        width = min(backbone.expert_width, WIDEST)
        self.mlp = nn.Sequential(
            nn.Linear(arch.slots * backbone.width + backbone.state_width, width),
            nn.GELU(),
            nn.Linear(width, len(OUTLOOK_CHUNKS) * backbone.state_width),
        )

    def forward(
        self, scene: Scene, state: Float[Tensor, "batch state"], later_states: Float[Tensor, "batch moment dimension"]
    ) -> Float[Tensor, " batch"]:
        """Returns the mean absolute error. `later_states` has only the robot's real dimensions."""
        predicted = self.mlp(torch.cat([scene.flatten(1), state], dim=1)).float()
        moments, dimensions = later_states.shape[1:]
        predicted = predicted.unflatten(1, (moments, -1))[..., :dimensions]
        return (predicted - later_states).abs().mean(dim=(1, 2))
