"""The policy's network, arranged for serving, where most time goes on launching small kernels.

It gives the values of `PolicyNetwork` with that network's own weights, so read network.py first.
A layer takes 9 kernels in place of 14:
- Each layer has one buffer for the whole chunk. One kernel rotates a pass's queries, keys and
  values and writes them there, after those of the prefix, which are never copied.
- The output projection reads the heads in the order that attention leaves them in.
- A layer leaves its last residual sum to the next layer, whose norm does it in the same kernel.
The prior's tokens go through the VLM together with the prefix, so that its weights are read once.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor, nn

from evoscene_trainer.policy.architecture import Backbone
from evoscene_trainer.policy.compiling import compiled, wrap_blocks
from evoscene_trainer.policy.expert import Flow, TimeConditioning, euler_step
from evoscene_trainer.policy.layers import (
    DecoderLayer,
    FusedProjections,
    attention_inputs,
    modulation_by_norm,
    product_dtype,
)
from evoscene_trainer.policy.masks import Presence, Visibility, joint_visibility, suffix_visibility
from evoscene_trainer.policy.memory import Scene
from evoscene_trainer.policy.network import PolicyNetwork

Tokens = Float[Tensor, "batch token width"]
# One layer's keys, then its values, then its queries. A row is one head of one token, and each of
# the three parts is ordered token by token.
Buffer = Float[Tensor, "batch row head_size"]


class FusedAttentionInputs(NamedTuple):
    """What all layers of a pass share: how each head is rotated, where it is stored, and the mask.

    The head axis holds the query heads, then the key heads, then the value heads.
    """

    cos: Float[Tensor, "batch token head 1 half_head"]
    sin: Float[Tensor, "batch token head 2 half_head"]  # With the sign that each half of a head takes.
    rows: Int[Tensor, " token_x_head"]  # Where in the buffer each head of each token goes.
    bias: Float[Tensor, "batch 1 token_x_group key"]
    capacity: int  # The buffer's room for keys, in tokens.


def fused_attention_inputs(
    visibility: Visibility, backbone: Backbone, capacity: int, dtype: torch.dtype
) -> FusedAttentionInputs:
    """Prepares a pass. Its own tokens must be the last of the keys that it sees."""
    cos, sin, bias = attention_inputs(visibility.positions, visibility.mask, backbone, dtype)
    token_count, key_count = visibility.mask.shape[1:]
    heads = backbone.heads
    kv_heads = backbone.kv_heads
    device = bias.device

    # Values take no position, so their angle is zero.
    head = torch.arange(heads + 2 * kv_heads, device=device)
    is_value = (head >= heads + kv_heads)[:, None]
    cos = torch.where(is_value, 1, cos[:, 0])
    sin = torch.where(is_value, 0, sin[:, 0])

    first_key_row = (key_count - token_count) * kv_heads
    key_rows = torch.arange(first_key_row, key_count * kv_heads, device=device)
    key_rows = key_rows.view(token_count, kv_heads)
    # The query heads that share a key head lie `kv_heads` rows apart, as that head's keys do.
    query_rows = torch.arange(token_count * heads, device=device)
    query_rows = query_rows.view(token_count, -1, kv_heads).mT.flatten(1)
    query_rows = 2 * capacity * kv_heads + query_rows
    value_rows = capacity * kv_heads + key_rows
    rows = torch.cat([query_rows, key_rows, value_rows], dim=1)

    return FusedAttentionInputs(
        cos=cos[..., None, :],
        sin=torch.stack([-sin, sin], dim=-2),
        rows=rows.flatten(),
        bias=bias,
        capacity=capacity,
    )


class FusedLayer(nn.Module):
    """Computes what a `DecoderLayer` does, in fewer kernels."""

    def __init__(self, layer: DecoderLayer) -> None:
        super().__init__()
        self.layer = layer
        self_attn = layer.self_attn
        # Reorders the columns from [kv_head, group] to [group, kv_head], as `_attend` gives them.
        weight = self_attn.o_proj.weight.detach()
        by_head = weight.unflatten(1, (self_attn.kv_heads, -1, self_attn.head_size))
        self.out_weight = nn.Buffer(by_head.transpose(1, 2).flatten(1), persistent=False)

    def forward(
        self,
        x: Tokens,
        update: Tokens,
        attention: FusedAttentionInputs,
        buffer: Buffer,
        modulation: Float[Tensor, "batch norm 2 width"] | None,
    ) -> tuple[Tokens, Tokens]:
        """Runs the layer on `x + update`. Its output is the sum of the two results."""
        layer = self.layer
        before_attention, before_mlp = modulation_by_norm(modulation)
        x = x + update
        x = x + self._attend(layer.input_layernorm(x, before_attention), attention, buffer)
        update = layer.mlp(layer.post_attention_layernorm(x, before_mlp))
        return x, update

    def _attend(self, x: Tokens, attention: FusedAttentionInputs, buffer: Buffer) -> Tokens:
        self_attn = self.layer.self_attn
        halves = self_attn.fused_linear(x).float().unflatten(-1, (-1, 2, self_attn.head_size // 2))
        rotated = halves * attention.cos + halves.flip(-2) * attention.sin
        buffer[:, attention.rows] = rotated.flatten(3).flatten(1, 2).to(buffer.dtype)

        by_head = buffer.unflatten(1, (-1, self_attn.kv_heads)).transpose(1, 2)
        query_count, key_count = attention.bias.shape[2:]
        queries = by_head.narrow(2, 2 * attention.capacity, query_count)
        keys = by_head.narrow(2, 0, key_count)
        values = by_head.narrow(2, attention.capacity, key_count)
        attended = F.scaled_dot_product_attention(queries, keys, values, attention.bias)
        attended = attended.transpose(1, 2).reshape(*x.shape[:2], -1)
        return F.linear(attended, self.out_weight)


class FusedNetwork:
    """Computes what a `PolicyNetwork` does, for inference only.

    The weights must be final, with no adapters, and on their device. Call it under the same
    autocast that it was made in.
    """

    def __init__(self, network: PolicyNetwork, compile: bool) -> None:
        for module in network.modules():
            if isinstance(module, FusedProjections):
                module.fuse()
        self._network = network
        self._arch = network.arch
        self._vlm_layers = _fuse_layers(network.layers)
        self._expert_layers = _fuse_layers(network.expert.layers)
        self._euler_schedule = network.expert.euler_schedule()
        self._embed_flow: Callable[..., Tokens] = network.expert.embed
        self._advance_flow: Callable[..., Flow] = self._read_out_and_step
        if compile:
            wrap_blocks(network.vision, compiled)
            for layer in self._vlm_layers + self._expert_layers:
                layer.forward = compiled(layer.forward)  # type: ignore[method-assign]
            self._embed_flow = compiled(self._embed_flow)
            self._advance_flow = compiled(self._advance_flow)

    def observe(
        self,
        images: Shaped[Tensor, "batch view 3 y x"],
        input_ids: Int[Tensor, "batch token"],
        present: Presence,
        carried: Scene,
        is_chain_start: Bool[Tensor, " batch"],
    ) -> tuple[Tokens, Scene, list[Buffer]]:
        """Observes and corrects in one pass.

        Returns the prefix after the final norm, the scene now, and the buffers that the expert reads.
        """
        network = self._network
        arch = self._arch
        backbone = arch.backbone
        x = network.embed(images, input_ids)
        if arch.slots:
            prior = network.slots.prior(carried, is_chain_start).to(x.dtype)
            x = torch.cat([x, prior], dim=1)

        batch, token_count = x.shape[:2]
        capacity = self._capacity(present)
        key_value_rows = 2 * capacity * backbone.kv_heads
        query_rows = max(token_count, arch.suffix_tokens) * backbone.heads
        buffer_shape = (batch, key_value_rows + query_rows, backbone.head_size)
        buffers = [x.new_empty(buffer_shape) for _ in self._vlm_layers]

        attention = fused_attention_inputs(joint_visibility(arch, present), backbone, capacity, x.dtype)
        no_modulations = [None] * len(buffers)
        x, update = _run_layers(self._vlm_layers, x, attention, buffers, no_modulations)
        hidden, scene = network.norm(x + update).split([token_count - arch.slots, arch.slots], dim=1)
        if arch.slots:
            scene = network.slots.scene(scene, carried, is_chain_start)
        return hidden, scene, buffers

    def sample(
        self,
        buffers: Sequence[Buffer],
        present: Presence,
        scene: Scene,
        state: Float[Tensor, "batch state"],
        noise: Flow,
        action_mask: Bool[Tensor, " action"],
    ) -> Flow:
        """Turns noise into clean actions and future scenes."""
        arch = self._arch
        attentions: dict[bool, FusedAttentionInputs] = {}  # With and without the scene tokens.
        # If `flow` were `noise` itself, the first step would need a compiled graph of its own.
        flow = Flow(noise.actions.clone(), noise.scene.clone())
        for step, conditioning in enumerate(self._euler_schedule, 1):
            with_scene = arch.slots > 0 and arch.needs_scene_tokens(step)
            if with_scene not in attentions:
                visibility = suffix_visibility(arch, present, with_scene)
                capacity = self._capacity(present)
                attentions[with_scene] = fused_attention_inputs(visibility, arch.backbone, capacity, buffers[0].dtype)
            x = self._embed_flow(state, flow, conditioning, scene, with_scene)
            modulations = conditioning.modulation.unbind(1)
            x, update = _run_layers(self._expert_layers, x, attentions[with_scene], buffers, modulations)
            now = scene if with_scene else None
            flow = self._advance_flow(x, update, now, flow, noise, action_mask, conditioning)
        return flow

    def _read_out_and_step(
        self,
        x: Tokens,
        update: Tokens,
        now: Scene | None,
        flow: Flow,
        noise: Flow,
        action_mask: Bool[Tensor, " action"],
        conditioning: TimeConditioning,
    ) -> Flow:
        predicted = self._network.expert.read_out(x + update, flow, conditioning, now)
        return euler_step(flow, predicted, noise, action_mask, conditioning, self._arch)

    def _capacity(self, present: Presence) -> int:
        """Counts all tokens of a chunk: the prefix, the prior and the expert's."""
        arch = self._arch
        prompt_length = present.token_mask.shape[1]
        return arch.prefix_tokens(prompt_length) + arch.slots + arch.suffix_tokens


def _fuse_layers(layers: nn.ModuleList) -> list[FusedLayer]:
    return [FusedLayer(cast(DecoderLayer, layer)) for layer in layers]


def _run_layers(
    layers: Sequence[FusedLayer],
    x: Tokens,
    attention: FusedAttentionInputs,
    buffers: Sequence[Buffer],
    modulations: Sequence[Tensor | None],
) -> tuple[Tokens, Tokens]:
    update = torch.zeros_like(x, dtype=product_dtype(x))
    for layer, buffer, modulation in zip(layers, buffers, modulations, strict=True):
        x, update = layer(x, update, attention, buffer, modulation)
    return x, update
