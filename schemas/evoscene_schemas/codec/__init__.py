"""Turns features into bytes and back, on any device, without waiting for that device.

A codec has two parts. Its entry in the table `format.packing.CODECS` lists the tensors that it stores. The module of
the same name in this package does the arithmetic, in two functions:

    encode(features)        float32 features -> a dict with each stored tensor, which is then cast to its stored type
    decode(stored, width)   that dict -> float32 features, in a new tensor. Stored zeros must decode to zeros.

To add a codec, write that module (`bf16.py` is the shortest example) and add that entry.
"""

from importlib import import_module

import torch
from jaxtyping import Float, UInt8
from torch import Tensor

from evoscene_schemas.format.packing import CODECS, Packing

_MODULES = {name: import_module(f"{__name__}.{name}") for name in CODECS}
_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I8": torch.int8,
    "U8": torch.uint8,
}


def encode(features: Float[Tensor, "*batch view token width"], packing: Packing) -> UInt8[Tensor, "*batch row_bytes"]:
    """Packs each frame's features into one row of bytes.

    A row has zeros in place of its header, which is the same for all frames and which the writer adds.
    """
    batch_shape = features.shape[:-3]
    packed = features.new_zeros((*batch_shape, packing.row_bytes), dtype=torch.uint8)
    values = _MODULES[packing.codec].encode(features.float())
    for name, stored in _stored_tensors(packed, packing).items():
        stored.copy_(values[name])
    return packed


def decode(packed: UInt8[Tensor, "*batch row_bytes"], packing: Packing) -> Float[Tensor, "*batch view token width"]:
    """Unpacks rows of bytes into float32 features. A row of zeros decodes to zeros."""
    stored = _stored_tensors(packed, packing)
    return _MODULES[packing.codec].decode(stored, packing.width)


def squared_error(
    features: Float[Tensor, "*batch view token width"],
    decoded: Float[Tensor, "*batch view token width"],
) -> Float[Tensor, "*batch 2"]:
    """Returns each frame's squared error, and the squared norm that the error is measured against.

    That norm is the distance of the features from each view's channel means.
    """
    error = decoded - features
    centred = features - features.mean(-2, keepdim=True)
    frame_axes = (-3, -2, -1)
    return torch.stack([error.square_().sum(frame_axes), centred.square_().sum(frame_axes)], -1)


def _stored_tensors(packed: UInt8[Tensor, "*batch row_bytes"], packing: Packing) -> dict[str, Tensor]:
    """Returns the codec's tensors as typed views into the bytes. Nothing is copied."""
    payload = packed[..., len(packing.header) :]
    tensors = {}
    for name, field in packing.fields.items():
        field_bytes = payload[..., field.start : field.stop]
        tensors[name] = field_bytes.view(_DTYPES[field.dtype]).unflatten(-1, field.shape)
    return tensors
