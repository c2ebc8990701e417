"""Tensors in safetensors files, read by rows on demand, so that no rank ever holds a whole model."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor


class Tensors:
    """A key that is in several files is their parts, joined along the first axis."""

    def __init__(self, files: Iterable[Path], prefixes: Mapping[str, str] | None = None) -> None:
        """`prefixes` go before the keys of the files that they name."""
        self._parts: dict[str, list[Any]] = {}
        for path in files:
            file, prefix = safe_open(path, "pt"), (prefixes or {}).get(path.name, "")
            for key in file.keys():  # noqa: SIM118
                self._parts.setdefault(prefix + key, []).append(file.get_slice(key))
        self.shapes = {key: _joined_shape(parts) for key, parts in self._parts.items()}

    def read(self, key: str, out: Tensor, first: int) -> None:
        """Fills `out` with the tensor's rows from `first` on, and with zeros where the tensor ends."""
        rows, *others = self.shapes[key]
        if first + len(out) > rows or list(out.shape[1:]) != others:
            out.zero_()
        end = 0
        for part in self._parts[key]:
            begin, end = end, end + part.get_shape()[0]
            start, stop = max(first, begin), min(first + len(out), end)
            if start < stop and out.numel():
                out[start - first : stop - first, *map(slice, others)].copy_(part[start - begin : stop - begin])


def _joined_shape(parts: list[Any]) -> list[int]:
    shapes = [part.get_shape() for part in parts]
    return [sum(shape[0] for shape in shapes), *shapes[0][1:]] if len(shapes) > 1 else shapes[0]
