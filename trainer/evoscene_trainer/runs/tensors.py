"""Reads tensors from safetensors files by rows, on demand, so that no rank ever holds a whole model."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor


class Tensors:
    """The tensors of some files. A key that is in several files is their parts, joined along the first axis."""

    def __init__(self, files: Iterable[Path], prefixes: Mapping[str, str] | None = None) -> None:
        """`prefixes` go before the keys of the files that they name."""
        prefixes = prefixes or {}
        self._parts: dict[str, list[Any]] = {}
        for path in files:
            file = safe_open(path, "pt")
            prefix = prefixes.get(path.name, "")
            for key in file.keys():  # noqa: SIM118
                self._parts.setdefault(prefix + key, []).append(file.get_slice(key))
        self.shapes = {key: _joined_shape(parts) for key, parts in self._parts.items()}

    def read(self, key: str, out: Tensor, first_row: int) -> None:
        """Fills `out` with the tensor's rows from `first_row` on, and with zeros where the tensor ends."""
        rows, *row_shape = self.shapes[key]
        end_row = first_row + len(out)
        if end_row > rows or list(out.shape[1:]) != row_shape:
            out.zero_()
        columns = [slice(size) for size in row_shape]
        part_start = 0
        for part in self._parts[key]:
            part_end = part_start + part.get_shape()[0]
            start = max(first_row, part_start)
            stop = min(end_row, part_end)
            if start < stop and out.numel():
                out[start - first_row : stop - first_row, *columns].copy_(part[start - part_start : stop - part_start])
            part_start = part_end


def _joined_shape(parts: list[Any]) -> list[int]:
    shape = parts[0].get_shape()
    for part in parts[1:]:
        shape[0] += part.get_shape()[0]
    return shape
