"""Imports a user's own code, such as a teacher or an environment."""

import hashlib
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from evoscene_schemas.errors import EvoSceneError


def import_location(reference: str, what: str) -> ModuleType:
    """Imports the part before the colon of `module:name` or `path/to/file.py:name`. `what` names it in an error."""
    location, _, name = reference.rpartition(":")
    try:
        if location.endswith(".py"):
            return _import_file(Path(location))
        return _import_module(location)
    except (ImportError, SyntaxError) as error:
        raise EvoSceneError(
            f"Cannot import the {what} {reference}: {error}. Run from the folder that holds its module, "
            f"or name the file, as in path/to/file.py:{name}, and install whatever it imports."
        ) from error


def _import_module(name: str) -> ModuleType:
    if not name or name.startswith("."):
        raise ImportError(f"{name!r} is no module name")
    # An installed command, unlike `python`, does not look in the current folder by itself.
    _add_to_import_path(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    # Named by its path, so that a file called model.py or types.py replaces no other module.
    path_hash = hashlib.sha256(bytes(path)).hexdigest()[:16]
    name = f"evoscene_own_{path_hash}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ImportError(f"there is no file {path}")
    _add_to_import_path(path.parent)
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def _add_to_import_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # Last, so that a user's datasets.py hides no installed package.
    importlib.invalidate_caches()
