"""Imports, checks and hashes a user's teacher, named as `module:Class` or `path/to/file.py:Class`."""

import ast
import hashlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor, nn

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.utils.importing import import_location
from evoscene_teachers._torch_compat import plain_attributes
from evoscene_teachers.teacher import DECLARATIONS, Outline, Teacher
from evoscene_teachers.weights.checkpoint import explain_invalid
from evoscene_teachers.weights.location import WeightsOption, file_sha256, local_path

# A custom teacher that declares no name is named after its class.
_DECLARATIONS_BUT_NAME = [field for field in DECLARATIONS if field != "name"]
_NUMERIC_KINDS = "biuf"  # NumPy's letters for booleans, signed and unsigned integers, and floats.


@dataclass(frozen=True)
class CustomTeacher:
    """A user's teacher class, and the weights that the user named for it."""

    teacher_class: type[Teacher]
    name: str
    where: str | None  # The weights, as an absolute path or a Hub id.

    @classmethod
    def find(cls, reference: str, weights: WeightsOption) -> Self:
        """Imports the class, and refuses weights that are missing or that it cannot take."""
        teacher_class = _import_class(reference)
        name = getattr(teacher_class, "name", _default_name(teacher_class))
        parameter = _signature(teacher_class).parameters.get("weights")
        if name not in weights:
            if parameter is not None and parameter.default is parameter.empty:
                raise EvoSceneError(f"The teacher {reference} needs weights. Pass --weights {name}=WHERE.")
            return cls(teacher_class, name, None)
        if parameter is None:
            raise EvoSceneError(
                f"The teacher {reference} takes no weights. "
                f"Give its __init__ a parameter called `weights`, or leave out --weights {name}=..."
            )
        where = local_path(name, weights[name]) or weights[name]
        return cls(teacher_class, name, str(where))

    @property
    def hub_id(self) -> str | None:
        """The Hub id of the weights, or None if they are local or there are none."""
        if self.where and not Path(self.where).is_absolute():
            return self.where
        return None

    def create(self) -> Teacher:
        """Creates the teacher, and checks what it declares."""
        arguments = {} if self.where is None else {"weights": self.where}
        try:
            _signature(self.teacher_class).bind(**arguments)
        except TypeError as error:
            raise EvoSceneError(
                f"The teacher {self.name} cannot be created: {error}. Give every parameter but `weights` a default."
            ) from error
        # Every worker creates its own copy. A layer that keeps its random initial values must be the
        # same in all of them.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            teacher = self.teacher_class(**arguments)
        if not hasattr(teacher, "_device_marker"):
            raise EvoSceneError(f"The teacher {self.name} is not set up. Start its __init__ with super().__init__().")
        teacher.name = self.name
        self._check_declarations(teacher)
        return teacher

    def outline(self) -> Outline:
        """Returns the teacher's outline. It is created only if `__init__` must set a declaration."""
        if _missing_declarations(self.teacher_class):
            return self._check_declarations(self.create())
        return self._check_declarations(self.teacher_class)

    def weights_hash(self, teacher: Teacher) -> str:
        """Hashes the arrays that the teacher holds, however it got them, and the files given to it."""
        digest = hashlib.sha256()
        for name, tensor in _named_arrays(teacher, "", seen=set()):
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            values = tensor.detach().to_dense().cpu().contiguous().view(-1)
            digest.update(values.view(torch.uint8).numpy().data)
        if self.where and not self.hub_id:
            for file in _visible_files(Path(self.where)):
                digest.update(file_sha256(file).encode())
        return digest.hexdigest()

    def code_hash(self) -> str:
        """Hashes the code of the class and of its bases below `Teacher`, without comments or layout."""
        digest = hashlib.sha256()
        for base in self.teacher_class.__mro__:
            if issubclass(base, Teacher) and base is not Teacher:
                source = textwrap.dedent(inspect.getsource(base))
                normalised = ast.unparse(ast.parse(source))
                digest.update(normalised.encode())
        return digest.hexdigest()

    def _check_declarations(self, teacher: Teacher | type[Teacher]) -> Outline:
        """Refuses a declaration that is missing or wrong, and returns all of them as an outline."""
        missing = _missing_declarations(teacher)
        if missing:
            raise EvoSceneError(
                f"The teacher {self.name} does not declare {', '.join(missing)}. Set each in its class, "
                'as in: input_size = 224; grid = (16, 16); width = 384; licence = "MIT".'
            )
        fields = {field: getattr(teacher, field) for field in _DECLARATIONS_BUT_NAME}
        takes_weights = "weights" in _signature(self.teacher_class).parameters
        fields["name"] = self.name
        fields["networks"] = (self.name,) if takes_weights else ()
        try:
            return Outline.model_validate(fields, strict=True)
        except ValidationError as error:
            raise EvoSceneError(
                f"The teacher {self.name} has a wrong declaration ({explain_invalid(error)}). Correct it in its class."
            ) from error


