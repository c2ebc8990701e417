"""A user's own teacher, named as `module:Class` or `path/to/file.py:Class`."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor, nn

from evoscene_schemas.errors import EvoSceneError
from evoscene_teachers.checkpoint import explain
from evoscene_teachers.sources import Where, local_path, sha256
from evoscene_teachers.teacher import DECLARATIONS, Outline, Teacher


@dataclass(frozen=True)
class CustomTeacher:
    """A user's class, and the weights that were named for it."""

    kind: type[Teacher]
    name: str
    where: str | None  # An absolute path or a Hub id.

    @classmethod
    def find(cls, reference: str, weights: Where) -> "CustomTeacher":
        kind = _import_class(reference)
        name = getattr(kind, "name", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", kind.__name__).lower())
        parameter = _signature(kind).parameters.get("weights")
        if name not in weights:
            if parameter and parameter.default is parameter.empty:
                raise EvoSceneError(f"The teacher {reference} needs weights. Pass --weights {name}=WHERE.")
            return cls(kind, name, None)
        if parameter is None:
            raise EvoSceneError(
                f"The teacher {reference} takes no weights. "
                f"Give its __init__ a parameter called `weights`, or leave out --weights {name}=..."
            )
        return cls(kind, name, str(local_path(name, weights[name]) or weights[name]))

    def create(self) -> Teacher:
        arguments = {} if self.where is None else {"weights": self.where}
        try:
            _signature(self.kind).bind(**arguments)
        except TypeError as error:
            raise EvoSceneError(
                f"The teacher {self.name} cannot be created: {error}. Give every parameter but `weights` a default."
            ) from error
        # Every worker creates its own copy. A layer that keeps its initial values must be the same in all of them.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            teacher = self.kind(**arguments)
        if not hasattr(teacher, "_device_marker"):
            raise EvoSceneError(f"The teacher {self.name} is not set up. Start its __init__ with super().__init__().")
        teacher.name = self.name
        self._declared(teacher)
        return teacher

    def outline(self) -> Outline:
        """Creates the teacher only if it leaves a declaration to its `__init__`."""
        return self._declared(self.create() if _undeclared(self.kind) else self.kind)

    def weights_hash(self, teacher: Teacher) -> str:
        """Covers the arrays that the teacher holds, however it came by them, and the files that it was given."""
        digest = hashlib.sha256()
        for name, tensor in _arrays(teacher, "", seen=set()):
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            digest.update(tensor.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        if self.where and (given := Path(self.where)).is_absolute():
            for path in sorted(given.rglob("*")) if given.is_dir() else [given]:
                is_hidden = any(part.startswith(".") for part in path.relative_to(given).parts)
                if path.is_file() and not is_hidden:
                    digest.update(sha256(path).encode())
        return digest.hexdigest()

    def code_hash(self) -> str:
        """Covers the class and its own bases, but not their comments or layout."""
        digest = hashlib.sha256()
        for kind in self.kind.__mro__:
            if issubclass(kind, Teacher) and kind is not Teacher:
                digest.update(ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(kind)))).encode())
        return digest.hexdigest()

    def _declared(self, teacher: Teacher | type[Teacher]) -> Outline:
        if missing := _undeclared(teacher):
            raise EvoSceneError(
                f"The teacher {self.name} does not declare {', '.join(missing)}. Set each in its class, "
                'as in: input_size = 224; grid = (16, 16); width = 384; licence = "MIT".'
            )
        declared = {field: getattr(teacher, field) for field in DECLARATIONS if field != "name"}
        networks = (self.name,) if "weights" in _signature(self.kind).parameters else ()
        try:
            return Outline.model_validate({**declared, "name": self.name, "networks": networks}, strict=True)
        except ValidationError as error:
            raise EvoSceneError(
                f"The teacher {self.name} has a wrong declaration ({explain(error)}). Correct it in its class."
            ) from error


def _signature(kind: type[Teacher]) -> inspect.Signature:
    """Leaves annotations unevaluated: they may use names that are imported only for type checkers."""
    from annotationlib import Format  # Here, so that the built-in teachers still load on Python 3.12.

    return inspect.signature(kind, annotation_format=Format.FORWARDREF)


def _undeclared(teacher: Teacher | type[Teacher]) -> list[str]:
    return [field for field in DECLARATIONS if field != "name" and not hasattr(teacher, field)]


def _arrays(value: object, name: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    """More than a state dict: also arrays and modules kept as plain attributes, or in lists and dicts."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield name, torch.from_numpy(value.copy())
    elif isinstance(value, nn.Module | dict | list | tuple) and id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, nn.Module):
            own = {**dict(value.named_parameters(recurse=False)), **dict(value.named_buffers(recurse=False))}
            plain = {
                key: item for key, item in vars(value).items() if key not in ("_parameters", "_buffers", "_modules")
            }
            value = {**own, **dict(value.named_children()), **plain}
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _arrays(item, f"{name}.{key}", seen)


def _import_class(reference: str) -> type[Teacher]:
    location, _, class_name = reference.rpartition(":")
    try:
        module = _import_file(Path(location)) if location.endswith(".py") else _import_module(location)
    except (ImportError, SyntaxError) as error:
        raise EvoSceneError(
            f"Cannot import the teacher {reference}: {error}. Run from the folder that holds its module, "
            f"or name the file, as in path/to/file.py:{class_name}, and install whatever it imports."
        ) from error
    kind = getattr(module, class_name, None)
    if not (isinstance(kind, type) and issubclass(kind, Teacher)):
        raise EvoSceneError(
            f"{getattr(module, '__file__', None) or location} has no subclass of evoscene_teachers.Teacher called "
            f"{class_name!r}. Check the name after the colon and the class's base."
        )
    if kind.encode is Teacher.encode or kind.forward is not Teacher.forward:
        raise EvoSceneError(
            f"The teacher {reference} must define encode(self, images), and not forward, which checks and scales "
            "the images for it. Put its computation in `encode`."
        )
    return kind


def _import_module(name: str) -> ModuleType:
    if not name or name.startswith("."):
        raise ImportError(f"{name!r} is no module name")
    _search(Path.cwd())  # An installed command, unlike `python`, does not look there by itself.
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    # Named by its path, so that a file called model.py or types.py replaces no other module.
    name = f"evoscene_own_{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ImportError(f"there is no file {path}")
    _search(path.parent)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # Last, so that a user's datasets.py hides no installed package.
    importlib.invalidate_caches()
