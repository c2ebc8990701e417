"""The transformer layer that the language model, the action expert and the Scene Predictor are made of."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from evoscene_trainer.policy.architecture import Backbone

EPSILON = 1e-6
ROPE_THETA = 10_000.0  # LingBot-VLA was trained with this, and not with the 1e6 of Qwen's config.
# A mask's rows are padded to a multiple of this. PyTorch's fused CUDA attention would copy any
# other mask in every layer.
BIAS_ALIGNMENT = 16

KeysValues = tuple[
    Float[Tensor, "batch kv_head token head_size"],
    Float[Tensor, "batch kv_head token head_size"],
]
# The scale and the shift that the flow's time gives to a norm.
Modulation = Float[Tensor, "batch 2 width"]


class AttentionInputs(NamedTuple):
    """The rotary position tables and the mask of one pass, which all its layers share."""

    cos: Float[Tensor, "#batch 1 token 1 half_head"]
    sin: Float[Tensor, "#batch 1 token 1 half_head"]
    bias: Float[Tensor, "#batch 1 token_x_group key"]  # 0 where a query sees a key, else -inf.


def attention_inputs(
    positions: Int[Tensor, "#batch token"],
    mask: Bool[Tensor, "#batch token key"],
    backbone: Backbone,
    dtype: torch.dtype,
) -> AttentionInputs:
    """Turns the tokens' positions and a boolean mask into the form that attention takes."""
    channels = torch.arange(0, backbone.head_size, 2, device=positions.device)
    positions = positions[:, None, :, None, None]
    frequencies = ROPE_THETA ** (-channels / backbone.head_size)
    angles = positions * frequencies

    key_count = mask.shape[-1]
    group_size = backbone.heads // backbone.kv_heads
    padded = F.pad(mask, (0, -key_count % BIAS_ALIGNMENT))
    padded = padded.repeat_interleave(group_size, dim=1)  # See `GroupedAttention`.
    bias = torch.zeros_like(padded, dtype=dtype).masked_fill(~padded, -torch.inf)
    return AttentionInputs(angles.cos(), angles.sin(), bias[:, None, :, :key_count])


def product_dtype(x: Tensor) -> torch.dtype:
    """Returns the dtype that a linear layer would give for `x`, which autocast may change."""
    device_type = x.device.type
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return x.dtype


def rotate(
    x: Float[Tensor, "*shape head_size"],
    cos: Float[Tensor, "... half_head"],
    sin: Float[Tensor, "... half_head"],
) -> Float[Tensor, "*shape head_size"]:
    """Applies the rotary position embedding (RoPE) in fp32.

    Channel j pairs with channel j + head_size / 2.
    """
    low, high = x.float().chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)


def unit_scale(x: Float[Tensor, "*shape width"]) -> Float[Tensor, "*shape width"]:
    """Applies a LayerNorm without gain, which keeps scene latents at the scale of their noise."""
    return F.layer_norm(x.float(), x.shape[-1:])


def learned_embedding(*shape: int) -> nn.Parameter:
    """Makes a parameter of this shape that starts as standard normal noise."""
    return nn.Parameter(torch.randn(shape))


class PreciseLinear(nn.Linear):
    """A linear layer that stays in fp32 under autocast.

    bf16 would round joint angles to two or three digits.
    """

    def forward(self, x: Float[Tensor, "*shape inputs"]) -> Float[Tensor, "*shape outputs"]:
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            return F.linear(x.float(), self.weight.float(), self.bias.float())


