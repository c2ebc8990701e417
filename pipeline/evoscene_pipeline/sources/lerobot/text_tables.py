"""Reads the tables under `meta` that give the texts behind a column of numbers.

Every dataset has such a table for its tasks. Some have more: subtasks.parquet may have the index
`subtask_index` and the field `subtask`, and then the data has a `subtask_index` in each row.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow.parquet as pq
from jaxtyping import Float, Shaped

from evoscene_pipeline.sources.media.json_files import as_index, as_number, read_lines
from evoscene_pipeline.sources.recording import BadInput, reading
from evoscene_schemas.format.members import PHRASING_SEPARATOR
from evoscene_schemas.format.robot import words

MAX_TABLE_BYTES = 64 << 20
_OTHER_FILES = ("episodes", "stats", "tasks.")  # How the names of LeRobot's own files start.
_ROW_COUNTERS = ("index", "frame_index")
_SCOPES = ("task_index", "episode_index")  # A table may number its texts anew within each of these.
_USUAL_FIELDS = ("task", "text", "instruction", "description")
_PANDAS_INDEX = "__index_level_0__"  # Where pandas saves an unnamed index, which LeRobot uses for the texts.


@dataclass(frozen=True)
class TextTable:
    """Holds a table whose entries have numbers (`indexes`) and texts (`fields`), both by column."""

    path: Path
    indexes: dict[str, Float[np.ndarray, " entries"]]
    fields: dict[str, Sequence[str]]

    @classmethod
    def from_rows(cls, path: Path, rows: Sequence[Mapping[str, Any]]) -> Self:
        """Sorts the columns of a table into indexes and texts, and drops the others."""
        keys: dict[str, Any] = {}  # Every key that any row has, in order.
        for row in rows:
            keys.update(row)
        indexes = {}
        fields: dict[str, Sequence[str]] = {}
        for key in keys:
            if key in _ROW_COUNTERS:
                continue
            cells = [row.get(key) for row in rows]
            if "index" in words(key) and not key.startswith("__"):
                indexes[key] = np.array([as_number(cell) for cell in cells], float)
                continue
            texts = [_cell_text(cell) for cell in cells]
            if any(texts):
                fields[key] = texts
        return cls(path, indexes, fields)

    @classmethod
    def from_tasks(cls, path: Path, tasks: Mapping[int, Sequence[str]]) -> Self:
        """Makes a table of what `read_tasks` returns."""
        rows = []
        for number, texts in tasks.items():
            for text in texts:
                rows.append({"task_index": number, "task": text})
        return cls.from_rows(path, rows)

    def match_columns(self, data_columns: Collection[str]) -> dict[str, str]:
        """Maps each of the table's indexes to the column of the data that holds its numbers, if there is one.

        The main index, which the texts belong to, comes first.
        """
        # The task_index of the table tasks_high_level is in the column task_index_high_level.
        suffixed_column = "task_index" + self.path.stem.removeprefix("tasks")
        if suffixed_column in data_columns and "task_index" in self.indexes:
            return {"task_index": suffixed_column}
        ranked = sorted(self.indexes, key=self._index_rank)
        return {index: index for index in ranked if index in data_columns}

    def _index_rank(self, index: str) -> tuple[bool, bool, bool]:
        """Sorts first an index that is no scope, then one named after a field, then one named after the file."""
        name = index.removesuffix("_index")
        return index in _SCOPES, name not in self.fields, not self.path.stem.startswith(name)

    def instruction_names(self, main_column: str) -> list[tuple[str, str]]:
        """Lists each name that `--instruction` can take, with the field that it selects.

        For the column `subtask_index`, the main field is called `subtask_index` or `subtask`, and
        any other field `subtask.<field>`.
        """
        if main_column.endswith("_index") and main_column not in _SCOPES:
            short_name = main_column.removesuffix("_index")
        else:
            short_name = self.path.stem
        main_field = self._main_field(short_name)
        names = []
        for field in self.fields:
            if field != main_field:
                names.append((f"{short_name}.{field}", field))
                continue
            for name in dict.fromkeys([main_column, short_name]):
                if name not in _SCOPES and name != "task":
                    names.append((name, field))
        return names

    def _main_field(self, short_name: str) -> str | None:
        """Returns None where it is unclear, so that the user has to name the field."""
        for field in (short_name, _PANDAS_INDEX):
            if field in self.fields:
                return field
        usual_fields = [field for field in _USUAL_FIELDS if field in self.fields]
        candidates = usual_fields or list(self.fields)
        return candidates[0] if len(candidates) == 1 else None

    def look_up(self, field: str, numbers: Mapping[str, Shaped[np.ndarray, " rows"]]) -> list[str]:
        """Returns the text for each row of an episode, or "" where there is none.

        `numbers` has each row's value of each index, with the main index first.
        """
        columns = [np.nan_to_num(values, nan=-1).tolist() for values in numbers.values()]
        rows = list(zip(*columns, strict=True))
        texts = {}
        for row in dict.fromkeys(rows):
            texts[row] = self._find_text(field, dict(zip(numbers, row, strict=True)))
        return [texts[row] for row in rows]

    def _find_text(self, field: str, numbers: dict[str, float]) -> str:
        matches = [self.indexes[index] == number for index, number in numbers.items()]
        entries = np.flatnonzero(np.all(matches, axis=0)).tolist()
        texts = list(dict.fromkeys(self.fields[field][entry] for entry in entries))
        if len(texts) == 1:
            return texts[0]
        described = " with ".join(f"{index} {number:g}" for index, number in numbers.items())
        if texts:
            raise BadInput(f"{self.path} gives {described} several texts. Number them apart: {texts}")
        main_index = next(iter(numbers))
        if main_index not in _SCOPES and matches[0].any():
            raise BadInput(f"{self.path} has no text for {described}, only for other combinations. Add it")
        return ""


def _cell_text(cell: object) -> str:
    """A list of strings is the wordings of one text."""
    wordings = cell if isinstance(cell, list) else [cell]
    return PHRASING_SEPARATOR.join(text for text in wordings if isinstance(text, str))


def read_text_tables(folder: Path) -> tuple[TextTable, ...]:
    """Reads every table of texts in the `meta` folder but the tasks. Any other file is passed over."""
    paths = [*folder.glob("[!.]*.parquet"), *folder.glob("[!.]*.jsonl")]
    tables = []
    for path in sorted(paths):
        try:
            table = _read_text_table(path)
        except BadInput:
            continue
        if table is not None and table.indexes and table.fields:
            tables.append(table)
    return tuple(tables)


def _read_text_table(path: Path) -> TextTable | None:
    with reading(path):
        if path.name.startswith(_OTHER_FILES) or path.stat().st_size > MAX_TABLE_BYTES:
            return None
        if path.suffix == ".parquet":
            return TextTable.from_rows(path, pq.ParquetFile(path).read().to_pylist())
        return TextTable.from_rows(path, read_lines(path, dict))


def read_tasks(path: Path) -> dict[int, list[str]]:
    """Reads tasks.jsonl or tasks.parquet, and returns the distinct texts of each task_index."""
    if not path.exists():
        return {}
    if path.suffix == ".parquet":
        entries = _read_parquet_tasks(path)
    else:
        entries = read_lines(path, lambda line: (as_index(line["task_index"]), _task_text(line["task"])))
    tasks: dict[int, list[str]] = {}
    for number, text in dict.fromkeys(entries):
        tasks.setdefault(number, []).append(text)
    return tasks


def _read_parquet_tasks(path: Path) -> list[tuple[int, str]]:
    with reading(path):
        columns = pq.ParquetFile(path).read().to_pydict()
        text_key = "task"
        if text_key not in columns and _PANDAS_INDEX in columns:
            text_key = _PANDAS_INDEX
        texts = columns[text_key]
        entries = []
        for number, text in zip(columns["task_index"], texts, strict=True):
            entries.append((as_index(number), _task_text(text)))
        return entries


def _task_text(task: object) -> str:
    if task is None:
        return ""
    if not isinstance(task, str):
        raise TypeError(f"the task {task!r} is not text")
    return task.rstrip("\0")  # The padding of a fixed-width string.
