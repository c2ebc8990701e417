"""Reads a checkpoint strictly: each tensor is taken by name and shape, and none may be left over."""

import re
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import torch
from pydantic import BaseModel, ValidationError
from safetensors.torch import load_file
from torch import Tensor

from evoscene_schemas.errors import EvoSceneError

ZIP_MAGIC = b"PK\x03\x04"  # How a file of `torch.save` starts.
NAMES_IN_A_MESSAGE = 3


@dataclass(frozen=True)
class Checkpoint:
    """The tensors of a checkpoint whose names start with one prefix.

    It is walked like a folder: `(checkpoint / "encoder" / 0).take("bias", 8)` gives the tensor
    `encoder.0.bias`, and checks that its shape is [8].
    """

    network: str
    path: Path
    tensors: dict[str, Tensor]  # Memory-mapped, so that only those that are used get read.
    model_config: object
    dtype: torch.dtype = torch.float32  # Layers built from it do their matrix products in this type.
    prefix: str = ""
    taken: set[str] = field(default_factory=set)  # Shared by all prefixes of one checkpoint.

    @classmethod
    def open(cls, network: str, path: Path) -> Self:
        """Opens safetensors, a saved state dict, or a saved dict of `model_config` and `model`."""
        with path.open("rb") as file:
            is_pickled = file.read(len(ZIP_MAGIC)) == ZIP_MAGIC
        try:
            content = torch.load(path, "cpu", weights_only=True, mmap=True) if is_pickled else load_file(path)
        except Exception as error:  # A damaged file can fail anywhere inside either reader.
            problem = "it is cut short, is a Git LFS pointer, is no checkpoint, or holds objects other than tensors"
            raise unusable_weights(network, path, problem) from error

        tensors = content
        if isinstance(content, dict) and "model" in content:
            tensors = content["model"]
        if not _is_state_dict(tensors):
            raise unusable_weights(network, path, "it holds no state dict")
        return cls(network, path, tensors, content.get("model_config"))

    def __truediv__(self, name: str | int) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def size(self, name: str, axis: int) -> int:
        """Returns the length of one axis of a tensor."""
        shape = self._tensor(name).shape
        if not -len(shape) <= axis < len(shape):
            raise self.error(f"{self.prefix}{name} has the shape {list(shape)}, with too few axes")
        return shape[axis]

    def count_layers(self) -> int:
        """Counts the numbered layers below the prefix. One that is absent in between still counts."""
        numbered_layer = re.compile(rf"{re.escape(self.prefix)}(\d+)\.")
        count = 0
        for key in self.tensors:
            match = numbered_layer.match(key)
            if match:
                count = max(count, int(match[1]) + 1)
        return count

    def take(self, name: str, *shape: int) -> Tensor:
        """Returns a float32 copy of a tensor, which must have this shape.

        Under `torch.device("meta")` the tensor is only checked, and no data is read.
        """
        key = self.prefix + name
        tensor = self._tensor(name)
        if tensor.shape != shape or not tensor.is_floating_point():
            raise self.error(f"{key} is {tensor.dtype} {list(tensor.shape)} where floats {list(shape)} are needed")
        self.taken.add(key)
        copy = torch.empty(shape, dtype=torch.float32)
        if not copy.is_meta:
            copy.copy_(tensor.detach())
        return copy

    def config[Config: BaseModel](self, schema: type[Config]) -> Config:
        """Parses the checkpoint's `model_config`, and refuses options that `schema` does not allow."""
        if self.model_config is None:
            raise self.error("it has no model_config")
        try:
            return schema.model_validate(self.model_config)
        except ValidationError as error:
            raise self.error(f"its model_config is not supported ({explain_invalid(error)})") from error

    @contextmanager
    def strictly(self, dtype: torch.dtype, unused: str) -> Generator[Self]:
        """Yields the checkpoint to build a network from, and then refuses any tensor that was not taken.

        A tensor whose name starts with the regular expression `unused` may be left over.
        """
        yield replace(self, dtype=dtype)
        left_over = self.tensors.keys() - self.taken
        unknown = sorted(key for key in left_over if not re.match(unused, key))
        if unknown:
            raise self.error(f"it has tensors that {self.network} does not have: {list_first_few(unknown)}")

    def error(self, problem: str) -> EvoSceneError:
        """Makes the error that tells the user why this checkpoint cannot be used."""
        return unusable_weights(self.network, self.path, problem)

    def _tensor(self, name: str) -> Tensor:
        if name not in self:
            raise self.error(f"the tensor {self.prefix}{name} is missing")
        return self.tensors[self.prefix + name]


def unusable_weights(network: str, path: Path, problem: str) -> EvoSceneError:
    """Makes the error that tells the user why the weights at `path` cannot be used."""
    return EvoSceneError(
        f"{path} cannot be used as the {network} weights: {problem}. "
        f"Pass a whole {network} checkpoint with --weights {network}=WHERE, "
        "or leave that out to get the official one."
    )


def explain_invalid(error: ValidationError) -> str:
    """Puts pydantic's complaints on one line, each after the name of its field."""
    complaints = []
    for problem in error.errors():
        field_name = ".".join(map(str, problem["loc"]))
        complaints.append(f"{field_name}: {problem['msg']}")
    return "; ".join(complaints)


def list_first_few(names: list[str]) -> str:
    """Lists the first names for a message, and counts the rest: "a, b, c and 7 more"."""
    listed = ", ".join(names[:NAMES_IN_A_MESSAGE])
    if len(names) <= NAMES_IN_A_MESSAGE:
        return listed
    return f"{listed} and {len(names) - NAMES_IN_A_MESSAGE} more"


def _is_state_dict(content: object) -> bool:
    if not isinstance(content, dict):
        return False
    return all(isinstance(value, Tensor) for value in content.values())
