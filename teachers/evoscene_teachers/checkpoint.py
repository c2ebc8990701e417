"""Reads the official containers strictly: each tensor is taken by name and shape, and none may be left over."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from pydantic import BaseModel, ValidationError
from safetensors.torch import load_file
from torch import Tensor

from evoscene_schemas.errors import EvoSceneError

ZIP_MAGIC = b"PK\x03\x04"


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's tensors below one prefix. `checkpoint / "encoder"` goes one level down."""

    network: str
    path: Path
    tensors: dict[str, Tensor]  # Memory-mapped, so that only those that are used get read.
    model_config: object
    dtype: torch.dtype = torch.float32  # Of the matrix products that are built from it.
    prefix: str = ""
    taken: set[str] = field(default_factory=set)

    @classmethod
    def open(cls, network: str, path: Path) -> "Checkpoint":
        """Accepts safetensors, a saved state dict, or a saved dict of `model_config` and `model`."""
        with path.open("rb") as file:
            is_pickled = file.read(len(ZIP_MAGIC)) == ZIP_MAGIC
        try:
            content = torch.load(path, "cpu", weights_only=True, mmap=True) if is_pickled else load_file(path)
        except Exception as error:  # A damaged file can fail anywhere inside either reader.
            problem = "it is cut short, is a Git LFS pointer, is no checkpoint, or holds objects other than tensors"
            raise unusable(network, path, problem) from error
        tensors = content.get("model", content) if isinstance(content, dict) else None
        if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
            raise unusable(network, path, "it holds no state dict")
        return cls(network, path, tensors, content.get("model_config"))

    def __truediv__(self, name: str | int) -> "Checkpoint":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def size(self, name: str, axis: int) -> int:
        shape = self._tensor(name).shape
        if not -len(shape) <= axis < len(shape):
            raise self.error(f"{self.prefix}{name} has the shape {list(shape)}, with too few axes")
        return shape[axis]

    def count(self) -> int:
        """How many numbered layers lie below the prefix. One that is absent in between still counts."""
        numbered = (re.match(rf"{re.escape(self.prefix)}(\d+)\.", key) for key in self.tensors)
        return max((int(match[1]) + 1 for match in numbered if match), default=0)

    def take(self, name: str, *shape: int) -> Tensor:
        """A float32 copy. Under `torch.device("meta")` it is only checked, and no data is read."""
        tensor = self._tensor(name)
        if tensor.shape != shape or not tensor.is_floating_point():
            raise self.error(
                f"{self.prefix}{name} is {tensor.dtype} {list(tensor.shape)} where floats {list(shape)} are needed"
            )
        self.taken.add(self.prefix + name)
        copy = torch.empty(shape, dtype=torch.float32)
        return copy if copy.is_meta else copy.copy_(tensor.detach())

    def config[Config: BaseModel](self, schema: type[Config]) -> Config:
        if self.model_config is None:
            raise self.error("it has no model_config")
        try:
            return schema.model_validate(self.model_config)
        except ValidationError as error:
            raise self.error(f"its model_config is not supported ({explain(error)})") from error

    @contextmanager
    def strictly(self, dtype: torch.dtype, unused: str) -> Iterator["Checkpoint"]:
        """Refuses, on leaving, any tensor that was not taken and whose name does not start with the pattern."""
        yield replace(self, dtype=dtype)
        unknown = sorted(key for key in self.tensors.keys() - self.taken if not re.match(unused, key))
        if unknown:
            raise self.error(f"it has tensors that {self.network} does not have: {some(unknown)}")

    def error(self, problem: str) -> EvoSceneError:
        return unusable(self.network, self.path, problem)

    def _tensor(self, name: str) -> Tensor:
        if name not in self:
            raise self.error(f"the tensor {self.prefix}{name} is missing")
        return self.tensors[self.prefix + name]


def unusable(network: str, path: Path, problem: str) -> EvoSceneError:
    return EvoSceneError(
        f"{path} cannot be used as the {network} weights: {problem}. "
        f"Pass a whole {network} checkpoint with --weights {network}=WHERE, or leave that out to get the official one."
    )


def explain(error: ValidationError) -> str:
    return "; ".join(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors())


def some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
