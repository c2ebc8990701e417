"""An episode's part of LeRobot's Parquet files, as numbers and texts."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from evoscene_pipeline.sources.lerobot.layout import Span
from evoscene_pipeline.sources.lerobot.meta import Meta
from evoscene_pipeline.sources.recording import MAX_FRAMES, MAX_SIGNAL_WIDTH, BadInput, check_length, reading
from evoscene_schemas.format.members import PHRASING_SEPARATOR

MAX_ROWS_IN_FILE = 100 * MAX_FRAMES
_CLOCKS = ("frame_index", "timestamp")
_LISTS = pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray


@dataclass
class Columns:
    table: pa.Table  # Without its cameras.
    cameras: frozenset[str]  # Those that have a column.
    numbers: dict[str, np.ndarray] = field(
        default_factory=dict
    )  # Each [rows, ...], in the shape that it was stored in.
    texts: dict[str, Sequence[str]] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)  # Why each other column gives no numbers.


def read_columns(meta: Meta, spans: Sequence[Span]) -> Columns:
    """With the rows in the order in which they were recorded."""
    parts, cameras = [], frozenset(key for key, feature in meta.features.items() if feature.is_camera)
    for span in spans:
        with reading(span.path):
            limit = MAX_ROWS_IN_FILE if meta.shares_files else MAX_FRAMES
            table, present, wide = _read_table(span.path, cameras, limit, span.path.stat().st_ctime_ns)
            parts.append(table[span.start : span.stop])
    with reading(spans[0].path):
        table = pa.concat_tables(parts, promote_options="permissive")
    check_length(spans[0].path, len(table))
    if (order := _recorded_order(table, spans)) is not None:
        if any(meta.features[key].dtype != "video" for key in present):
            raise BadInput(f"{spans[0].path} has its rows out of order. Sort them by frame_index")
        table = table.take(order)

    columns = Columns(table, present, faults=dict.fromkeys(wide, f"has over {MAX_SIGNAL_WIDTH:,} values a row"))
    for key, chunks in zip(table.column_names, table.columns, strict=True):
        column = chunks.combine_chunks()
        if (numbers := _numbers(column)) is not None:
            columns.numbers[key] = numbers
        elif (texts := _texts(column)) is not None:
            columns.texts[key], columns.faults[key] = texts, "holds text, and not numbers"
        else:
            columns.faults[key] = "does not have the same count of numbers in every row"
    return columns


def nested_numbers(column: pa.Array) -> np.ndarray | None:
    """As [rows, ...], or None unless every row holds numbers in one shape. A single null number becomes NaN."""
    values, shape = column, [len(column)]
    while isinstance(values := getattr(values, "storage", values), _LISTS):
        lengths = pc.list_value_length(values).unique()
        if values.null_count or len(lengths) != 1:
            return None
        shape.append(lengths[0].as_py())
        values = values.flatten()
    if pa.types.is_boolean(values.type):
        values = values.cast(pa.uint8())
    if not len(values) or not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
        return None
    return values.to_numpy(zero_copy_only=False).reshape(shape)


def _numbers(column: pa.Array) -> np.ndarray | None:
    """A null row becomes a row of NaN, and a struct's fields are joined in order."""
    if isinstance(column, pa.DictionaryArray):
        column = column.dictionary_decode()
    if isinstance(column, pa.StructArray):
        fields = [_numbers(part) for part in column.flatten()]
        parts = [part.reshape(len(column), -1) for part in fields if part is not None]
        return np.concatenate(parts, axis=1) if parts and len(parts) == len(fields) else None
    if isinstance(column, _LISTS) and len(column) > 1 and column[-1].as_py() == []:
        column = pa.concat_arrays([column[:-1], pa.nulls(1, column.type)])  # Another way to leave it empty.
    if not column.null_count:
        return nested_numbers(column)
    if (given := nested_numbers(column.drop_null())) is None:
        return None
    filled = np.full((len(column), *given.shape[1:]), np.nan, given.dtype if given.dtype.kind == "f" else np.float64)
    filled[column.is_valid().to_numpy(zero_copy_only=False)] = given
    return filled


def _texts(column: pa.Array) -> list[str] | None:
    """A list of strings in a row is the wordings of one text."""
    is_list = isinstance(column, _LISTS)
    kind = column.type.value_type if is_list or isinstance(column, pa.DictionaryArray) else column.type
    if kind in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()):
        with suppress(pa.ArrowInvalid):  # Bytes that are not UTF-8.
            if is_list:
                column = pc.binary_join(column.cast(pa.list_(pa.string())), PHRASING_SEPARATOR)
            return column.cast(pa.string()).fill_null("").to_pylist()
    return None


def _recorded_order(table: pa.Table, spans: Sequence[Span]) -> np.ndarray | None:
    """None if the rows are in it already."""
    counters = (nested_numbers(table[key].combine_chunks()) if key in table.column_names else None for key in _CLOCKS)
    frames, times = (None if values is None or values.size != len(table) else values.ravel() for values in counters)
    distinct = 0 if frames is None else len(np.unique(frames))
    if len({span.path for span in spans}) > 1 and distinct < len(table):
        raise BadInput(f"{spans[0].path} and {spans[-1].path} both hold this episode's rows. Remove the stale copy")
    if 1 < distinct < len(table):
        raise BadInput(
            f"{spans[0].path} gives this episode {len(table)} rows with only {distinct} values of frame_index. Remove "
            "the rows that repeat, or give each recording its own episode_index"
        )
    order = np.arange(len(table)) if frames is None or distinct < len(table) else frames.argsort()
    if times is not None and (np.diff(times[order]) < 0).any():
        steps = np.diff(np.sort(times))
        if steps.min() > 0 and np.allclose(steps, np.rint(steps / steps.min()) * steps.min(), rtol=0.01):
            if distinct == len(table):
                raise BadInput(f"{spans[0].path} has frame_index and timestamp in different orders. Correct one")
            order = times.argsort()  # A sound clock, and no glitch in one.
    return order if (np.diff(order) < 0).any() else None


@lru_cache(maxsize=2)  # Many episodes can share one file.
def _read_table(
    path: Path, cameras: frozenset[str], limit: int, _changed: int
) -> tuple[pa.Table, frozenset[str], list[str]]:
    """The table, the cameras that have a column, and the columns that are too wide to read."""
    with pq.ParquetFile(path) as file:
        if file.metadata.num_rows > limit:
            raise BadInput(f"{path} has {file.metadata.num_rows:,} rows, and the limit is {limit:,}")
        names = file.schema_arrow.names
        values = {key: 0 for key in names if key not in cameras and not key.startswith("__index_level")}
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            for chunk in map(group.column, range(group.num_columns)):
                if (key := chunk.path_in_schema.partition(".list.")[0]) in values:
                    values[key] += chunk.num_values
        narrow = [key for key, count in values.items() if count <= MAX_SIGNAL_WIDTH * file.metadata.num_rows]
        # Arrow takes a name to mean every column that starts with it and a dot, so the table may hold more.
        table = file.read(narrow, use_threads=False).select(narrow)
        return table, cameras.intersection(names), [key for key in values if key not in narrow]
