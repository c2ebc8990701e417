"""Reads JSON and JSON Lines metadata, in the various ways that editors and other systems save it."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from evoscene_pipeline.sources.recording import BadInput, reading, unreadable


def read_json(path: Path) -> Any:
    """Reads a JSON file, and names the line of any mistake in it."""
    return _parse(path, _read_text(path), first_line=1)


def read_lines[T](path: Path, convert: Callable[[Any], T]) -> list[T]:
    """Reads a JSON Lines file, and passes the object on each line through `convert`."""
    # Not `splitlines`, which also splits at characters that JSON allows inside a string.
    lines = _read_text(path).split("\n")
    records = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            parsed = _parse(path, line, first_line=number)
            records.append(convert(parsed))
        except (KeyError, TypeError, ValueError) as error:
            raise BadInput(f"{path}, line {number}: a field is missing or has the wrong type ({error})") from None
    return records


def as_number(cell: Any) -> float | None:
    """Converts a cell of metadata to a number, or to None if it is missing.

    Writers also save a number as a string or in a list of one, and a missing number as NaN.
    Anything else raises `ValueError`.
    """
    if isinstance(cell, list) and len(cell) == 1:
        cell = cell[0]
    if cell is None:
        return None
    try:
        number = float(cell)
    except (TypeError, ValueError):
        raise ValueError(f"{cell!r} is not a number") from None
    return number if math.isfinite(number) else None


def as_index(cell: Any) -> int:
    """Converts a cell of metadata to a whole number, or raises `ValueError`."""
    number = as_number(cell)
    if number is None or not number.is_integer():
        raise ValueError(f"{cell!r} is not a whole number")
    return int(number)


def _read_text(path: Path) -> str:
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