def _default_name(teacher_class: type[Teacher]) -> str:
    """Turns `MyTeacher` into `my-teacher`."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", teacher_class.__name__).lower()


def _signature(teacher_class: type[Teacher]) -> inspect.Signature:
    """Leaves annotations unevaluated: they may use names that are imported only for type checkers."""
    from annotationlib import Format  # Here, so that the built-in teachers still load on Python 3.12.

    return inspect.signature(teacher_class, annotation_format=Format.FORWARDREF)


def _missing_declarations(teacher: Teacher | type[Teacher]) -> list[str]:
    return [field for field in _DECLARATIONS_BUT_NAME if not hasattr(teacher, field)]


def _visible_files(path: Path) -> list[Path]:
    """Lists the file at `path`, or the files below that folder that are not hidden, in sorted order."""
    candidates = sorted(path.rglob("*")) if path.is_dir() else [path]
    files = []
    for candidate in candidates:
        is_hidden = any(part.startswith(".") for part in candidate.relative_to(path).parts)
        if candidate.is_file() and not is_hidden:
            files.append(candidate)
    return files


def _named_arrays(value: object, name: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    """Yields every tensor and NumPy array inside `value`, with its dotted name.

    This finds more than a state dict: also what is kept as a plain attribute, or in a list or dict.
    """
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, np.ndarray) and value.dtype.kind in _NUMERIC_KINDS:
        yield name, torch.from_numpy(value.copy())
    elif isinstance(value, nn.Module | dict | list | tuple) and id(value) not in seen:
        seen.add(id(value))
        for key, member in _members(value).items():
            yield from _named_arrays(member, f"{name}.{key}", seen)


def _members(container: nn.Module | dict | list | tuple) -> dict[Any, object]:
    """Returns what a container holds, by name or index. The order is part of the weights' hash."""
    if isinstance(container, nn.Module):
        members: dict[str, object] = {}
        members.update(container.named_parameters(recurse=False))
        members.update(container.named_buffers(recurse=False))
        members.update(container.named_children())
        members.update(plain_attributes(container))
        return members
    if isinstance(container, dict):
        return container
    return dict(enumerate(container))


def _import_class(reference: str) -> type[Teacher]:
    location, _, class_name = reference.rpartition(":")
    module = import_location(reference, "teacher")
    teacher_class = getattr(module, class_name, None)
    if not (isinstance(teacher_class, type) and issubclass(teacher_class, Teacher)):
        module_file = getattr(module, "__file__", None) or location
        raise EvoSceneError(
            f"{module_file} has no subclass of evoscene_teachers.Teacher called {class_name!r}. "
            "Check the name after the colon and the class's base."
        )
    if teacher_class.encode is Teacher.encode or teacher_class.forward is not Teacher.forward:
        raise EvoSceneError(
            f"The teacher {reference} must define encode(self, images), and not forward, which checks "
            "and scales the images for it. Put its computation in `encode`."
        )
    return teacher_class
