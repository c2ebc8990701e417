"""Reads an episode's part of LeRobot's Parquet files, as numbers and texts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from jaxtyping import Int, Shaped

from evoscene_pipeline.sources.lerobot.meta import Meta
from evoscene_pipeline.sources.lerobot.spans import Span
from evoscene_pipeline.sources.recording import MAX_FRAMES, MAX_SIGNAL_WIDTH, BadInput, check_length, reading
from evoscene_schemas.format.members import PHRASING_SEPARATOR

MAX_ROWS_IN_SHARED_FILE = 100 * MAX_FRAMES
_LIST_ARRAYS = pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())


@dataclass
class Columns:
    """Holds an episode's columns, apart from its images."""

    table: pa.Table
    cameras: frozenset[str]  # Those that have a column in the file.
    numbers: dict[str, np.ndarray] = field(default_factory=dict)  # Each [rows, ...], in its stored shape.
    texts: dict[str, Sequence[str]] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)  # Why each other column gives no numbers.


class _DataFile(NamedTuple):
    table: pa.Table  # Without the two kinds of column below.
    cameras: frozenset[str]
    wide_columns: list[str]


def read_columns(meta: Meta, spans: Sequence[Span]) -> Columns:
    """Reads an episode's rows, and puts them in the order in which they were recorded."""
    cameras = frozenset(meta.cameras)
    max_rows = MAX_ROWS_IN_SHARED_FILE if meta.shares_files else MAX_FRAMES
    parts = []
    for span in spans:
        with reading(span.path):
            file = _read_file_cached(span.path, cameras, max_rows, span.path.stat().st_ctime_ns)
            parts.append(file.table[span.start : span.stop])
    path = spans[0].path
    with reading(path):
        table = pa.concat_tables(parts, promote_options="permissive")
    check_length(path, len(table))

    order = _recorded_order(table, spans)
    if (np.diff(order) < 0).any():
        # Images in the file are read later, in their stored order, so they would not follow their rows.
        if any(meta.features[key].dtype != "video" for key in file.cameras):
            raise BadInput(f"{path} has its rows out of order. Sort them by frame_index")
        table = table.take(order)

    columns = Columns(table, file.cameras)
    for key in file.wide_columns:
        columns.faults[key] = f"has over {MAX_SIGNAL_WIDTH:,} values a row"
    for key, chunks in zip(table.column_names, table.columns, strict=True):
        _add_column(columns, key, chunks.combine_chunks())
    return columns


@lru_cache(maxsize=2)  # Many episodes can share one file.
def _read_file_cached(path: Path, cameras: frozenset[str], max_rows: int, _changed_at: int) -> _DataFile:
    """Reads a whole file, but for its cameras and the columns that are too wide for a signal."""
    with pq.ParquetFile(path) as file:
        row_count = file.metadata.num_rows
        if row_count > max_rows:
            raise BadInput(f"{path} has {row_count:,} rows, and the limit is {max_rows:,}")
        names = file.schema_arrow.names
        keys = [key for key in names if key not in cameras and not key.startswith("__index_level")]
        narrow_columns = []
        wide_columns = []
        for key, value_count in _count_values(file.metadata, keys).items():
            if value_count <= MAX_SIGNAL_WIDTH * row_count:
                narrow_columns.append(key)
            else:
                wide_columns.append(key)
        table = file.read(narrow_columns, use_threads=False)
        # Arrow takes a name to mean every column that starts with it and a dot, so the table may hold more.
        return _DataFile(table.select(narrow_columns), cameras.intersection(names), wide_columns)


def _count_values(metadata: pq.FileMetaData, keys: Sequence[str]) -> dict[str, int]:
    """Counts the values in each of these columns, without reading them."""
    counts = dict.fromkeys(keys, 0)
    for group_number in range(metadata.num_row_groups):
        group = metadata.row_group(group_number)
        for column_number in range(group.num_columns):
            chunk = group.column(column_number)
            key = chunk.path_in_schema.partition(".list.")[0]
            if key in counts:
                counts[key] += chunk.num_values
    return counts


def _recorded_order(table: pa.Table, spans: Sequence[Span]) -> Int[np.ndarray, " rows"]:
    """Orders the rows by frame_index, or failing that by timestamp. Refuses rows that repeat."""
    path = spans[0].path
    length = len(table)
    frame_indices = _scalar_column(table, "frame_index")
    timestamps = _scalar_column(table, "timestamp")
    distinct_count = 0 if frame_indices is None else len(np.unique(frame_indices))
    is_numbered = distinct_count == length

    is_in_several_files = len({span.path for span in spans}) > 1
    if is_in_several_files and not is_numbered:
        raise BadInput(f"{path} and {spans[-1].path} both hold this episode's rows. Remove the stale copy")
    if 1 < distinct_count < length:  # One value throughout only means that the column was never filled in.
        raise BadInput(
            f"{path} gives this episode {length} rows with only {distinct_count} values of frame_index. Remove "
            "the rows that repeat, or give each recording its own episode_index"
        )

    order = np.arange(length)
    if frame_indices is not None and is_numbered:
        order = frame_indices.argsort()
    if timestamps is None:
        return order
    time_runs_back = (np.diff(timestamps[order]) < 0).any()
    if not time_runs_back or not _is_regular_clock(timestamps):
        return order
    if is_numbered:
        raise BadInput(f"{path} has frame_index and timestamp in different orders. Correct one")
    return timestamps.argsort()


