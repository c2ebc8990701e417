"""The policy's network, arranged for serving, where a chunk's time goes on starting thousands of small kernels.

It gives the values of `PolicyNetwork` with that network's own weights. A layer takes 9 kernels in place of 14:
- Each layer has one buffer for the whole chunk. One kernel rotates a pass's queries, keys and values and writes them
  there, after those of the prefix, which are never copied.
- The output projection reads the heads in the order that attention leaves them in.
- A layer hands on its last sum undone, and the next layer's norm does it.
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
from evoscene_trainer.policy.layers import DecoderLayer, FusedProjections, attention_pattern, product_dtype, unit_scale
from evoscene_trainer.policy.masks import Presence, Visibility, joint_visibility, suffix_visibility
from evoscene_trainer.policy.network import PolicyNetwork, Scene

Tokens = Float[Tensor, "batch token width"]
Buffer = Float[Tensor, "batch row head_size"]  # Keys, then values, then queries; in each, token by token.


class Placement(NamedTuple):
    """What all layers of a pass share. The heads are the query heads, then the key heads, then the value heads."""

    cos: Float[Tensor, "batch token head 1 half_head"]
    sin: Float[Tensor, "batch token head 2 half_head"]  # With the sign that each half of a head takes.
    rows: Int[Tensor, " token_x_head"]  # Where in the buffer each goes.
    bias: Float[Tensor, "batch 1 token_x_group key"]
    capacity: int  # The buffer's room for keys, in tokens.


def place(visibility: Visibility, sizes: Backbone, capacity: int, dtype: torch.dtype) -> Placement:
    """The pass's own tokens are the last of the keys that it sees."""
    cos, sin, bias = attention_pattern(*visibility, sizes, dtype)
    tokens, keys = visibility.mask.shape[1:]
    kv_heads, device = sizes.kv_heads, bias.device
    is_value = (torch.arange(sizes.heads + 2 * kv_heads, device=device) >= sizes.heads + kv_heads)[:, None]
    cos, sin = torch.where(is_value, 1, cos[:, 0]), torch.where(is_value, 0, sin[:, 0])
    key_rows = torch.arange((keys - tokens) * kv_heads, keys * kv_heads, device=device).view(tokens, kv_heads)
    query_rows = torch.arange(tokens * sizes.heads, device=device).view(tokens, -1, kv_heads).mT.flatten(1)
    rows = torch.cat([2 * capacity * kv_heads + query_rows, key_rows, capacity * kv_heads + key_rows], dim=1)
    return Placement(cos[..., None, :], torch.stack([-sin, sin], dim=-2), rows.flatten(), bias, capacity)


