"""The policy network, in the three stages that a chunk goes through.

observe   images, observation slots and language: most of the work, and independent of the prior
correct   the prior slots read the observation slots and become the scene
sample    the expert denoises the actions and predicts future scenes; one of those is the next prior
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor, nn

from evoscene_trainer.policy.architecture import Architecture
from evoscene_trainer.policy.expert import Context, Expert, Flow, euler_step
from evoscene_trainer.policy.kv_cache import KVCache
from evoscene_trainer.policy.layers import DecoderLayer, RMSNorm, attention_inputs, learned_embedding, unit_scale
from evoscene_trainer.policy.masks import (
    Presence,
    observation_slots,
    prefix_visibility,
    prior_visibility,
    suffix_visibility,
)
from evoscene_trainer.policy.memory import MemoryGate, Scene
from evoscene_trainer.policy.vision import VisionTower


class Prefix(NamedTuple):
    """What the VLM has made of [images, observation slots, language]."""

    hidden: Float[Tensor, "batch token width"]  # After the final norm.
    cache: KVCache
    present: Presence

    def split(self, parts: int) -> list["Prefix"]:
        """Cuts the batch into equal parts."""
        hidden = self.hidden.chunk(parts)
        views = self.present.views.chunk(parts)
        token_masks = self.present.token_mask.chunk(parts)
        caches = self.cache.split(parts)
        presences = map(Presence, views, token_masks)
        return list(map(Prefix, hidden, caches, presences))


class Slots(nn.Module):
    """The learned inputs of the observation slots and of the prior slots."""

    pooling: Tensor

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        width = arch.backbone.width
        self.recurrent = arch.recurrent
        self.bank = learned_embedding(arch.bank_size, width)
        self.first_prior = learned_embedding(arch.slots, width)
        self.prior_embedding = learned_embedding(arch.slots, width)
        self.gate = MemoryGate(arch) if arch.memory_width else None
        identity = torch.eye(arch.bank_size, device="cpu")
        pooling = F.adaptive_avg_pool1d(identity, arch.slots).T
        self.register_buffer("pooling", pooling.contiguous(), persistent=False)

    def observation(self) -> Float[Tensor, "slot width"]:
        """Returns one view's observation slots. Each is the mean of a run of the bank's rows."""
        return self.pooling @ self.bank.float()

    def prior(self, carried: Scene, is_chain_start: Bool[Tensor, " batch"]) -> Scene:
        """Returns the prior slots: the carried scene, or the learned one where a chain starts."""
        prior = torch.where(self._has_no_prior(is_chain_start)[:, None, None], self.first_prior, carried)
        return prior + self.prior_embedding

    def scene(self, output: Scene, carried: Scene, is_chain_start: Bool[Tensor, " batch"]) -> Scene:
        """Makes the scene now from the VLM's output at the prior slots."""
        corrected = unit_scale(output)
        if self.gate is None:
            return corrected
        return self.gate(corrected, carried, self._has_no_prior(is_chain_start))

    def _has_no_prior(self, is_chain_start: Bool[Tensor, " batch"]) -> Bool[Tensor, " batch"]:
        return is_chain_start if self.recurrent else torch.ones_like(is_chain_start)


