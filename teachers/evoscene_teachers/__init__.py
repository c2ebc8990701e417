"""Teachers are frozen networks that turn camera images into token features.

Start with `teacher.py`, which says what a teacher is, and `catalogue.py`, which loads one by name.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evoscene_teachers.catalogue import Description, describe, load, outline
    from evoscene_teachers.speed import Speed
    from evoscene_teachers.teacher import Outline, Teacher

__all__ = ["Description", "Outline", "Speed", "Teacher", "describe", "load", "outline"]

_MODULE_OF_EXPORT = {
    "Description": "catalogue",
    "Outline": "teacher",
    "Speed": "speed",
    "Teacher": "teacher",
    "describe": "catalogue",
    "load": "catalogue",
    "outline": "catalogue",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that `--help` can list the built-in teachers without importing torch.
    if name not in _MODULE_OF_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{_MODULE_OF_EXPORT[name]}")
    return getattr(module, name)
