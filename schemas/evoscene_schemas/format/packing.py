"""Where the bytes of one frame's features lie, in each codec.

A build plans its sizes from this file without loading torch. The package `codec` does the arithmetic.
"""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

GROUP_CHANNELS = 64
_STATISTICS = {"mean": ("F32", "view 1 width"), "spread": ("BF16", "view 1 width")}

# Every codec, with the type and the shape of each tensor that it stores. `codec/NAME.py` does its arithmetic.
# An axis is a number, `view`, `token`, `width`, or `group`: the width in groups of GROUP_CHANNELS, rounded up.
# The widest types come first, which keeps every tensor aligned.
CODECS = {
    "int8": {**_STATISTICS, "scale": ("BF16", "view token 1"), "codes": ("I8", "view token width")},
    "int4": {**_STATISTICS, "scale": ("BF16", "view token group 1"), "codes": ("U8", "view token group 32")},
    "bf16": {"features": ("BF16", "view token width")},
    "fp32": {"features": ("F32", "view token width")},
}

if TYPE_CHECKING:  # A type checker cannot read a Literal out of a table.
    Codec = str
else:
    Codec = Literal[tuple(CODECS)]

_ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "I8": 1, "U8": 1}
_ALIGNMENT = 64
_HEADER_LENGTH_BYTES = 8  # A safetensors file starts with the length of its header.


@dataclass(frozen=True)
class Field:
    """Describes one tensor among a frame's bytes."""

    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    start: int  # In bytes, after the header.
    stop: int


@dataclass(frozen=True)
class Packing:
    """Lays out the features of one frame, for one codec and one size of features.

    A frame's member in a tar is a safetensors file with a fixed header, so a batch of members can be decoded where
    it lies.
    """

    codec: Codec
    views: int
    tokens: int
    width: int

    @cached_property
    def fields(self) -> dict[str, Field]:
        """The codec's tensors by name, in the order of their bytes."""
        fields = {}
        start = 0
        for name, (dtype, axes) in CODECS[self.codec].items():
            shape = self._shape(axes)
            stop = start + math.prod(shape) * _ITEM_BYTES[dtype]
            fields[name] = Field(dtype, shape, start, stop)
            start = stop
        return fields

    @cached_property
    def header(self) -> bytes:
        """The safetensors header that every member starts with."""
        entries = {}
        for name, field in self.fields.items():
            offsets = (field.start, field.stop)
            entries[name] = {"dtype": field.dtype, "shape": field.shape, "data_offsets": offsets}
        return _safetensors_header(entries)

    @cached_property
    def member_bytes(self) -> int:
        """The size of one member in a tar, with its header."""
        return len(self.header) + max(field.stop for field in self.fields.values())

    @cached_property
    def row_bytes(self) -> int:
        """The room to give a member in a batch, so that the next one is aligned too."""
        return _aligned(self.member_bytes)

    def _shape(self, axes: str) -> tuple[int, ...]:
        groups = math.ceil(self.width / GROUP_CHANNELS)
        sizes = {"view": self.views, "token": self.tokens, "width": self.width, "group": groups}
        return tuple(sizes[axis] if axis in sizes else int(axis) for axis in axes.split())


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _safetensors_header(entries: dict[str, dict]) -> bytes:
    """Writes the header by hand, because its spaces must pad it to our alignment."""
    text = json.dumps(entries, separators=(",", ":")).encode()
    header_bytes = _aligned(_HEADER_LENGTH_BYTES + len(text))
    text = text.ljust(header_bytes - _HEADER_LENGTH_BYTES)
    return len(text).to_bytes(_HEADER_LENGTH_BYTES, "little") + text


# Stands in for a frame that the teacher skipped, so that all columns have the same keys and the same members.
NO_FEATURES = _safetensors_header({})
