"""The action expert: one denoising pass over [state, scene, actions], reading the VLM's keys and values."""

import math
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from evoscene_trainer.policy.architecture import Architecture
from evoscene_trainer.policy.layers import KeysValues, Layer, Pattern, PreciseLinear, RMSNorm, learned

SHORTEST_PERIOD, LONGEST_PERIOD = 0.004, 4.0


class Context(NamedTuple):
    """What the expert reads. It stays the same through all Euler steps."""

    cache: list[KeysValues]
    pattern: Pattern


class Flow(NamedTuple):
    """The two things that are denoised together. Without slots, the scene is empty."""

    actions: Float[Tensor, "batch horizon action"]
    scene: Float[Tensor, "batch key_frame slot width"]


class Clock(NamedTuple):
    """All that depends on the flow's time alone."""

    time: Float[Tensor, " #batch"]
    embedding: Float[Tensor, "#batch 1 expert_width"]
    modulation: Float[Tensor, "#batch layer norm 2 expert_width"]


class Expert(nn.Module):
    frequencies: Tensor

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        sizes, width = shape.backbone, shape.backbone.expert_width
        self.shape = shape
        self.state_proj = PreciseLinear(sizes.state_width, width)
        self.action_in_proj = PreciseLinear(sizes.action_width, width)
        self.action_time_mlp_in = nn.Linear(2 * width, width)
        self.action_time_mlp_out = nn.Linear(width, width)
        self.layers = nn.ModuleList(Layer(width, sizes.expert_mlp, sizes, timed=True) for _ in range(sizes.layers))
        self.norm = RMSNorm(width)
        self.action_out_proj = PreciseLinear(width, sizes.action_width)
        if shape.action_head == "clean":
            self.step_embedding = learned(shape.horizon, width)  # Pure noise does not tell a token its step.
        if shape.slots:
            self.scene_in_proj = nn.Linear(sizes.width, width)
            self.scene_embedding = learned(shape.scene_tokens, width)
            self.scene_out_proj = nn.Linear(width, sizes.width)
        periods = SHORTEST_PERIOD * (LONGEST_PERIOD / SHORTEST_PERIOD) ** torch.linspace(0, 1, width // 2, device="cpu")
        self.register_buffer("frequencies", 2 * math.pi / periods, persistent=False)

    def clocks(self, time: Float[Tensor, " passes_x_batch"], passes: int) -> list[Clock]:
        """For several passes at once, which takes four small products out of every layer of each."""
        angles = time[:, None, None] * self.frequencies  # Up to 1,571 radians, so time must stay in fp32.
        embedding = torch.cat([angles.sin(), angles.cos()], dim=-1)
        modulation = torch.stack([cast(Layer, layer).modulation(embedding) for layer in self.layers], dim=1)
        return list(map(Clock, time.chunk(passes), embedding.chunk(passes), modulation.chunk(passes)))

    def forward(self, context: Context, state: Float[Tensor, "batch state"], noisy: Flow, clock: Clock) -> Flow:
        """Returns the actions' velocity and the *clean* scene: this width cannot express the scene's wider noise."""
        actions = self.action_in_proj(noisy.actions)
        actions = self.action_time_mlp_in(torch.cat([actions, clock.embedding.expand_as(actions)], dim=-1))
        tokens = [self.state_proj(state)[:, None], self.action_time_mlp_out(F.silu(actions)).float()]
        if self.shape.action_head == "clean":
            tokens[1] = tokens[1] + self.step_embedding
        if self.shape.slots:
            tokens.insert(1, self.scene_in_proj(noisy.scene.flatten(1, 2)).float() + self.scene_embedding)
        x = torch.cat(tokens, dim=1)
        for layer, past, modulation in zip(self.layers, context.cache, clock.modulation.unbind(1), strict=True):
            x, _ = layer(x, context.pattern, past, modulation)
        _, scene, actions = self.norm(x).split([1, self.shape.scene_tokens, self.shape.horizon], dim=1)
        clean = self.scene_out_proj(scene).float().view_as(noisy.scene) if self.shape.slots else noisy.scene
        out = self.action_out_proj(actions)
        velocity = (noisy.actions - out) / clock.time[:, None, None] if self.shape.action_head == "clean" else out
        return Flow(velocity, clean)
