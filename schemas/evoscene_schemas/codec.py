"""Features to bytes and back, on any device, with no host sync.

Transformer features have a few channels hundreds of times larger than the rest, which would use up all the levels.
So the integer codecs first remove each channel's mean and spread over a view's tokens, and only then take a scale:
one per token in int8, and one per 64 channels of a token in int4.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from torch import Tensor

from evoscene_schemas.format.packing import INT4_GROUP, Packing

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "I8": torch.int8, "U8": torch.uint8}


def encode(features: Float[Tensor, "*batch view token width"], packing: Packing) -> UInt8[Tensor, "*batch row_bytes"]:
    """Leaves zeros in the place of the header, which is the same for all and which the writer adds."""
    packed = features.new_zeros((*features.shape[:-3], packing.row_bytes), dtype=torch.uint8)
    values = _quantise(features.float(), packing)
    for name, field in _fields(packed, packing).items():
        field.copy_(values[name])
    return packed


def decode(packed: UInt8[Tensor, "*batch row_bytes"], packing: Packing) -> Float[Tensor, "*batch view token width"]:
    """Gives float32. A row of zeros decodes to zeros."""
    fields = _fields(packed, packing)
    if "features" in fields:
        return fields["features"].to(torch.float32, copy=True)
    codes, scale = fields["codes"], fields["scale"].float()
    if packing.codec == "int8":
        standard = codes.float().mul_(scale)
    else:
        levels = torch.cat([codes & 15, codes >> 4], -1).float().sub_(7.5)
        standard = levels.mul_(scale).flatten(-2)[..., : packing.width]
    return standard.mul_(fields["spread"].float()).add_(fields["mean"])


def squared_error(
    features: Float[Tensor, "*batch view token width"], decoded: Float[Tensor, "*batch view token width"]
) -> Float[Tensor, "*batch 2"]:
    """The squared error, and the squared distance from each view's channel means that it is measured against."""
    differences = (decoded - features, features - features.mean(-2, keepdim=True))
    return torch.stack([difference.square_().sum((-3, -2, -1)) for difference in differences], -1)


def _fields(packed: UInt8[Tensor, "*batch row_bytes"], packing: Packing) -> dict[str, Tensor]:
    """Typed views into the bytes."""
    payload = packed[..., len(packing.header) :]
    return {
        name: payload[..., field.start : field.stop].view(_DTYPES[field.dtype]).unflatten(-1, field.shape)
        for name, field in packing.fields.items()
    }


def _quantise(features: Float[Tensor, "*batch view token width"], packing: Packing) -> dict[str, Tensor]:
    if "features" in packing.fields:
        return {"features": features}
    mean = features.mean(-2, keepdim=True)
    centred = features - mean
    spread = _divisor(centred.abs().mean(-2, keepdim=True))
    standard = centred.div_(spread)
    if packing.codec == "int8":
        scale = _divisor(standard.abs().amax(-1, keepdim=True) / 127)
        codes = standard.div_(scale).round_().clamp_(-127, 127)
    else:
        groups = F.pad(standard, (0, -packing.width % INT4_GROUP)).unflatten(-1, (-1, INT4_GROUP))
        scale = _divisor(groups.abs().amax(-1, keepdim=True) / 8)
        # Mid-rise: level n stands for n - 7.5, so all 16 are used.
        low, high = groups.div_(scale).floor_().clamp_(-8, 7).add_(8).chunk(2, -1)
        codes = low + 16 * high
    return {"mean": mean, "spread": spread, "scale": scale, "codes": codes}


def _divisor(value: Tensor) -> Tensor:
    """Never zero, and rounded as it will be stored, so that decoding multiplies by what encoding divided by."""
    return value.clamp(min=1e-18).bfloat16().float()
