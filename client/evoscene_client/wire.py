"""The messages of openpi and LingBot-VLA: msgpack, with NumPy values as tagged maps. Nothing is ever unpickled."""

from typing import Any

import msgpack
import numpy as np

PLAIN_KINDS = "biufSU"  # An array of objects would be an array of pointers.


def pack(message: dict[str, Any]) -> bytes:
    return msgpack.packb(message, default=_tagged)


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, object_hook=_untagged)


def _tagged(value: object) -> dict[bytes, Any]:
    if isinstance(value, np.ndarray):
        dtype = _plain(value.dtype).str
        return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": dtype, b"shape": value.shape}
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": _plain(value.dtype).str}
    raise TypeError(f"a {type(value).__name__} cannot be sent")


def _untagged(fields: dict[Any, Any]) -> Any:
    if b"__ndarray__" in fields:
        return np.frombuffer(fields[b"data"], _plain(fields[b"dtype"])).reshape(fields[b"shape"]).copy()
    return fields[b"data"] if b"__npgeneric__" in fields else fields


def _plain(description: Any) -> np.dtype:
    dtype = np.dtype(description)
    if dtype.kind not in PLAIN_KINDS:
        raise TypeError(f"arrays of {dtype} are not allowed")
    return dtype
