"""Reads a LeRobot episode's annotations: the texts behind columns of indices, and texts with a time."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from evoscene_pipeline.sources.lerobot.meta import Meta
from evoscene_pipeline.sources.lerobot.text_tables import TextTable
from evoscene_pipeline.sources.media.json_files import as_number
from evoscene_pipeline.sources.recording import BadInput
from evoscene_schemas.format.members import PHRASING_SEPARATOR

TIMED_COLUMN = "language_persistent"

Texts = dict[str, Sequence[str]]  # A text for each row, by the name that `--instruction` takes.
Faults = dict[str, str]  # Why a text cannot be used, by the same names.


class _Lookup(NamedTuple):
    """Says where to look one text up."""

    name: str
    table: TextTable
    field: str
    columns: dict[str, str]  # The column of the data for each of the table's indexes.


class _TimedText(NamedTuple):
    start: float  # In seconds.
    text: str


def read_annotations(
    meta: Meta, table: pa.Table, signals: dict[str, np.ndarray], seconds: Float[np.ndarray, " rows"]
) -> tuple[Texts, Faults]:
    """Returns an episode's sound annotations, and the fault of each of the others.

    A fault does not refuse the episode, because it matters only if that text is chosen as the instruction.
    """
    timed_texts, timed_faults = _read_timed_texts(table, seconds)
    indexed_texts, indexed_faults = _read_indexed_texts(meta, signals)
    texts = timed_texts | indexed_texts
    faults = timed_faults | indexed_faults
    sound_texts = {name: column for name, column in texts.items() if name not in faults}
    return sound_texts, faults


def _read_indexed_texts(meta: Meta, signals: dict[str, np.ndarray]) -> tuple[Texts, Faults]:
    scalars = {key: values[:, 0] for key, values in signals.items() if values.shape[1] == 1}
    texts: Texts = {}
    faults: Faults = {}
    origins: dict[str, Path] = {}
    for lookup in _list_lookups(meta, scalars):
        name = lookup.name
        numbers = {index: scalars[key] for index, key in lookup.columns.items()}
        try:
            column = lookup.table.look_up(lookup.field, numbers)
        except BadInput as problem:
            faults[name] = str(problem)
            continue
        if not any(column):
            continue
        if name not in texts:
            texts[name] = column
            origins[name] = lookup.table.path
        elif texts[name] != column:
            faults[name] = f"{origins[name]} and {lookup.table.path} give other texts for {name}. Remove one"
    return texts, faults


def _list_lookups(meta: Meta, data_columns: Collection[str]) -> list[_Lookup]:
    lookups = []
    columns_with_table = set()
    for table in meta.text_tables:
        columns = table.match_columns(data_columns)
        if not columns:
            continue
        main_column = next(iter(columns.values()))
        columns_with_table.add(main_column)
        for name, field in table.instruction_names(main_column):
            lookups.append(_Lookup(name, table, field, columns))

    # Annotations with no table of their own point into the table of tasks.
    for key in data_columns:
        is_annotation = key.startswith("annotation.") or key.endswith("_task_index")
        if is_annotation and key not in columns_with_table:
            for field in meta.task_table.fields:
                lookups.append(_Lookup(key, meta.task_table, field, {"task_index": key}))
    return lookups


def _read_timed_texts(table: pa.Table, seconds: Float[np.ndarray, " rows"]) -> tuple[Texts, Faults]:
    """Makes a column of each style of timed annotation, such as "subtask"."""
    by_style = defaultdict(list)
    faults: Faults = {}
    for entry in _timed_entries(table):
        match entry:
            case {"style": str(style), "content": str(content)} if style and content:
                try:
                    start = as_number(entry.get("timestamp")) or 0
                except ValueError as error:
                    faults[style] = f"a timestamp of {style} in {TIMED_COLUMN} is faulty: {error}. Give it in seconds"
                else:
                    by_style[style].append(_TimedText(start, content))

    texts: Texts = {}
    for style, annotations in by_style.items():
        annotations.sort(key=lambda annotation: annotation.start)
        if style == "task_aug":  # These are wordings of the whole task.
            wordings = PHRASING_SEPARATOR.join(annotation.text for annotation in annotations)
            texts[style] = [wordings] * len(seconds)
        else:
            texts[style] = _text_at_each_time(annotations, seconds)
    return texts, faults


def _timed_entries(table: pa.Table) -> list[Any]:
    if TIMED_COLUMN not in table.column_names:
        return []
    entries = table[TIMED_COLUMN][0].as_py()  # Every row repeats the whole list.
    return entries if isinstance(entries, list) else []


def _text_at_each_time(annotations: Sequence[_TimedText], seconds: Float[np.ndarray, " rows"]) -> list[str]:
    """Each annotation holds until the next one starts. Rows before the first get no text."""
    starts = np.array([annotation.start for annotation in annotations], np.float32)
    started_counts = starts.searchsorted(seconds.astype(np.float32), side="right")
    return [annotations[count - 1].text if count else "" for count in started_counts]