def _is_regular_clock(timestamps: Shaped[np.ndarray, " rows"]) -> bool:
    """Tells a sound clock in shuffled rows from a clock with a glitch: once sorted, it takes whole steps."""
    steps = np.diff(np.sort(timestamps))
    shortest = steps.min()
    if shortest > 0:
        whole_steps = np.rint(steps / shortest) * shortest
        return bool(np.allclose(steps, whole_steps, rtol=0.01))
    return False


def _scalar_column(table: pa.Table, key: str) -> Shaped[np.ndarray, " rows"] | None:
    """Returns None unless the column exists and has one number in each row."""
    if key not in table.column_names:
        return None
    values = nested_numbers(table[key].combine_chunks())
    if values is None or values.size != len(table):
        return None
    return values.ravel()


def _add_column(columns: Columns, key: str, column: pa.Array) -> None:
    numbers = _as_numbers(column)
    if numbers is not None:
        columns.numbers[key] = numbers
        return
    texts = _as_texts(column)
    if texts is None:
        columns.faults[key] = "does not have the same count of numbers in every row"
    else:
        columns.texts[key] = texts
        columns.faults[key] = "holds text, and not numbers"


def nested_numbers(column: pa.Array) -> Shaped[np.ndarray, "rows ..."] | None:
    """Converts a column of numbers, or of nested lists of them, to an array.

    Returns None unless every row holds numbers in one shape. A single null number becomes NaN.
    """
    shape = [len(column)]
    values = _without_extension(column)
    while isinstance(values, _LIST_ARRAYS):
        lengths = pc.list_value_length(values).unique()
        if values.null_count or len(lengths) != 1:
            return None
        shape.append(lengths[0].as_py())
        values = _without_extension(values.flatten())
    if pa.types.is_boolean(values.type):
        values = values.cast(pa.uint8())
    is_numeric = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
    if len(values) == 0 or not is_numeric:
        return None
    return values.to_numpy(zero_copy_only=False).reshape(shape)


def _without_extension(array: pa.Array) -> pa.Array:
    """Unwraps an extension type, such as a tensor, to the plain lists in which it is stored."""
    return getattr(array, "storage", array)


def _as_numbers(column: pa.Array) -> Shaped[np.ndarray, "rows ..."] | None:
    """Like `nested_numbers`, but it also reads structs, and turns a null row into a row of NaN."""
    if isinstance(column, pa.DictionaryArray):
        column = column.dictionary_decode()
    if isinstance(column, pa.StructArray):
        return _join_struct_fields(column)
    if isinstance(column, _LIST_ARRAYS) and len(column) > 1 and column[-1].as_py() == []:
        # An empty list is another way to leave the last row empty.
        column = pa.concat_arrays([column[:-1], pa.nulls(1, column.type)])
    if not column.null_count:
        return nested_numbers(column)

    present = nested_numbers(column.drop_null())
    if present is None:
        return None
    dtype = present.dtype if present.dtype.kind == "f" else np.float64
    filled = np.full((len(column), *present.shape[1:]), np.nan, dtype)
    is_present = column.is_valid().to_numpy(zero_copy_only=False)
    filled[is_present] = present
    return filled


def _join_struct_fields(column: pa.StructArray) -> Shaped[np.ndarray, "rows width"] | None:
    parts = []
    for struct_field in column.flatten():
        numbers = _as_numbers(struct_field)
        if numbers is None:
            return None
        parts.append(numbers.reshape(len(column), -1))
    return np.concatenate(parts, axis=1) if parts else None


def _as_texts(column: pa.Array) -> list[str] | None:
    """Returns None unless the column holds text. A list of strings in a row is the wordings of one text."""
    is_list = isinstance(column, _LIST_ARRAYS)
    value_type = column.type
    if is_list or isinstance(column, pa.DictionaryArray):
        value_type = column.type.value_type
    if value_type not in _TEXT_TYPES:
        return None
    try:
        if is_list:
            column = pc.binary_join(column.cast(pa.list_(pa.string())), PHRASING_SEPARATOR)
        return column.cast(pa.string()).fill_null("").to_pylist()
    except pa.ArrowInvalid:  # Bytes that are not UTF-8.
        return None
