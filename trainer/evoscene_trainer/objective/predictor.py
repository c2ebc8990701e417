"""The Scene Predictor, which predicts the scene at each key frame from the scene now and the true actions."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from evoscene_trainer.policy.architecture import Architecture
from evoscene_trainer.policy.layers import (
    DecoderLayer,
    PreciseLinear,
    attention_inputs,
    learned_embedding,
    product_dtype,
    unit_scale,
)
from evoscene_trainer.policy.memory import Scene, with_memory_of


def causal_mask(arch: Architecture) -> Bool[Tensor, "token token"]:
    """Lets each of [state, scene, actions, queries] see all that is known by its own moment.

    Action j leads from frame j to frame j + 1, so key frame k follows actions 0 to k - 1. The
    actions are causal among themselves, and the state and the scene see none of them. Otherwise a
    later action would reach a query through those tokens.
    """
    moments = [0.0] * (1 + arch.slots)  # The state and the scene.
    for step in range(arch.horizon):
        moments.append(step + 0.5)
    for frame in arch.key_frames:
        moments += [float(frame)] * arch.slots
    moment = torch.tensor(moments, device="cpu")
    return moment[:, None] >= moment


class ScenePredictor(nn.Module):
    """A small transformer with one group of query tokens for each key frame."""

    mask: Tensor

    def __init__(self, arch: Architecture, layers: int) -> None:
        super().__init__()
        backbone = arch.backbone
        width = backbone.width
        self.arch = arch
        self.state_proj = PreciseLinear(backbone.state_width, width)
        self.action_proj = PreciseLinear(backbone.action_width, width)
        self.query_embedding = learned_embedding(arch.scene_tokens, width)
        self.layers = nn.ModuleList(DecoderLayer(width, 2 * width, backbone) for _ in range(layers))
        self.register_buffer("mask", causal_mask(arch), persistent=False)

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
        attention = attention_inputs(positions[None], self.mask[None], arch.backbone, product_dtype(x))
        for layer in self.layers:
            x, _ = layer(x, attention)
        future_scenes = unit_scale(x[:, -arch.scene_tokens :])
        return with_memory_of(scene, future_scenes.unflatten(1, (-1, arch.slots)), arch)
