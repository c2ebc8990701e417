"""The action expert, which works on [state, scene, actions] while it reads the VLM's keys and values.

It is trained by flow matching. The flow's time runs from 1, which is pure noise, to 0, which is
clean actions.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from evoscene_trainer.policy.architecture import Architecture
from evoscene_trainer.policy.kv_cache import KVCache
from evoscene_trainer.policy.layers import AttentionInputs, DecoderLayer, PreciseLinear, RMSNorm, learned_embedding
from evoscene_trainer.policy.masks import Presence
from evoscene_trainer.policy.memory import Scene, with_memory_of
from evoscene_trainer.policy.outlook import Outlook

# The range of the sine waves that embed the flow's time.
SHORTEST_PERIOD = 0.004
LONGEST_PERIOD = 4.0


class Context(NamedTuple):
    """What the expert reads from the VLM. It stays the same through all Euler steps."""

    cache: KVCache
    attention: AttentionInputs
    present: Presence
    scene: Scene  # The scene now, after the correction.
    has_scene_tokens: bool


class Flow(NamedTuple):
    """The actions and the future scenes. Queried scenes have no noise, so they are empty until predicted."""

    actions: Float[Tensor, "batch horizon action"]
    scene: Float[Tensor, "batch key_frame slot width"]


class TimeConditioning(NamedTuple):
    """The flow's time, and all that the expert computes from the time alone."""

    time: Float[Tensor, " #batch"]
    embedding: Float[Tensor, "#batch 1 expert_width"]
    modulation: Float[Tensor, "#batch layer norm 2 expert_width"]

    def split(self, parts: int) -> list["TimeConditioning"]:
        """Cuts the batch into equal parts."""
        times = self.time.chunk(parts)
        embeddings = self.embedding.chunk(parts)
        modulations = self.modulation.chunk(parts)
        return list(map(TimeConditioning, times, embeddings, modulations))


