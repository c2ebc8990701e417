"""The bytes of one frame's features in each codec. Sizes need no torch; `codec.py` does the arithmetic."""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

Codec = Literal["int8", "int4", "bf16", "fp32"]
INT4_GROUP = 64  # Channels that share one scale.
_ITEM_BYTES = {"F32": 4, "BF16": 2, "I8": 1, "U8": 1}
_ALIGNMENT = 64


@dataclass(frozen=True)
class Field:
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    start: int  # In bytes, after the header.
    stop: int


@dataclass(frozen=True)
class Packing:
    """A member is a safetensors file with a fixed header, so a batch of them can be decoded where it lies."""

    codec: Codec
    views: int
    tokens: int
    width: int

    @cached_property
    def fields(self) -> dict[str, Field]:
        views, tokens, width = self.views, self.tokens, self.width
        groups = math.ceil(width / INT4_GROUP)
        # The widest types come first, which keeps every field aligned.
        channels = {"mean": ("F32", (views, 1, width)), "spread": ("BF16", (views, 1, width))}
        tensors: dict[str, dict[str, tuple[str, tuple[int, ...]]]] = {
            "fp32": {"features": ("F32", (views, tokens, width))},
            "bf16": {"features": ("BF16", (views, tokens, width))},
            "int8": {**channels, "scale": ("BF16", (views, tokens, 1)), "codes": ("I8", (views, tokens, width))},
            "int4": {
                **channels,
                "scale": ("BF16", (views, tokens, groups, 1)),
                "codes": ("U8", (views, tokens, groups, INT4_GROUP // 2)),
            },
        }
        fields, start = {}, 0
        for name, (dtype, shape) in tensors[self.codec].items():
            fields[name] = Field(dtype, shape, start, start + math.prod(shape) * _ITEM_BYTES[dtype])
            start = fields[name].stop
        return fields

    @cached_property
    def header(self) -> bytes:
        entries = {
            name: {"dtype": field.dtype, "shape": field.shape, "data_offsets": (field.start, field.stop)}
            for name, field in self.fields.items()
        }
        return _safetensors_header(entries)

    @cached_property
    def member_bytes(self) -> int:
        return len(self.header) + max(field.stop for field in self.fields.values())

    @cached_property
    def row_bytes(self) -> int:
        """The room to give a member in a batch, so that the next one is aligned too."""
        return _aligned(self.member_bytes)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _safetensors_header(entries: dict[str, dict]) -> bytes:
    text = json.dumps(entries, separators=(",", ":")).encode()
    text = text.ljust(_aligned(8 + len(text)) - 8)
    return len(text).to_bytes(8, "little") + text


# Stands in for a frame that the teacher skipped, so that all columns have the same keys and the same members.
NO_FEATURES = _safetensors_header({})
