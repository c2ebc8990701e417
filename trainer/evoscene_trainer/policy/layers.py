"""The transformer layer that the language model, the action expert and the Scene Predictor are all made of."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from evoscene_trainer.policy.architecture import Backbone

EPSILON = 1e-6
ROPE_THETA = 10_000.0  # LingBot-VLA was trained with this, and not with the 1e6 of Qwen's config.
BIAS_ALIGNMENT = 16  # Of a mask's rows. PyTorch's fused CUDA attention copies any other mask in every layer.

KeysValues = tuple[Float[Tensor, "batch kv_head token head_size"], Float[Tensor, "batch kv_head token head_size"]]
Modulation = Float[Tensor, "batch 2 width"]  # The scale and the shift that the flow's time gives a norm.


class Cache(NamedTuple):
    """The keys and values of all layers in two tensors, so that cutting or joining them is not a kernel per layer."""

    keys: Float[Tensor, "layer batch kv_head token head_size"]
    values: Float[Tensor, "layer batch kv_head token head_size"]

    @classmethod
    def of_layers(cls, layers: Sequence[KeysValues]) -> "Cache":
        keys, values = zip(*layers, strict=True)
        return cls(torch.stack(keys), torch.stack(values))

    @classmethod
    def joined(cls, parts: Sequence["Cache"], along: Literal["batch", "token"]) -> "Cache":
        keys, values = zip(*parts, strict=True)
        axis = 1 if along == "batch" else 3
        return cls(torch.cat(keys, axis), torch.cat(values, axis))

    def layers(self) -> list[KeysValues]:
        return list(zip(self.keys.unbind(), self.values.unbind(), strict=True))

    def tokens(self, chosen: slice) -> "Cache":
        return Cache(self.keys[:, :, :, chosen], self.values[:, :, :, chosen])

    def split(self, parts: int) -> list["Cache"]:
        """Equal parts of the batch."""
        return list(map(Cache, self.keys.chunk(parts, dim=1), self.values.chunk(parts, dim=1)))


class AttentionInputs(NamedTuple):
    """Where tokens are and what they see. Built once for a pass, and shared by all its layers."""

    cos: Float[Tensor, "#batch 1 token 1 half_head"]
    sin: Float[Tensor, "#batch 1 token 1 half_head"]
    bias: Float[Tensor, "#batch 1 token_x_group key"]


def attention_pattern(
    positions: Int[Tensor, "#batch token"], mask: Bool[Tensor, "#batch token key"], sizes: Backbone, dtype: torch.dtype
) -> AttentionInputs:
    channels = torch.arange(0, sizes.head_size, 2, device=positions.device)
    angles = positions[:, None, :, None, None] * ROPE_THETA ** (-channels / sizes.head_size)
    keys = mask.shape[-1]
    padded = F.pad(mask, (0, -keys % BIAS_ALIGNMENT)).repeat_interleave(sizes.heads // sizes.kv_heads, dim=1)
    bias = torch.zeros_like(padded, dtype=dtype).masked_fill(~padded, -torch.inf)
    return AttentionInputs(angles.cos(), angles.sin(), bias[:, None, :, :keys])


def product_dtype(x: Tensor) -> torch.dtype:
    """What a linear layer turns `x` into."""
    kind = x.device.type
    is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else x.dtype


def rotate(
    x: Float[Tensor, "*shape head_size"], cos: Float[Tensor, "... half_head"], sin: Float[Tensor, "... half_head"]
) -> Float[Tensor, "*shape head_size"]:
    """RoPE in fp32. Channel j pairs with channel j + head_size / 2."""
    low, high = x.float().chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)


def unit_scale(x: Float[Tensor, "*shape width"]) -> Float[Tensor, "*shape width"]:
    """LayerNorm without gain, which keeps scene latents at the scale of their noise."""
    return F.layer_norm(x.float(), x.shape[-1:])


def learned(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape))


class PreciseLinear(nn.Linear):
    """Stays in fp32 under autocast: bf16 would round joint angles to two or three digits."""

    def forward(self, x: Float[Tensor, "*shape inputs"]) -> Float[Tensor, "*shape outputs"]:
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            return F.linear(x.float(), self.weight.float(), self.bias.float())


class RMSNorm(nn.Module):
    """With `timed`, the flow's time scales and shifts the result."""

    def __init__(self, width: int, timed: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        if timed:
            self.gamma = nn.Linear(width, width)
            self.beta = nn.Linear(width, width)

    def forward(
        self, x: Float[Tensor, "*shape width"], modulation: Modulation | None = None
    ) -> Float[Tensor, "*shape width"]:
        normed = F.rms_norm(x.float(), x.shape[-1:], self.weight.float(), EPSILON)
        if modulation is not None:
            scale, shift = modulation.float().chunk(2, dim=1)
            normed = normed * (1 + scale) + shift
        return normed.to(x.dtype)


class FusedProjections(nn.Module):
    """Has several linear layers that read the same input."""

    branches: tuple[str, ...]
    joined_weight: Tensor | None
    joined_bias: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("joined_weight", None, persistent=False)
        self.register_buffer("joined_bias", None, persistent=False)

    def branch(self, x: Float[Tensor, "*shape width"]) -> Sequence[Tensor]:
        layers = [getattr(self, name) for name in self.branches]
        if self.joined_weight is None:
            return [layer(x) for layer in layers]
        return self.joined(x).split([layer.out_features for layer in layers], -1)

    def joined(self, x: Float[Tensor, "*shape width"]) -> Float[Tensor, "*shape outputs"]:
        """All branches side by side, after `join`."""
        assert self.joined_weight is not None
        return F.linear(x, self.joined_weight, self.joined_bias)

    def join(self) -> None:
        """For inference: one product then serves all branches, whose weights become views of the joined ones."""
        for kind in ("weight", "bias"):
            parts = [getattr(getattr(self, name), kind) for name in self.branches]
            if parts[0] is not None:
                joined = torch.cat(parts).detach()
                setattr(self, f"joined_{kind}", joined)
                for part, view in zip(parts, joined.split(list(map(len, parts))), strict=True):
                    part.data = view


class SwiGLU(FusedProjections):
    branches = ("gate_proj", "up_proj")

    def __init__(self, width: int, hidden: int, bias: bool = False) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, hidden, bias=bias)
        self.up_proj = nn.Linear(width, hidden, bias=bias)
        self.down_proj = nn.Linear(hidden, width, bias=bias)

    def forward(self, x: Float[Tensor, "*shape width"]) -> Float[Tensor, "*shape width"]:
        gate, up = self.branch(x)
        if torch.compiler.is_compiling() and torch.is_grad_enabled():
            # The compiler then forms gate x up again in the backward pass, which spares a fifth of a layer's memory.
            return checkpoint(self._down, gate, up, use_reentrant=False)
        return self._down(gate, up)

    def _down(
        self, gate: Float[Tensor, "*shape hidden"], up: Float[Tensor, "*shape hidden"]
    ) -> Float[Tensor, "*shape width"]:
        return self.down_proj(F.silu(gate) * up)


