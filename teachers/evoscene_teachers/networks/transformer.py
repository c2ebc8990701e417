"""The one transformer block of all three networks, and its layers."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from evoscene_teachers.checkpoint import Checkpoint

HEAD_WIDTH = 64
MLP_RATIO = 4

Tokens = Float[Tensor, "sequence token width"]
Heads = Float[Tensor, "sequence token head 64"]
HAS_ONEDNN = torch.backends.mkldnn.is_available()


class Linear(nn.Module):
    """Computes in the checkpoint's `dtype`. A gain on its outputs is folded in before the weights are rounded."""

    def __init__(self, weights: Checkpoint, outputs: int, *inputs: int, gain: Tensor | None = None) -> None:
        super().__init__()
        weight, bias = weights.take("weight", outputs, *inputs).flatten(1), weights.take("bias", outputs)
        if gain is not None:
            weight, bias = weight * gain[:, None], bias * gain
        self.weight = nn.Buffer(weight.to(weights.dtype))
        self.bias = nn.Buffer(bias.to(weights.dtype))

    def forward(self, x: Tensor, outputs: slice = slice(None)) -> Tensor:
        x, weight, bias = x.to(self.weight.dtype), self.weight[outputs], self.bias[outputs]
        if HAS_ONEDNN and x.is_cpu and x.dtype == torch.float32:
            # `F.linear` would call MKL, which is half as fast on AMD's CPUs with AVX-512.
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return F.linear(x, weight, bias)


class Norm(nn.Module):
    """LayerNorm, always in float32."""

    def __init__(self, weights: Checkpoint, width: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Buffer(weights.take("weight", width))
        self.bias = nn.Buffer(weights.take("bias", width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.float(), self.weight.shape, self.weight, self.bias, self.eps)


class Block(nn.Module):
    """Pre-norm attention and MLP on a float32 residual stream.

    With `rotary`, queries and keys are normed per head and then rotated. With `kept`, only that many leading tokens
    ask and are returned; all are still attended to.
    """

    def __init__(
        self, weights: Checkpoint, width: int, rotary: nn.Module | None = None, kept: int | None = None
    ) -> None:
        super().__init__()
        self.width, self.kept = width, kept
        attention, mlp = weights / "attn", weights / "mlp"
        self.attention_norm = Norm(weights / "norm1", width)
        self.qkv = Linear(attention / "qkv", 3 * width, width)
        self.attention_out = Linear(attention / "proj", width, width, gain=weights.take("ls1.gamma", width))
        self.mlp_norm = Norm(weights / "norm2", width)
        self.mlp_in = Linear(mlp / "fc1", MLP_RATIO * width, width)
        self.mlp_out = Linear(mlp / "fc2", width, MLP_RATIO * width, gain=weights.take("ls2.gamma", width))
        self.rotary = rotary
        if rotary is not None:
            self.query_norm = Norm(attention / "q_norm", HEAD_WIDTH, eps=1e-5)
            self.key_norm = Norm(attention / "k_norm", HEAD_WIDTH, eps=1e-5)

    def forward(self, x: Tokens, visible: Bool[Tensor, "sequence token"] | None = None) -> Tokens:
        query, key, value = self._project(self.attention_norm(x))
        if self.rotary is not None:
            query = self.rotary(self.query_norm(query)).to(value.dtype)
            key = self.rotary(self.key_norm(key)).to(value.dtype)
        mask = None if visible is None else visible[:, None, None]
        mixed = F.scaled_dot_product_attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), mask)
        x = x[:, : self.kept] + self.attention_out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x))))

    def _project(self, x: Tokens) -> list[Heads]:
        if self.kept is None:
            parts = self.qkv(x).chunk(3, dim=-1)
        else:
            query = self.qkv(x[:, : self.kept], slice(None, self.width))
            parts = query, *self.qkv(x, slice(self.width, None)).chunk(2, dim=-1)
        return [part.unflatten(-1, (-1, HEAD_WIDTH)) for part in parts]