class FusedLayer(nn.Module):
    def __init__(self, layer: DecoderLayer) -> None:
        super().__init__()
        self.layer, attention = layer, layer.self_attn
        by_head = attention.o_proj.weight.detach().unflatten(1, (attention.kv_heads, -1, attention.head_size))
        self.out_weight = nn.Buffer(by_head.transpose(1, 2).flatten(1), persistent=False)

    def forward(
        self,
        x: Tokens,
        update: Tokens,
        placement: Placement,
        buffer: Buffer,
        modulation: Float[Tensor, "batch norm 2 width"] | None,
    ) -> tuple[Tokens, Tokens]:
        """The input is `x + update`, and the output is the sum of the two results."""
        first, second = (None, None) if modulation is None else modulation.unbind(1)
        x = x + update
        x = x + self._attend(self.layer.input_layernorm(x, first), placement, buffer)
        return x, self.layer.mlp(self.layer.post_attention_layernorm(x, second))

    def _attend(self, x: Tokens, placement: Placement, buffer: Buffer) -> Tokens:
        attention, capacity = self.layer.self_attn, placement.capacity
        halves = attention.joined(x).float().unflatten(-1, (-1, 2, attention.head_size // 2))
        rotated = halves * placement.cos + halves.flip(-2) * placement.sin
        buffer[:, placement.rows] = rotated.flatten(3).flatten(1, 2).to(buffer.dtype)
        by_head = buffer.unflatten(1, (-1, attention.kv_heads)).transpose(1, 2)
        queries, keys = placement.bias.shape[2:]
        mixed = F.scaled_dot_product_attention(
            by_head.narrow(2, 2 * capacity, queries),
            by_head.narrow(2, 0, keys),
            by_head.narrow(2, capacity, keys),
            placement.bias,
        )
        return F.linear(mixed.transpose(1, 2).reshape(*x.shape[:2], -1), self.out_weight)


class FusedNetwork:
    """The weights must be final, with no adapters, and on their device. Call it under the autocast it was made in."""

    def __init__(self, network: PolicyNetwork, compile: bool) -> None:
        for module in network.modules():
            if isinstance(module, FusedProjections):
                module.join()
        self._network, self._arch = network, network.arch
        self._vlm = [FusedLayer(cast(DecoderLayer, layer)) for layer in network.layers]
        self._expert = [FusedLayer(cast(DecoderLayer, layer)) for layer in network.expert.layers]
        self._clocks = network.expert.euler_clocks()
        self._embed_flow: Callable[..., Tokens] = network.expert.embed
        self._advance_flow: Callable[..., Flow] = self._advance
        if compile:
            wrap_blocks(network.vision, compiled)
            for layer in (*self._vlm, *self._expert):
                layer.forward = compiled(layer.forward)  # type: ignore[method-assign]
            self._embed_flow, self._advance_flow = compiled(self._embed_flow), compiled(self._advance_flow)

    def observe(
        self,
        images: Shaped[Tensor, "batch view 3 y x"],
        input_ids: Int[Tensor, "batch word"],
        present: Presence,
        carried: Scene,
        is_chain_start: Bool[Tensor, " batch"],
    ) -> tuple[Tokens, Scene, list[Buffer]]:
        """The prefix after the final norm, the scene now, and what the expert reads."""
        network, arch, sizes = self._network, self._arch, self._arch.backbone
        x = network.embed(images, input_ids)
        if arch.slots:
            x = torch.cat([x, network.slots.prior(carried, is_chain_start).to(x.dtype)], dim=1)
        batch, tokens = x.shape[:2]
        rows = 2 * self._capacity(present) * sizes.kv_heads + max(tokens, arch.suffix_tokens) * sizes.heads
        buffers = [x.new_empty(batch, rows, sizes.head_size) for _ in self._vlm]
        placement = place(joint_visibility(arch, present), sizes, self._capacity(present), x.dtype)
        x, update = _run_layers(self._vlm, x, placement, buffers, [None] * len(buffers))
        hidden, scene = network.norm(x + update).split([tokens - arch.slots, arch.slots], dim=1)
        return hidden, unit_scale(scene), buffers

    def sample(
        self,
        buffers: Sequence[Buffer],
        present: Presence,
        state: Float[Tensor, "batch state"],
        noise: Flow,
        action_mask: Bool[Tensor, " action"],
    ) -> Flow:
        arch = self._arch
        placement = place(suffix_visibility(arch, present), arch.backbone, self._capacity(present), buffers[0].dtype)
        flow = Flow(noise.actions.clone(), noise.scene.clone())  # Or the first step would need a graph of its own.
        for clock in self._clocks:
            x = self._embed_flow(state, flow, clock)
            x, update = _run_layers(self._expert, x, placement, buffers, clock.modulation.unbind(1))
            flow = self._advance_flow(x, update, flow, noise, action_mask, clock)
        return flow

    def _advance(
        self,
        x: Tokens,
        update: Tokens,
        flow: Flow,
        noise: Flow,
        action_mask: Bool[Tensor, " action"],
        clock: TimeConditioning,
    ) -> Flow:
        predicted = self._network.expert.read_out(x + update, flow, clock)
        return euler_step(flow, predicted, noise, action_mask, clock, self._arch.euler_steps)

    def _capacity(self, present: Presence) -> int:
        return self._arch.prefix_tokens(present.token_mask.shape[1]) + self._arch.slots + self._arch.suffix_tokens


def _run_layers(
    layers: Sequence[FusedLayer],
    x: Tokens,
    placement: Placement,
    buffers: Sequence[Buffer],
    modulations: Sequence[Tensor | None],
) -> tuple[Tokens, Tokens]:
    update = torch.zeros_like(x, dtype=product_dtype(x))
    for layer, buffer, modulation in zip(layers, buffers, modulations, strict=True):
        x, update = layer(x, update, placement, buffer, modulation)
    return x, update
