"""JSON and JSON Lines metadata, as editors and other systems save it."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from evoscene_pipeline.sources.recording import BadInput, reading, unreadable


def read_json(path: Path) -> Any:
    return _parse(path, _text(path), first_line=1)


def read_lines[T](path: Path, take: Callable[[Any], T]) -> list[T]:
    """`take` picks what is needed from each line's object."""
    taken = []
    # Not `splitlines`, which also splits at characters that JSON allows inside a string.
    for number, line in enumerate(_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        try:
            taken.append(take(_parse(path, line, number)))
        except (KeyError, TypeError, ValueError) as error:
            raise BadInput(f"{path}, line {number}: a field is missing or has the wrong type ({error})") from None
    return taken


def as_number(cell: Any) -> float | None:
    """Writers also save a number as a string or in a list of one, and a missing one as NaN."""
    if isinstance(cell, list) and len(cell) == 1:
        (cell,) = cell
    try:
        number = math.nan if cell is None else float(cell)
    except (TypeError, ValueError):
        raise ValueError(f"{cell!r} is not a number") from None
    return number if math.isfinite(number) else None


def as_index(cell: Any) -> int:
    number = as_number(cell)
    if number is None or not number.is_integer():
        raise ValueError(f"{cell!r} is not a whole number")
    return int(number)


def _text(path: Path) -> str:
    with reading(path):
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise BadInput(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8") from None


def _parse(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        cause = f"{path}, line {line}: this is not valid JSON ({error.msg}, column {error.colno})"
        raise unreadable(path, cause) from None