class Expert(nn.Module):
    """A narrow transformer that has one layer for each layer of the VLM."""

    frequencies: Tensor

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        backbone = arch.backbone
        width = backbone.expert_width
        self.arch = arch
        self.state_proj = PreciseLinear(backbone.state_width, width)
        self.action_in_proj = PreciseLinear(backbone.action_width, width)
        self.action_time_mlp_in = nn.Linear(2 * width, width)
        self.action_time_mlp_out = nn.Linear(width, width)
        self.layers = nn.ModuleList()
        for _ in range(backbone.layers):
            self.layers.append(DecoderLayer(width, backbone.expert_mlp, backbone, time_conditioned=True))
        self.norm = RMSNorm(width)
        self.action_out_proj = PreciseLinear(width, backbone.action_width)
        if arch.action_head == "clean":
            # Pure noise does not tell a token which step of the chunk it is.
            self.step_embedding = learned_embedding(arch.horizon, width)
        if arch.shares_chunk:
            # Attention takes long to learn this. Until then, each action would choose a route of its own.
            self.chunk_proj = nn.Linear(arch.horizon * backbone.action_width, width)
        if arch.memory_width:
            # The keys and values of the prior slots come from before the memory's gate.
            self.scene_now_proj = nn.Linear(backbone.width, width)
        if arch.has_outlook:
            self.outlook = Outlook(arch)
        if arch.slots:
            if arch.future_scenes == "denoised":
                self.scene_in_proj = nn.Linear(backbone.width, width)
            self.scene_embedding = learned_embedding(arch.scene_tokens, width)
            self.scene_out_proj = nn.Linear(width, backbone.width)

        exponents = torch.linspace(0, 1, width // 2, device="cpu")
        periods = SHORTEST_PERIOD * (LONGEST_PERIOD / SHORTEST_PERIOD) ** exponents
        self.register_buffer("frequencies", 2 * math.pi / periods, persistent=False)

    def condition_on(self, time: Float[Tensor, " batch"]) -> TimeConditioning:
        """Embeds the flow's time, and computes from it the scale and shift of every norm.

        One matrix product does so for all layers, and its result can serve several passes.
        """
        # The angles reach 1,571 radians, so the time must stay in fp32.
        angles = time[:, None, None] * self.frequencies
        embedding = torch.cat([angles.sin(), angles.cos()], dim=-1)

        weights: list[Tensor] = []
        biases: list[Tensor] = []
        for module in self.layers.modules():
            if isinstance(module, RMSNorm):
                weights += [module.gamma.weight, module.beta.weight]
                biases += [module.gamma.bias, module.beta.bias]
        weight = torch.cat(weights)
        bias = torch.cat(biases)
        modulation = F.linear(embedding[:, 0], weight, bias)
        modulation = modulation.unflatten(1, (len(self.layers), 2, 2, -1))
        return TimeConditioning(time, embedding, modulation)

    def euler_schedule(self) -> list[TimeConditioning]:
        """Returns the conditioning for each step of sampling, from time 1 downwards."""
        steps = self.arch.euler_steps
        times = torch.arange(steps, 0, -1, device=self.frequencies.device) / steps
        return self.condition_on(shift_time(times, self.arch.time_shift)).split(steps)

    def forward(
        self,
        context: Context,
        state: Float[Tensor, "batch state"],
        noisy: Flow,
        conditioning: TimeConditioning,
    ) -> Flow:
        """Predicts the velocity of the actions, and the *clean* scene.

        The scene is wider than the expert, so the expert could not express the scene's noise, which
        is part of a velocity.
        """
        x = self.embed(state, noisy, conditioning, context.scene, context.has_scene_tokens)
        pasts = context.cache.layers()
        modulations = conditioning.modulation.unbind(1)
        for layer, past, modulation in zip(self.layers, pasts, modulations, strict=True):
            x, _ = layer(x, context.attention, past, modulation)
        return self.read_out(x, noisy, conditioning, context.scene if context.has_scene_tokens else None)

    def embed(
        self,
        state: Float[Tensor, "batch state"],
        noisy: Flow,
        conditioning: TimeConditioning,
        now: Scene,
        with_scene: bool,
    ) -> Float[Tensor, "batch token expert_width"]:
        """Makes the expert's input tokens: [state, scene, actions]."""
        actions = self.action_in_proj(noisy.actions)
        time = conditioning.embedding.expand_as(actions)
        actions = self.action_time_mlp_in(torch.cat([actions, time], dim=-1))
        state_token = self.state_proj(state)[:, None]
        action_tokens = self.action_time_mlp_out(F.silu(actions)).float()
        if self.arch.action_head == "clean":
            action_tokens = action_tokens + self.step_embedding
        scene_tokens = [self._scene_tokens(noisy)] if with_scene else []
        x = torch.cat([state_token, *scene_tokens, action_tokens], dim=1)
        if self.arch.shares_chunk:
            x = x + self.chunk_proj(noisy.actions.flatten(1))[:, None]
        if self.arch.memory_width:
            x = x + self.scene_now_proj(now.mean(dim=1))[:, None]
        if self.arch.has_outlook:
            x = x + self.outlook(now, state)[:, None]
        return x

    def _scene_tokens(self, noisy: Flow) -> Float[Tensor, "batch scene_token expert_width"]:
        if self.arch.future_scenes == "queried":
            return self.scene_embedding.float().expand(len(noisy.actions), -1, -1)
        return self.scene_in_proj(noisy.scene.flatten(1, 2)).float() + self.scene_embedding

    def read_out(
        self,
        x: Float[Tensor, "batch token expert_width"],
        noisy: Flow,
        conditioning: TimeConditioning,
        now: Scene | None,
    ) -> Flow:
        """Turns the last layer's tokens into the actions' velocity and, given the scene `now`, the future scenes."""
        arch = self.arch
        scene_count = 0 if now is None else arch.scene_tokens
        _, scene_tokens, action_tokens = self.norm(x).split([1, scene_count, arch.horizon], dim=1)
        clean_scene = noisy.scene  # Without scene tokens it is empty.
        if now is not None:
            clean_scene = self.scene_out_proj(scene_tokens).float().unflatten(1, (-1, arch.slots))
            if arch.predicts_change:
                # A head that has learned little then hands the scene on, and does not erase it.
                clean_scene = clean_scene + now.detach()[:, None]
            clean_scene = with_memory_of(now.detach(), clean_scene, arch)

        output = self.action_out_proj(action_tokens)
        if arch.action_head == "velocity":
            return Flow(output, clean_scene)
        velocity = (noisy.actions - output) / conditioning.time[:, None, None]
        return Flow(velocity, clean_scene)


def shift_time(time: Float[Tensor, "*shape"], shift: float) -> Float[Tensor, "*shape"]:
    """Multiplies the ratio of noise to signal by `shift`. Times 0 and 1 stay, and `1 / shift` undoes it.

    A chunk's actions are so alike that even under heavy noise they give one another away. Only near
    time 1 must the expert look at the scene, and only there does it choose between two routes.
    """
    return shift * time / (1 + (shift - 1) * time)


def euler_step(
    noisy: Flow,
    predicted: Flow,
    noise: Flow,
    action_mask: Bool[Tensor, " action"],
    conditioning: TimeConditioning,
    arch: Architecture,
) -> Flow:
    """Takes one of the steps from noise at time 1 to clean actions and scenes at time 0."""
    velocity, clean_scene = predicted
    # No loss trains the velocity of padding dimensions. They follow the path that they have in
    # training, from their noise to zero.
    velocity = torch.where(action_mask, velocity, noise.actions)
    steps_in_whole, steps_in_rest = _step_counts(conditioning.time, arch)
    actions = noisy.actions - velocity / steps_in_whole
    if arch.future_scenes == "queried":
        return Flow(actions, clean_scene)
    scene = noisy.scene - (noisy.scene - clean_scene) / steps_in_rest
    return Flow(actions, scene)


def _step_counts(time: Float[Tensor, "1"], arch: Architecture) -> tuple[Tensor | int, Tensor]:
    """Tells how many steps of the present size would cover the whole flow, and how many the rest of it."""
    steps = arch.euler_steps
    steps_left = (shift_time(time, 1 / arch.time_shift) * steps).round()
    if arch.time_shift == 1:  # Whole numbers, so that nothing is rounded.
        return steps, steps_left
    size = time - shift_time((steps_left - 1) / steps, arch.time_shift)
    return 1 / size, time / size
