"""Tables under `meta` that give the texts behind a column of numbers, such as subtasks.parquet."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow.parquet as pq
from jaxtyping import Float

from evoscene_pipeline.sources.media.json_files import as_number, read_lines
from evoscene_pipeline.sources.recording import BadInput, reading
from evoscene_schemas.format.members import PHRASING_SEPARATOR
from evoscene_schemas.format.robot import words

LARGEST_TEXT_TABLE = 64 << 20
_KNOWN_FILES = ("episodes", "stats", "tasks.")
_ROW_COUNTERS = ("index", "frame_index")
_SCOPES = ("task_index", "episode_index")  # A table may number its texts anew within each of these.
_USUAL_FIELDS = ("task", "text", "instruction", "description")


@dataclass(frozen=True)
class TextTable:
    path: Path
    indexes: dict[str, Float[np.ndarray, " entries"]]  # By the column of the data that holds these numbers.
    fields: dict[str, Sequence[str]]

    @classmethod
    def from_rows(cls, path: Path, rows: Sequence[Mapping[str, Any]]) -> Self:
        indexes, fields = {}, dict[str, Sequence[str]]()
        for key in dict.fromkeys(key for row in rows for key in row if key not in _ROW_COUNTERS):
            cells = [row.get(key) for row in rows]
            if "index" in words(key) and not key.startswith("__"):
                indexes[key] = np.array([as_number(cell) for cell in cells], float)
            elif any(texts := list(map(_text, cells))):
                fields[key] = texts
        return cls(path, indexes, fields)

    def columns(self, present: Collection[str]) -> dict[str, str]:
        """For each index that the data has, its column there. The one that the texts belong to comes first."""
        own = f"task_index{self.path.stem.removeprefix('tasks')}"  # tasks_high_level has task_index_high_level.
        if own in present and "task_index" in self.indexes:
            return {"task_index": own}

        def rank(key: str) -> tuple[bool, bool, bool]:
            name = key.removesuffix("_index")
            return key in _SCOPES, name not in self.fields, not self.path.stem.startswith(name)

        return {key: key for key in sorted(self.indexes, key=rank) if key in present}

    def named_fields(self, column: str) -> Iterator[tuple[str, str]]:
        """Each name that `--instruction` can take, with its field. Where the main field is unclear, none is taken."""
        short = column.removesuffix("_index") if column.endswith("_index") and column not in _SCOPES else self.path.stem
        own = [field for field in (short, "__index_level_0__") if field in self.fields][:1]
        candidates = own or [field for field in _USUAL_FIELDS if field in self.fields] or list(self.fields)
        for field in self.fields:
            if [field] != candidates:
                yield f"{short}.{field}", field
            else:
                yield from ((name, field) for name in dict.fromkeys([column, short]) if name not in (*_SCOPES, "task"))

    def look_up(self, field: str, numbers: Mapping[str, np.ndarray]) -> list[str]:
        """The text for each row's numbers, which come in the order of `columns`. It is blank where there is none."""
        rows = list(zip(*(np.nan_to_num(values, nan=-1).tolist() for values in numbers.values()), strict=True))
        found = {}
        for row in dict.fromkeys(rows):
            matches = [self.indexes[key] == number for key, number in zip(numbers, row, strict=True)]
            entries = np.flatnonzero(np.all(matches, axis=0)).tolist()
            texts = list(dict.fromkeys(self.fields[field][entry] for entry in entries))
            place = " with ".join(f"{key} {number:g}" for key, number in zip(numbers, row, strict=True))
            if len(texts) > 1:
                raise BadInput(f"{self.path} gives {place} several texts. Number them apart: {texts}")
            if not texts and matches[0].any() and next(iter(numbers)) not in _SCOPES:
                raise BadInput(f"{self.path} has no text for {place}, only for other combinations. Add it")
            found[row] = texts[0] if texts else ""
        return [found[row] for row in rows]


def read_text_tables(folder: Path) -> Iterator[TextTable]:
    """A file that is no such table is passed over."""
    for path in sorted([*folder.glob("[!.]*.parquet"), *folder.glob("[!.]*.jsonl")]):
        with suppress(BadInput), reading(path):
            if path.name.startswith(_KNOWN_FILES) or path.stat().st_size > LARGEST_TEXT_TABLE:
                continue
            rows = pq.ParquetFile(path).read().to_pylist() if path.suffix == ".parquet" else read_lines(path, dict)
            if (table := TextTable.from_rows(path, rows)).indexes and table.fields:
                yield table


def _text(cell: object) -> str:
    """A list of strings is the wordings of one text."""
    parts = cell if isinstance(cell, list) else [cell]
    return PHRASING_SEPARATOR.join(part for part in parts if isinstance(part, str))
