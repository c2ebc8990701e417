"""Finds the rows of each LeRobot episode in the Parquet files, without trusting the metadata."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from jaxtyping import Int

from evoscene_pipeline.sources.lerobot.meta import Meta
from evoscene_pipeline.sources.recording import BadInput, reading
from evoscene_pipeline.utils.selection import episode_number

_DATA_FILE_PATTERNS = ("[!.]*.parquet", "*/[!.]*.parquet", "*/*/[!.]*.parquet")  # `**` would not follow links.


@dataclass(frozen=True)
class Span:
    """Names consecutive rows of a Parquet file. By default, it is the whole file."""

    path: Path
    start: int = 0
    stop: int | None = None


def count_rows(spans: Sequence[Span]) -> int:
    """Counts the rows in these spans. It opens a file only for a span that runs to the file's end."""
    count = 0
    for span in spans:
        stop = pq.read_metadata(span.path).num_rows if span.stop is None else span.stop
        count += stop - span.start
    return count


def list_data_files(meta: Meta) -> list[Path]:
    """Lists the Parquet files in the folder that the data template starts with."""
    fixed_start = meta.data_template.partition("{")[0]  # Such as "data/chunk-" or "data/".
    folder = meta.path_inside(fixed_start + "_").parent  # With the "_", both of those give "data".
    paths: set[Path] = set()
    for pattern in _DATA_FILE_PATTERNS:
        paths.update(folder.glob(pattern))
    meta_folder = meta.root / "meta"
    return sorted(path for path in paths if meta_folder not in path.parents)


def find_v2_spans(data_files: Sequence[Path]) -> dict[int, list[Span]]:
    """Gives each file whole to the episode whose number is in the file's name."""
    spans: dict[int, list[Span]] = {}
    for path in data_files:
        number = int(path.stem) if path.stem.isdigit() else episode_number(path.name)
        if number is None:
            continue
        if number in spans:
            raise BadInput(f"{spans[number][0].path} and {path} are both episode {number}. Remove one")
        spans[number] = [Span(path)]
    return spans


def find_v3_spans(data_files: Sequence[Path], damaged_files: dict[Path, str]) -> dict[int, list[Span]]:
    """Cuts the files into episodes by each row's own episode_index. Unreadable files go to `damaged_files`.

    The list of episodes has a `dataset_from_index`, but that counts across files and is often stale.
    """
    spans: dict[int, list[Span]] = {}
    for path in data_files:
        try:
            numbers = _read_episode_numbers(path)
        except BadInput as problem:
            damaged_files[path] = str(problem)
            continue
        starts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()  # Where the number changes.
        for start, stop in pairwise([*starts, len(numbers)]):
            number = int(numbers[start])
            spans.setdefault(number, []).append(Span(path, start, stop))
    return spans


def _read_episode_numbers(path: Path) -> Int[np.ndarray, " rows"]:
    with reading(path):
        column = pq.ParquetFile(path).read(["episode_index"])[0]
        numbers = pc.list_flatten(column) if pa.types.is_nested(column.type) else column
        if numbers.null_count or len(numbers) != len(column):
            raise BadInput(f"{path} does not have one episode_index in every row. Correct that column")
        return numbers.cast(pa.int64()).to_numpy()
