"""Reads a LeRobot dataset's list of episodes: episodes.jsonl, or the files in meta/episodes from v3.0 on."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from evoscene_pipeline.sources.lerobot.meta import Meta
from evoscene_pipeline.sources.media.json_files import as_index, as_number, read_lines
from evoscene_pipeline.sources.recording import BadInput, reading

_NUMBER_COLUMNS = re.compile(r"data_(chunk|file)_index|videos_.+_(chunk_index|file_index|from_timestamp|to_timestamp)")


@dataclass(frozen=True)
class Listing:
    """Holds what the list of episodes says about one episode. With no `cells`, the list does not have it."""

    number: int
    cells: dict[str, Any] = field(default_factory=dict)

    @property
    def tasks(self) -> list[str]:
        """The episode's tasks. A single one may be stored without its list."""
        tasks = self.cells.get("tasks")
        if not isinstance(tasks, list):
            tasks = [tasks]
        return [task for task in tasks if isinstance(task, str)]

    @property
    def length(self) -> int | None:
        """The listed count of rows. A faulty one is ignored, because the rows have the last word on it."""
        try:
            return as_index(self.cells.get("length"))
        except ValueError:
            return None

    def data_file(self, meta: Meta) -> Path:
        """Returns the Parquet file that should hold the episode's rows."""
        if not meta.shares_files:
            return meta.data_file(self.number)
        chunk = int(self.cells.get("data_chunk_index") or 0)
        file = int(self.cells.get("data_file_index") or 0)
        return meta.data_file(self.number, chunk, file)

    def video_file(self, meta: Meta, camera: str) -> Path:
        """Returns the v3.0 video that should hold the episode's frames from this camera."""
        chunk = int(self.video_cell(camera, "chunk_index") or 0)
        file = int(self.video_cell(camera, "file_index") or 0)
        return meta.video_file(camera, self.number, chunk, file)

    def video_cell(self, camera: str, name: str) -> float | None:
        """Returns a number that v3.0 lists for each video, such as "from_timestamp"."""
        return self.cells.get(_column_name(f"videos/{camera}/{name}"))


def read_episode_table(meta: Meta, damaged_files: dict[Path, str]) -> dict[int, Listing]:
    """Reads what the metadata says about each episode, by the episode's number.

    A crash spoils only the last file of the table. So a damaged first file is an error, and any
    other is added to `damaged_files` with its cause.
    """
    if not meta.shares_files:
        path = meta.root / "meta" / "episodes.jsonl"
        if not path.exists():
            return {}
        return _by_number(path, read_lines(path, _make_listing))

    folder = meta.root / "meta" / "episodes"
    listings = []
    for path in sorted(folder.rglob("[!.]*.parquet")):
        try:
            listings += _read_parquet(path)
        except BadInput as problem:
            if not listings:
                raise
            damaged_files[path] = str(problem)
    return _by_number(folder, listings)


def _make_listing(cells: dict[str, Any]) -> Listing:
    return Listing(as_index(cells["episode_index"]), cells)


def _column_name(key: str) -> str:
    """Some writers join the parts of a name with "/" and others with "_", so we always use "_"."""
    return key.replace("/", "_")


def _read_parquet(path: Path) -> list[Listing]:
    with reading(path):
        file = pq.ParquetFile(path)
        keys = [key for key in file.schema_arrow.names if not key.startswith("stats/")]
        columns = {}
        for key, column in file.read(keys).to_pydict().items():
            name = _column_name(key)
            columns[name] = _as_numbers(path, key, column) if _NUMBER_COLUMNS.fullmatch(name) else column
        listings = []
        for row in range(len(columns["episode_index"])):
            cells = {name: column[row] for name, column in columns.items()}
            listings.append(_make_listing(cells))
        return listings


def _as_numbers(path: Path, key: str, column: list[Any]) -> list[float | None]:
    try:
        return [as_number(cell) for cell in column]
    except ValueError as error:
        raise BadInput(f"{path} has a faulty {key}: {error}. Correct that column") from None


def _by_number(path: Path, listings: Iterable[Listing]) -> dict[int, Listing]:
    """An episode may be listed twice, as long as both rows give it the same tasks and videos."""
    table: dict[int, Listing] = {}
    for listing in listings:
        number = listing.number
        if number not in table:
            table[number] = listing
        elif _contradicts(table[number], listing):
            raise BadInput(f"{path} lists episode {number} twice, with other tasks or videos. Keep the right one")
    return table


def _contradicts(first: Listing, second: Listing) -> bool:
    for key, cell in second.cells.items():
        matters = key == "tasks" or key.startswith("videos_")
        if matters and first.cells.get(key) != cell:
            return True
    return False