class PolicyNetwork(nn.Module):
    """The vision-language model (VLM) with its scene slots, and the action expert."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        backbone = arch.backbone
        self.arch = arch
        self.vision = VisionTower(backbone, arch.image_size)
        self.embed_tokens = nn.Embedding(backbone.vocabulary, backbone.width)
        self.layers = nn.ModuleList()
        for _ in range(backbone.layers):
            self.layers.append(DecoderLayer(backbone.width, backbone.mlp, backbone))
        self.norm = RMSNorm(backbone.width)
        self.expert = Expert(arch)
        if arch.slots:
            self.slots = Slots(arch)

    def embed(
        self, images: Shaped[Tensor, "batch view 3 y x"], input_ids: Int[Tensor, "batch token"]
    ) -> Float[Tensor, "batch prefix_token width"]:
        """Makes the VLM's input tokens: [images, observation slots, language]."""
        batch, views = images.shape[:2]
        image_tokens = self.vision(images.flatten(0, 1))
        image_tokens = image_tokens.unflatten(0, (batch, views)).flatten(1, 2)
        language_tokens = self.embed_tokens(input_ids).to(image_tokens.dtype)
        if not self.arch.slots:
            return torch.cat([image_tokens, language_tokens], dim=1)
        slot_tokens = self.slots.observation().to(image_tokens.dtype)
        slot_tokens = slot_tokens.repeat(batch, self.arch.views, 1)
        return torch.cat([image_tokens, slot_tokens, language_tokens], dim=1)

    def observe(
        self,
        images: Shaped[Tensor, "batch view 3 y x"],
        input_ids: Int[Tensor, "batch token"],
        present: Presence,
    ) -> Prefix:
        """Runs the VLM over the images, the observation slots and the prompt."""
        x = self.embed(images, input_ids)
        positions, mask = prefix_visibility(self.arch, present)
        attention = attention_inputs(positions, mask, self.arch.backbone, x.dtype)
        by_layer = []
        for layer in self.layers:
            x, keys_values = layer(x, attention)
            by_layer.append(keys_values)
        return Prefix(self.norm(x), KVCache.from_layers(by_layer), present)

    def correct(self, prefix: Prefix, carried: Scene, is_chain_start: Bool[Tensor, " batch"]) -> tuple[Scene, Context]:
        """Corrects the prior with what was observed. Returns the scene now, and what the expert reads."""
        arch = self.arch
        if not arch.slots:
            return carried, self.context(prefix.cache, prefix.present, carried)

        x = self.slots.prior(carried, is_chain_start).to(prefix.hidden.dtype)
        positions, mask = prior_visibility(arch, prefix.present)
        attention = attention_inputs(positions, mask, arch.backbone, x.dtype)
        observed = prefix.cache.select_tokens(observation_slots(arch))
        by_layer = []
        for layer, past in zip(self.layers, observed.layers(), strict=True):
            # `forward` skips the module's hooks. Under FSDP, `observe` has gathered this layer, and
            # its hooks would free it and reduce its gradients again for every chunk.
            x, keys_values = layer.forward(x, attention, past)
            by_layer.append(keys_values)
        cache = KVCache.concatenate([prefix.cache, KVCache.from_layers(by_layer)], "token")
        scene = self.slots.scene(self.norm(x), carried, is_chain_start)
        return scene, self.context(cache, prefix.present, scene)

    def context(self, cache: KVCache, present: Presence, scene: Scene, with_scene: bool = True) -> Context:
        """Pairs the VLM's keys and values with the positions and the mask of the expert's tokens."""
        with_scene = with_scene and self.arch.slots > 0
        positions, mask = suffix_visibility(self.arch, present, with_scene)
        attention = attention_inputs(positions, mask, self.arch.backbone, cache.keys.dtype)
        return Context(cache, attention, present, scene, with_scene)

    def sample(
        self,
        context: Context,
        state: Float[Tensor, "batch state"],
        noise: Flow,
        action_mask: Bool[Tensor, " action"],
    ) -> Flow:
        """Turns noise into clean actions and future scenes, in `euler_steps` passes of the expert."""
        without_scene = self.context(context.cache, context.present, context.scene, with_scene=False)
        flow = noise
        for step, conditioning in enumerate(self.expert.euler_schedule(), 1):
            step_context = context if self.arch.needs_scene_tokens(step) else without_scene
            predicted = self.expert(step_context, state, flow, conditioning)
            flow = euler_step(flow, predicted, noise, action_mask, conditioning, self.arch)
        return flow

    def next_prior(self, scenes: Float[Tensor, "batch key_frame slot width"]) -> Scene:
        """Picks, from the future scenes, the one at the moment when the next chunk starts."""
        return scenes[:, self.arch.key_frames.index(self.arch.spacing)]