class RMSNorm(nn.Module):
    """Divides each token by its root mean square, in fp32.

    With `time_conditioned`, the flow's time also scales and shifts the result. The norm only holds
    the two layers for that: `Expert.condition_on` runs those of all norms in one product.
    """

    def __init__(self, width: int, time_conditioned: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        if time_conditioned:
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


def modulation_by_norm(
    modulation: Float[Tensor, "batch norm 2 width"] | None,
) -> Sequence[Modulation | None]:
    """Splits a layer's modulation into that of its attention's norm and that of its MLP's norm."""
    if modulation is None:
        return None, None
    return modulation.unbind(1)


class FusedProjections(nn.Module):
    """A module with several linear layers, its branches, that read the same input.

    Training runs the branches one by one. For inference, `fuse` makes them one matrix product.
    """

    branches: tuple[str, ...]  # The names of the linear layers.
    fused_weight: Tensor | None
    fused_bias: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("fused_weight", None, persistent=False)
        self.register_buffer("fused_bias", None, persistent=False)

    def branch(self, x: Float[Tensor, "*shape width"]) -> Sequence[Tensor]:
        """Returns the output of each branch."""
        layers = self._branch_layers()
        if self.fused_weight is None:
            return [layer(x) for layer in layers]
        widths = [layer.out_features for layer in layers]
        return self.fused_linear(x).split(widths, -1)

    def fused_linear(self, x: Float[Tensor, "*shape width"]) -> Float[Tensor, "*shape outputs"]:
        """Returns the outputs of all branches side by side. Call `fuse` first."""
        assert self.fused_weight is not None
        return F.linear(x, self.fused_weight, self.fused_bias)

    def fuse(self) -> None:
        """Joins the branches' weights into one matrix, for inference only."""
        layers = self._branch_layers()
        self.fused_weight = _concatenate_in_place([layer.weight for layer in layers])
        if layers[0].bias is not None:
            self.fused_bias = _concatenate_in_place([layer.bias for layer in layers])

    def _branch_layers(self) -> list[nn.Linear]:
        return [getattr(self, name) for name in self.branches]


def _concatenate_in_place(parameters: list[Tensor]) -> Tensor:
    """The parameters become views of the result, so that no weight is held twice."""
    fused = torch.cat(parameters).detach()
    views = fused.split([len(parameter) for parameter in parameters])
    for parameter, view in zip(parameters, views, strict=True):
        parameter.data = view
    return fused


class SwiGLU(FusedProjections):
    """The gated MLP of a Qwen layer."""

    branches = ("gate_proj", "up_proj")

    def __init__(self, width: int, hidden: int, bias: bool = False) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, hidden, bias=bias)
        self.up_proj = nn.Linear(width, hidden, bias=bias)
        self.down_proj = nn.Linear(hidden, width, bias=bias)

    def forward(self, x: Float[Tensor, "*shape width"]) -> Float[Tensor, "*shape width"]:
        gate, up = self.branch(x)
        if torch.compiler.is_compiling() and torch.is_grad_enabled():
            # The compiler then computes gate x up again in the backward pass, which spares a
            # fifth of a layer's memory.
            return checkpoint(self._down, gate, up, use_reentrant=False)
        return self._down(gate, up)

    def _down(
        self, gate: Float[Tensor, "*shape hidden"], up: Float[Tensor, "*shape hidden"]
    ) -> Float[Tensor, "*shape width"]:
        return self.down_proj(F.silu(gate) * up)


class GroupedAttention(FusedProjections):
    """Attention in which a group of query heads shares one head of keys and values.

    The query heads of a group become extra query rows. Every fused kernel takes that form together
    with a mask, and keys and values are never copied for each head.
    """

    branches = ("q_proj", "k_proj", "v_proj")

    def __init__(self, width: int, backbone: Backbone) -> None:
        super().__init__()
        self.kv_heads = backbone.kv_heads
        self.head_size = backbone.head_size
        query_width = backbone.heads * backbone.head_size
        kv_width = backbone.kv_heads * backbone.head_size
        self.q_proj = nn.Linear(width, query_width)
        self.k_proj = nn.Linear(width, kv_width)
        self.v_proj = nn.Linear(width, kv_width)
        self.o_proj = nn.Linear(query_width, width, bias=False)

    def forward(
        self,
        x: Float[Tensor, "batch token width"],
        attention: AttentionInputs,
        past: KeysValues | None,
    ) -> tuple[Float[Tensor, "batch token width"], KeysValues]:
        """Returns the attention's output, and the keys and values of `x` alone."""
        q, k, v = (self._split_heads(projected) for projected in self.branch(x))
        q = rotate(q, attention.cos, attention.sin)
        k = rotate(k, attention.cos, attention.sin)
        q = q.flatten(2, 3)  # [batch, kv_head, token x group, head_size]
        k = k.flatten(2, 3)
        v = v.flatten(2, 3)

        keys, values = k, v
        if past is not None:
            past_keys, past_values = past
            keys = torch.cat([past_keys, k], dim=2)
            values = torch.cat([past_values, v], dim=2)

        attended = F.scaled_dot_product_attention(q, keys, values, attention.bias)
        attended = attended.unflatten(2, (x.shape[1], -1)).transpose(1, 2).flatten(2)
        return self.o_proj(attended), (k, v)

    def _split_heads(
        self, x: Float[Tensor, "batch token channel"]
    ) -> Float[Tensor, "batch kv_head token group head_size"]:
        return x.unflatten(-1, (self.kv_heads, -1, self.head_size)).transpose(1, 2)


class DecoderLayer(nn.Module):
    """A Qwen2 layer whose tokens may also attend to the keys and values of an earlier pass."""

    def __init__(self, width: int, mlp_width: int, backbone: Backbone, time_conditioned: bool = False) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(width, time_conditioned)
        self.self_attn = GroupedAttention(width, backbone)
        self.post_attention_layernorm = RMSNorm(width, time_conditioned)
        self.mlp = SwiGLU(width, mlp_width)

    def forward(
        self,
        x: Float[Tensor, "batch token width"],
        attention: AttentionInputs,
        past: KeysValues | None = None,
        modulation: Float[Tensor, "batch norm 2 width"] | None = None,
    ) -> tuple[Float[Tensor, "batch token width"], KeysValues]:
        """Returns the updated tokens, and their keys and values for a later pass."""
        before_attention, before_mlp = modulation_by_norm(modulation)
        attended, keys_values = self.self_attn(self.input_layernorm(x, before_attention), attention, past)
        x = x + attended
        x = x + self.mlp(self.post_attention_layernorm(x, before_mlp))
        return x, keys_values
