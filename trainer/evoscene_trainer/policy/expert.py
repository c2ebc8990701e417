"""The action expert: one denoising pass over [state, scene, actions], reading the VLM's keys and values."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from evoscene_trainer.policy.architecture import Architecture
from evoscene_trainer.policy.layers import AttentionInputs, Cache, DecoderLayer, PreciseLinear, RMSNorm, learned

SHORTEST_PERIOD, LONGEST_PERIOD = 0.004, 4.0


class Context(NamedTuple):
    """What the expert reads. It stays the same through all Euler steps."""

    cache: Cache
    pattern: AttentionInputs


class Flow(NamedTuple):
    """The two things that are denoised together. Without slots, the scene is empty."""

    actions: Float[Tensor, "batch horizon action"]
    scene: Float[Tensor, "batch key_frame slot width"]


class TimeConditioning(NamedTuple):
    """All that depends on the flow's time alone."""

    time: Float[Tensor, " #batch"]
    embedding: Float[Tensor, "#batch 1 expert_width"]
    modulation: Float[Tensor, "#batch layer norm 2 expert_width"]

    def split(self, parts: int) -> list["TimeConditioning"]:
        """Equal parts of the batch."""
        return list(map(TimeConditioning, *(tensor.chunk(parts) for tensor in self)))


class Expert(nn.Module):
    frequencies: Tensor

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        sizes, width = arch.backbone, arch.backbone.expert_width
        self.arch = arch
        self.state_proj = PreciseLinear(sizes.state_width, width)
        self.action_in_proj = PreciseLinear(sizes.action_width, width)
        self.action_time_mlp_in = nn.Linear(2 * width, width)
        self.action_time_mlp_out = nn.Linear(width, width)
        self.layers = nn.ModuleList(
            DecoderLayer(width, sizes.expert_mlp, sizes, timed=True) for _ in range(sizes.layers)
        )
        self.norm = RMSNorm(width)
        self.action_out_proj = PreciseLinear(width, sizes.action_width)
        if arch.action_head == "clean":
            self.step_embedding = learned(arch.horizon, width)  # Pure noise does not tell a token its step.
        if arch.slots:
            self.scene_in_proj = nn.Linear(sizes.width, width)
            self.scene_embedding = learned(arch.scene_tokens, width)
            self.scene_out_proj = nn.Linear(width, sizes.width)
        periods = SHORTEST_PERIOD * (LONGEST_PERIOD / SHORTEST_PERIOD) ** torch.linspace(0, 1, width // 2, device="cpu")
        self.register_buffer("frequencies", 2 * math.pi / periods, persistent=False)

    def clock(self, time: Float[Tensor, " batch"]) -> TimeConditioning:
        """One product gives every layer its modulation, and can serve several passes."""
        angles = time[:, None, None] * self.frequencies  # Up to 1,571 radians, so time must stay in fp32.
        embedding = torch.cat([angles.sin(), angles.cos()], dim=-1)
        norms = [norm for norm in self.layers.modules() if isinstance(norm, RMSNorm)]
        linears = [linear for norm in norms for linear in (norm.gamma, norm.beta)]
        weight, bias = torch.cat([linear.weight for linear in linears]), torch.cat([linear.bias for linear in linears])
        modulation = F.linear(embedding[:, 0], weight, bias).unflatten(1, (len(self.layers), 2, 2, -1))
        return TimeConditioning(time, embedding, modulation)

    def euler_clocks(self) -> list[TimeConditioning]:
        """One for each step of sampling, from time 1 downwards."""
        steps = self.arch.euler_steps
        return self.clock(torch.arange(steps, 0, -1, device=self.frequencies.device) / steps).split(steps)

    def forward(
        self, context: Context, state: Float[Tensor, "batch state"], noisy: Flow, clock: TimeConditioning
    ) -> Flow:
        """Returns the actions' velocity and the *clean* scene: this width cannot express the scene's wider noise."""
        x = self.embed(state, noisy, clock)
        for layer, past, modulation in zip(
            self.layers, context.cache.layers(), clock.modulation.unbind(1), strict=True
        ):
            x, _ = layer(x, context.pattern, past, modulation)
        return self.read_out(x, noisy, clock)

    def embed(
        self, state: Float[Tensor, "batch state"], noisy: Flow, clock: TimeConditioning
    ) -> Float[Tensor, "batch token expert_width"]:
        actions = self.action_in_proj(noisy.actions)
        actions = self.action_time_mlp_in(torch.cat([actions, clock.embedding.expand_as(actions)], dim=-1))
        tokens = [self.state_proj(state)[:, None], self.action_time_mlp_out(F.silu(actions)).float()]
        if self.arch.action_head == "clean":
            tokens[1] = tokens[1] + self.step_embedding
        if self.arch.slots:
            tokens.insert(1, self.scene_in_proj(noisy.scene.flatten(1, 2)).float() + self.scene_embedding)
        return torch.cat(tokens, dim=1)

    def read_out(self, x: Float[Tensor, "batch token expert_width"], noisy: Flow, clock: TimeConditioning) -> Flow:
        _, scene, actions = self.norm(x).split([1, self.arch.scene_tokens, self.arch.horizon], dim=1)
        clean = self.scene_out_proj(scene).float().view_as(noisy.scene) if self.arch.slots else noisy.scene
        out = self.action_out_proj(actions)
        velocity = (noisy.actions - out) / clock.time[:, None, None] if self.arch.action_head == "clean" else out
        return Flow(velocity, clean)


def euler_step(
    noisy: Flow, predicted: Flow, noise: Flow, action_mask: Bool[Tensor, " action"], clock: TimeConditioning, steps: int
) -> Flow:
    """One of `steps` equal steps from noise at time 1 to clean actions and scenes at time 0."""
    velocity, clean_scene = predicted
    remaining = (clock.time * steps).round()
    # No loss trains the velocity of padding dimensions. They follow the path that they have in training.
    actions = noisy.actions - torch.where(action_mask, velocity, noise.actions) / steps
    return Flow(actions, noisy.scene - (noisy.scene - clean_scene) / remaining)
