"""The messages of openpi and LingBot-VLA: msgpack, with NumPy values as tagged maps. Nothing is ever unpickled."""

from typing import Any

import msgpack
import numpy as np

# Booleans, integers, floats and strings. An array of objects would be an array of pointers.
PLAIN_KINDS = "biufSU"


def pack(message: dict[str, Any]) -> bytes:
    """Encodes a message, which may hold NumPy arrays and scalars."""
    return msgpack.packb(message, default=_encode_numpy)


def unpack(data: bytes) -> Any:
    """Decodes the output of `pack`. A NumPy scalar comes back as a Python value."""
    return msgpack.unpackb(data, object_hook=_decode_numpy)


def _encode_numpy(value: object) -> dict[bytes, Any]:
    if isinstance(value, np.ndarray):
        dtype = _checked_dtype(value.dtype).str
        return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": dtype, b"shape": value.shape}
    if isinstance(value, np.generic):
        dtype = _checked_dtype(value.dtype).str
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": dtype}
    raise TypeError(f"a {type(value).__name__} cannot be sent")


def _decode_numpy(fields: dict[Any, Any]) -> Any:
    if b"__ndarray__" in fields:
        values = np.frombuffer(fields[b"data"], _checked_dtype(fields[b"dtype"]))
        return values.reshape(fields[b"shape"]).copy()  # Without the copy it would be read-only.
    if b"__npgeneric__" in fields:
        return fields[b"data"]
    return fields


def _checked_dtype(description: Any) -> np.dtype:
    dtype = np.dtype(description)
    if dtype.kind not in PLAIN_KINDS:
        raise TypeError(f"arrays of {dtype} are not allowed")
    return dtype
