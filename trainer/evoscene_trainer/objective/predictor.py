"""The Scene Predictor: from the scene now and the true actions to the scene at each key frame."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from evoscene_trainer.policy.architecture import Architecture
from evoscene_trainer.policy.layers import (
    DecoderLayer,
    PreciseLinear,
    attention_pattern,
    learned,
    product_dtype,
    unit_scale,
)
from evoscene_trainer.policy.network import Scene


def causal_in_time(arch: Architecture) -> Bool[Tensor, "token token"]:
    """Over [state, scene, actions, query groups]: a token sees all that is known by its own moment.

    Action j leads from frame j to frame j + 1, so key frame k follows actions 0 to k - 1. The actions are causal among
    themselves, and the state and scene see none of them, or a later action would reach a query through those.
    """
    present = [0.0] * (1 + arch.slots)
    actions = [step + 0.5 for step in range(arch.horizon)]
    queries = [float(frame) for frame in arch.key_frames for _ in range(arch.slots)]
    moment = torch.tensor(present + actions + queries, device="cpu")
    return moment[:, None] >= moment


class ScenePredictor(nn.Module):
    mask: Tensor

    def __init__(self, arch: Architecture, layers: int) -> None:
        super().__init__()
        sizes = arch.backbone
        self.arch = arch
        self.state_proj = PreciseLinear(sizes.state_width, sizes.width)
        self.action_proj = PreciseLinear(sizes.action_width, sizes.width)
        self.query_embedding = learned(arch.scene_tokens, sizes.width)
        self.layers = nn.ModuleList(DecoderLayer(sizes.width, 2 * sizes.width, sizes) for _ in range(layers))
        self.register_buffer("mask", causal_in_time(arch), persistent=False)

    def forward(
        self,
        state: Float[Tensor, "batch state"],
        scene: Scene,
        actions: Float[Tensor, "batch horizon action"],
    ) -> Float[Tensor, "batch key_frame slot width"]:
        arch = self.arch
        queries = scene.repeat(1, len(arch.key_frames), 1) + self.query_embedding
        x = torch.cat([self.state_proj(state)[:, None], scene, self.action_proj(actions), queries], dim=1)
        positions = torch.arange(x.shape[1], device=x.device)
        pattern = attention_pattern(positions[None], self.mask[None], arch.backbone, product_dtype(x))
        for layer in self.layers:
            x, _ = layer(x, pattern)
        return unit_scale(x[:, -arch.scene_tokens :]).unflatten(1, (-1, arch.slots))
