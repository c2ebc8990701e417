"""Opens one LeRobot episode."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from evoscene_pipeline.sources.lerobot import galaxea
from evoscene_pipeline.sources.lerobot.layout import Location
from evoscene_pipeline.sources.lerobot.meta import Feature, Meta
from evoscene_pipeline.sources.lerobot.tracks import ParquetImages, Video
from evoscene_pipeline.sources.names import camera_words
from evoscene_pipeline.sources.recording import (
    MAX_FRAMES,
    MAX_SIGNAL_WIDTH,
    BadInput,
    Recording,
    Track,
    check_length,
    dimensions,
    numbered,
    reading,
    task_from_name,
)
from evoscene_schemas.rows import Rows

MAX_ROWS_IN_FILE = 100 * MAX_FRAMES
_UNDECLARED = Feature("", (), {}, is_depth=False)


def open_episode(meta: Meta, location: Location) -> Recording:
    path = location.spans[0].path
    table, image_keys = _rows(meta, location)
    signals, texts = {}, {}
    for key, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            texts[key] = column.fill_null("").to_pylist()
        elif (values := _numbers(column)) is not None:
            signals[key] = values

    names = {key: meta.features.get(key, _UNDECLARED).names for key in signals}
    widths = {key: values.shape[1] for key, values in signals.items()}
    seconds = signals["timestamp"][:, 0] if "timestamp" in signals else np.arange(len(table)) / (meta.fps or 1)
    tracks: dict[str, Track] = {
        key: Video(key, meta.features[key], clip, seconds.astype(np.float64)) for key, clip in location.clips.items()
    }
    for key, feature in meta.features.items():
        if key in image_keys:
            tracks[key] = ParquetImages(key, feature, meta, location.spans)
    cameras = {key: tracks[key] for key in meta.features if key in tracks and not meta.features[key].is_depth}
    absent = [key for key, feature in meta.features.items() if feature.dtype == "image" and key not in image_keys]
    recording = Recording(
        file=path,
        rows=Rows(signals, dict(texts), np.ones(len(table), bool)),
        dimensions={
            key: dimensions(key, names[key] if len(names[key]) == width else numbered(key, width))
            for key, width in widths.items()
        },
        cameras=cameras,
        depths=_aligned(cameras, {key: track for key, track in tracks.items() if key not in cameras}),
        robot=meta.robot,
        fps=meta.fps,
        notes=tuple(f"the camera {key} is declared but not in the rows, and is left out" for key in absent),
    )
    return galaxea.adapt(meta, recording) if galaxea.matches(signals) else _with_task(meta, location, recording)


def _rows(meta: Meta, location: Location) -> tuple[pa.Table, set[str]]:
    """The episode's table without its images, and the names of its image columns."""
    parts, images = [], frozenset(key for key, feature in meta.features.items() if feature.dtype == "image")
    for span in location.spans:
        with reading(span.path):
            limit = MAX_ROWS_IN_FILE if meta.shares_files else MAX_FRAMES
            table, present = _read_table(span.path, images, limit, span.path.stat().st_ctime_ns)
            parts.append(table[span.start : span.stop])
    path = location.spans[0].path
    with reading(path):
        table = pa.concat_tables(parts, promote_options="permissive")
    check_length(path, len(table))
    order = _numbers(table["frame_index"]) if "frame_index" in table.column_names else None
    if len(parts) > 1 and (order is None or len(np.unique(order)) < len(order)):
        raise BadInput(f"{path} and {location.spans[1].path} both hold this episode's rows. Remove the stale copy")
    if order is not None and (np.diff(order[:, 0]) < 0).any() and len(np.unique(order)) == len(order):
        if present:
            raise BadInput(f"{path} has its rows out of order. Sort them by frame_index")
        table = table.take(order[:, 0].argsort())
    return table, present


@lru_cache(maxsize=2)  # Many episodes can share one file.
def _read_table(path: Path, images: frozenset[str], limit: int, _changed: int) -> tuple[pa.Table, set[str]]:
    with pq.ParquetFile(path) as file:
        if file.metadata.num_rows > limit:
            raise BadInput(f"{path} has {file.metadata.num_rows:,} rows, and the limit is {limit:,}")
        keys = [key for key in file.schema_arrow.names if key not in images and not key.startswith("__index_level")]
        values = dict.fromkeys(keys, 0)
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            for chunk in map(group.column, range(group.num_columns)):
                key = chunk.path_in_schema.partition(".list.")[0]
                values[key] = values.get(key, 0) + chunk.num_values
        narrow = [key for key in keys if values[key] <= MAX_SIGNAL_WIDTH * file.metadata.num_rows]
        # Arrow takes a name to mean every column that starts with it and a dot, so the table may hold more.
        return file.read(narrow, use_threads=False).select(narrow), set(images) & set(file.schema_arrow.names)


def _numbers(column: pa.ChunkedArray) -> np.ndarray | None:
    """As [rows, width], or None unless every row holds the same count of numbers. A null becomes NaN."""
    values = column.combine_chunks()
    while True:
        if isinstance(values, pa.ExtensionArray):
            values = values.storage
        if not isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
            break
        if values.null_count or len(pc.list_value_length(values).unique()) != 1:
            return None
        values = values.flatten()
    if pa.types.is_boolean(values.type):
        values = values.cast(pa.uint8())
    if not len(values) or not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
        return None
    return values.to_numpy(zero_copy_only=False).reshape(len(column), -1)


def _aligned(cameras: dict[str, Track], depths: dict[str, Track]) -> dict[str, Track]:
    """Pairs `images.head` with `depth.head` or `images.head_depth`, and a lone camera with a lone depth map."""
    if len(cameras) == len(depths) == 1:
        return dict(zip(cameras, depths.values(), strict=True))
    by_words = {camera_words(key): track for key, track in depths.items()}
    return {key: by_words[camera_words(key)] for key in cameras if camera_words(key) in by_words}


def _with_task(meta: Meta, location: Location, recording: Recording) -> Recording:
    """The text of each row's `task_index`, which can change within an episode."""
    rows = recording.rows
    if "task_index" in rows.signals and meta.tasks:
        numbers = rows.signals["task_index"][:, 0].tolist()
        unknown = set(numbers) - meta.tasks.keys()
        if unknown and len(location.tasks) != 1:
            raise BadInput(f"{recording.file} has task_index {min(unknown):g}, which the dataset's tasks do not list")
        rows.texts["task"] = [meta.tasks[n] if n in meta.tasks else location.tasks[0] for n in numbers]
    elif "task" not in rows.texts:
        if "task_index" in rows.signals and not location.tasks:
            raise BadInput(f"{meta.root}/meta/tasks.{'parquet' if meta.shares_files else 'jsonl'} is missing or empty")
        rows.texts["task"] = (location.tasks or [""])[:1] * len(rows.usable)
    if all(map(str.strip, rows.texts["task"])):
        return recording
    stand_in = next(filter(str.strip, (*rows.texts["task"], *location.tasks)), task_from_name(meta.name))
    rows.texts["task"] = [text if text.strip() else stand_in for text in rows.texts["task"]]
    return replace(recording, notes=(*recording.notes, f"rows with no instruction are given {stand_in!r}"))
