"""The transformer block that all three networks use, and its layers."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from evoscene_teachers._torch_compat import HAS_ONEDNN, onednn_linear
from evoscene_teachers.weights.checkpoint import Checkpoint

HEAD_WIDTH = 64
MLP_RATIO = 4

Tokens = Float[Tensor, "sequence token width"]
Heads = Float[Tensor, "sequence token head 64"]


class Linear(nn.Module):
    """A linear layer that computes in the checkpoint's `dtype`.

    It can also read a convolution's kernel: give all of its input axes, and they are flattened.
    A `gain` on the outputs is multiplied into the weights before they are rounded.
    """

    def __init__(self, weights: Checkpoint, outputs: int, *inputs: int, gain: Tensor | None = None) -> None:
        super().__init__()
        weight = weights.take("weight", outputs, *inputs).flatten(1)
        bias = weights.take("bias", outputs)
        if gain is not None:
            weight = weight * gain[:, None]
            bias = bias * gain
        self.weight = nn.Buffer(weight.to(weights.dtype))
        self.bias = nn.Buffer(bias.to(weights.dtype))

    def forward(self, x: Tensor, outputs: slice = slice(None)) -> Tensor:
        """Computes all output channels, or only those in `outputs`."""
        x = x.to(self.weight.dtype)
        weight = self.weight[outputs]
        bias = self.bias[outputs]
        if HAS_ONEDNN and x.is_cpu and x.dtype == torch.float32:
            # `F.linear` would call MKL, which is half as fast on AMD's CPUs with AVX-512.
            return onednn_linear(x, weight, bias)
        return F.linear(x, weight, bias)


class Norm(nn.Module):
    """A LayerNorm that always computes in float32."""

    def __init__(self, weights: Checkpoint, width: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Buffer(weights.take("weight", width))
        self.bias = nn.Buffer(weights.take("bias", width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        """Normalises the last axis."""
        return F.layer_norm(x.float(), self.weight.shape, self.weight, self.bias, self.eps)


class Block(nn.Module):
    """A transformer block: pre-norm attention and a pre-norm MLP, on a float32 residual stream.

    With `rotary`, queries and keys are normed per head and then rotated. With `kept`, only that
    many leading tokens are queries and are returned. All tokens are still keys and values.
    """

    def __init__(
        self, weights: Checkpoint, width: int, rotary: nn.Module | None = None, kept: int | None = None
    ) -> None:
        super().__init__()
        self.width = width
        self.kept = kept

        attention = weights / "attn"
        self.attention_norm = Norm(weights / "norm1", width)
        self.qkv = Linear(attention / "qkv", 3 * width, width)
        attention_gain = weights.take("ls1.gamma", width)
        self.attention_out = Linear(attention / "proj", width, width, gain=attention_gain)

        mlp = weights / "mlp"
        self.mlp_norm = Norm(weights / "norm2", width)
        self.mlp_in = Linear(mlp / "fc1", MLP_RATIO * width, width)
        mlp_gain = weights.take("ls2.gamma", width)
        self.mlp_out = Linear(mlp / "fc2", width, MLP_RATIO * width, gain=mlp_gain)

        self.rotary = rotary
        if rotary is not None:
            self.query_norm = Norm(attention / "q_norm", HEAD_WIDTH, eps=1e-5)
            self.key_norm = Norm(attention / "k_norm", HEAD_WIDTH, eps=1e-5)

    def forward(self, x: Tokens, visible: Bool[Tensor, "sequence token"] | None = None) -> Tokens:
        """Runs the block. Nothing attends to a token whose entry in `visible` is False."""
        query, key, value = self._project(self.attention_norm(x))
        if self.rotary is not None:
            query = self.rotary(self.query_norm(query)).to(value.dtype)
            key = self.rotary(self.key_norm(key)).to(value.dtype)
        mask = None if visible is None else visible[:, None, None]
        attended = F.scaled_dot_product_attention(
            query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), mask
        )
        x = x[:, : self.kept] + self.attention_out(attended.transpose(1, 2).flatten(2))
        hidden = F.gelu(self.mlp_in(self.mlp_norm(x)))
        return x + self.mlp_out(hidden)

    def _project(self, x: Tokens) -> list[Heads]:
        """Returns the queries, keys and values, each split into heads."""
        if self.kept is None:
            query, key, value = self.qkv(x).chunk(3, dim=-1)
        else:
            query = self.qkv(x[:, : self.kept], slice(None, self.width))
            key, value = self.qkv(x, slice(self.width, None)).chunk(2, dim=-1)
        return [part.unflatten(-1, (-1, HEAD_WIDTH)) for part in (query, key, value)]