class GroupedAttention(FusedProjections):
    branches = ("q_proj", "k_proj", "v_proj")

    def __init__(self, width: int, sizes: Backbone) -> None:
        super().__init__()
        self.kv_heads, self.head_size = sizes.kv_heads, sizes.head_size
        self.q_proj = nn.Linear(width, sizes.heads * sizes.head_size)
        self.k_proj = nn.Linear(width, sizes.kv_heads * sizes.head_size)
        self.v_proj = nn.Linear(width, sizes.kv_heads * sizes.head_size)
        self.o_proj = nn.Linear(sizes.heads * sizes.head_size, width, bias=False)

    def forward(
        self, x: Float[Tensor, "batch token width"], pattern: AttentionInputs, past: KeysValues | None
    ) -> tuple[Float[Tensor, "batch token width"], KeysValues]:
        # The query heads that share a key head become extra query rows. Every fused kernel takes that form together
        # with a mask, and keys and values are never copied per head.
        q, k, v = (part.unflatten(-1, (self.kv_heads, -1, self.head_size)).transpose(1, 2) for part in self.branch(x))
        q, k, v = (part.flatten(2, 3) for part in (rotate(q, *pattern[:2]), rotate(k, *pattern[:2]), v))
        keys, values = (k, v) if past is None else (torch.cat([past[0], k], dim=2), torch.cat([past[1], v], dim=2))
        mixed = F.scaled_dot_product_attention(q, keys, values, pattern.bias)
        return self.o_proj(mixed.unflatten(2, (x.shape[1], -1)).transpose(1, 2).flatten(2)), (k, v)


class DecoderLayer(nn.Module):
    """A Qwen2 layer whose tokens may also read the keys and values of an earlier pass. Returns its own with them."""

    def __init__(self, width: int, mlp: int, sizes: Backbone, timed: bool = False) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(width, timed)
        self.self_attn = GroupedAttention(width, sizes)
        self.post_attention_layernorm = RMSNorm(width, timed)
        self.mlp = SwiGLU(width, mlp)

    def forward(
        self,
        x: Float[Tensor, "batch token width"],
        pattern: AttentionInputs,
        past: KeysValues | None = None,
        modulation: Float[Tensor, "batch norm 2 width"] | None = None,
    ) -> tuple[Float[Tensor, "batch token width"], KeysValues]:
        first, second = (None, None) if modulation is None else modulation.unbind(1)
        attended, own = self.self_attn(self.input_layernorm(x, first), pattern, past)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x, second)), own
