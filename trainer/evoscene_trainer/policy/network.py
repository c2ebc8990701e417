"""The policy network, in the three stages that a chunk goes through.

observe   images, observation slots and language: most of the work, and independent of the prior
correct   the prior slots read the observation slots and become the scene
sample    the expert denoises actions and future scenes together; one of those scenes is the next prior
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor, nn

from evoscene_trainer.policy.architecture import Architecture
from evoscene_trainer.policy.expert import Context, Expert, Flow, euler_step
from evoscene_trainer.policy.layers import Cache, DecoderLayer, RMSNorm, attention_pattern, learned, unit_scale
from evoscene_trainer.policy.masks import (
    Presence,
    observation_slots,
    prefix_visibility,
    prior_visibility,
    suffix_visibility,
)
from evoscene_trainer.policy.vision import VisionTower

Scene = Float[Tensor, "batch slot width"]


class Prefix(NamedTuple):
    hidden: Float[Tensor, "batch token width"]  # [images, observation slots, language], after the final norm.
    cache: Cache
    present: Presence

    def split(self, parts: int) -> list["Prefix"]:
        """Equal parts of the batch."""
        hidden, views, input_ids = (tensor.chunk(parts) for tensor in (self.hidden, *self.present))
        return list(map(Prefix, hidden, self.cache.split(parts), map(Presence, views, input_ids)))


class Slots(nn.Module):
    """The learned inputs of the scene prefix."""

    pooling: Tensor

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.recurrent = arch.recurrent
        self.bank = learned(arch.bank_size, arch.backbone.width)
        self.first_prior = learned(arch.slots, arch.backbone.width)
        self.prior_embedding = learned(arch.slots, arch.backbone.width)
        pooling = F.adaptive_avg_pool1d(torch.eye(arch.bank_size, device="cpu"), arch.slots).T
        self.register_buffer("pooling", pooling.contiguous(), persistent=False)

    def observation(self) -> Float[Tensor, "slot width"]:
        """Each slot is the mean of a run of the bank's rows."""
        return self.pooling @ self.bank.float()

    def prior(self, carried: Scene, is_chain_start: Bool[Tensor, " batch"]) -> Scene:
        """Where `is_chain_start`, the learned prior replaces the carried one."""
        is_chain_start = is_chain_start if self.recurrent else torch.ones_like(is_chain_start)
        return torch.where(is_chain_start[:, None, None], self.first_prior, carried) + self.prior_embedding


class PolicyNetwork(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        sizes = arch.backbone
        self.arch = arch
        self.vision = VisionTower(sizes, arch.image_size)
        self.embed_tokens = nn.Embedding(sizes.vocabulary, sizes.width)
        self.layers = nn.ModuleList(DecoderLayer(sizes.width, sizes.mlp, sizes) for _ in range(sizes.layers))
        self.norm = RMSNorm(sizes.width)
        self.expert = Expert(arch)
        if arch.slots:
            self.slots = Slots(arch)

    def embed(
        self, images: Shaped[Tensor, "batch view 3 y x"], input_ids: Int[Tensor, "batch word"]
    ) -> Float[Tensor, "batch token width"]:
        """[images, observation slots, language]."""
        seen = self.vision(images.flatten(0, 1)).unflatten(0, images.shape[:2]).flatten(1, 2)
        tokens = [seen, self.embed_tokens(input_ids).to(seen.dtype)]
        if self.arch.slots:
            tokens.insert(1, self.slots.observation().to(seen.dtype).repeat(len(seen), self.arch.views, 1))
        return torch.cat(tokens, dim=1)

    def observe(
        self, images: Shaped[Tensor, "batch view 3 y x"], input_ids: Int[Tensor, "batch word"], present: Presence
    ) -> Prefix:
        x = self.embed(images, input_ids)
        pattern = attention_pattern(*prefix_visibility(self.arch, present), self.arch.backbone, x.dtype)
        cache = []
        for layer in self.layers:
            x, own = layer(x, pattern)
            cache.append(own)
        return Prefix(self.norm(x), Cache.of_layers(cache), present)

    def correct(self, prefix: Prefix, carried: Scene, is_chain_start: Bool[Tensor, " batch"]) -> tuple[Scene, Context]:
        """The scene now, and what the expert reads."""
        arch = self.arch
        if not arch.slots:
            return carried, self.context(prefix.cache, prefix.present)
        x = self.slots.prior(carried, is_chain_start).to(prefix.hidden.dtype)
        pattern = attention_pattern(*prior_visibility(arch, prefix.present), arch.backbone, x.dtype)
        cache = []
        for layer, past in zip(self.layers, prefix.cache.tokens(observation_slots(arch)).layers(), strict=True):
            # `forward` skips the module's hooks. Under FSDP, `observe` has gathered this layer, and its hooks would
            # free it and reduce its gradients again for every chunk.
            x, own = layer.forward(x, pattern, past)
            cache.append(own)
        whole = Cache.joined([prefix.cache, Cache.of_layers(cache)], "token")
        return unit_scale(self.norm(x)), self.context(whole, prefix.present)

    def context(self, cache: Cache, present: Presence) -> Context:
        pattern = attention_pattern(*suffix_visibility(self.arch, present), self.arch.backbone, cache.keys.dtype)
        return Context(cache, pattern)

    def sample(
        self, context: Context, state: Float[Tensor, "batch state"], noise: Flow, action_mask: Bool[Tensor, " action"]
    ) -> Flow:
        flow = noise
        for clock in self.expert.euler_clocks():
            flow = euler_step(
                flow, self.expert(context, state, flow, clock), noise, action_mask, clock, self.arch.euler_steps
            )
        return flow

    def next_prior(self, scenes: Float[Tensor, "batch key_frame slot width"]) -> Scene:
        """The scene at the moment when the next chunk starts."""
        return scenes[:, self.arch.key_frames.index(self.arch.spacing)]
