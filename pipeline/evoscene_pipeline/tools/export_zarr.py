"""`export-zarr`: writes chosen episodes as dense arrays, end to end, for notebooks."""

import math
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import zarr
from jaxtyping import Int
from tqdm import tqdm

from evoscene_pipeline.utils.parallel import cpu_count, map_ahead
from evoscene_pipeline.utils.selection import Selection
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import FRAMES, Episode
from evoscene_schemas.format.members import phrasings
from evoscene_schemas.reader.store import Store, open_store
from evoscene_schemas.reader.validate import known_columns
from evoscene_schemas.text import readable_size

CHUNK_BYTES = 8 << 20
MAX_THREADS = 8

Indices = Int[np.ndarray, " count"]


def export_zarr(location: str, out: Path, selection: Selection, columns: Sequence[str]) -> str:
    """Writes the selected episodes and columns of a store to the new folder `out`, and returns a summary."""
    store = open_store(location)
    columns = known_columns(store.folder, store.manifest, columns or store.manifest.all_columns)
    episodes = [episode for episode in store.episodes if episode.number in selection]
    if not episodes:
        raise EvoSceneError(
            f"--episodes matches no episode of {location}. Its first is number {store.episodes[0].number}."
        )
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise EvoSceneError(f"{out} exists already. Give a new folder, or delete that one.")
    rows = np.concatenate([_episode_rows(store, episode) for episode in episodes])
    positions = {column: _positions_with_data(store, column, rows) for column in columns}

    out.parent.mkdir(parents=True, exist_ok=True)
    size = sum(len(positions[column]) * _frame_bytes(store, column) for column in positions)
    free = shutil.disk_usage(out.parent).free
    if size > free:
        raise EvoSceneError(
            f"That needs {readable_size(size)}, and {readable_size(free)} is free. Choose --episodes or --column."
        )

    # The folder gets its name last, so that an interrupted export leaves nothing that looks finished.
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        unfinished = Path(scratch, "zarr")
        group = zarr.create_group(unfinished)
        _write_small_arrays(store, episodes, rows, positions, group)
        for column in positions:
            _write_column(store, column, rows[positions[column]], group)
        unfinished.rename(out)
    return f"Wrote {len(episodes)} episodes, {len(rows)} frames and {readable_size(size)} to {out}."


def _episode_rows(store: Store, episode: Episode) -> Indices:
    rows = store.index.rows_of(episode)
    return np.arange(rows.start, rows.stop)


def _positions_with_data(store: Store, column: str, rows: Indices) -> Indices:
    """Returns the positions in `rows` for which a column holds something. A teacher may have skipped frames."""
    if column == FRAMES:
        return np.arange(len(rows))
    return np.flatnonzero(store.index.has_features(column)[rows])


def _write_small_arrays(
    store: Store, episodes: Sequence[Episode], rows: Indices, positions: Mapping[str, Indices], group: zarr.Group
) -> None:
    """Writes all that comes from the store's index."""
    codes, texts = store.index.texts(store.settings.instruction)
    used_codes, instruction_numbers = np.unique(codes[rows], return_inverse=True)
    group.attrs.update(
        episodes=[episode.name for episode in episodes],
        views=store.views,
        instructions=[phrasings(texts[code]) for code in used_codes],
    )
    group.create_array("episode_ends", data=np.cumsum([episode.length for episode in episodes]))
    group.create_array("state", data=store.index.signals(store.robot.state)[rows])
    group.create_array("action", data=store.index.signals(store.robot.action)[rows])
    group.create_array("instruction", data=instruction_numbers)
    group.create_array("usable", data=store.index.usable[rows])
    for column in positions:
        if column != FRAMES:
            group.create_array(f"{column}/rows", data=positions[column])


def _write_column(store: Store, column: str, rows: Indices, group: zarr.Group) -> None:
    """Writes a column's images or features, several chunks at a time."""
    empty = _read(store, column, rows[:0])
    frame_shape = empty.shape[1:]
    frames_per_chunk = max(1, CHUNK_BYTES // _frame_bytes(store, column))
    name = "images" if column == FRAMES else f"{column}/features"
    array = group.create_array(
        name,
        shape=(len(rows), *frame_shape),
        chunks=(frames_per_chunk, *frame_shape),
        dtype=empty.dtype,
        compressors=None,  # Features hardly compress, and trying would take most of the time.
    )

    def write_chunk(first: int) -> None:
        chunk = slice(first, first + frames_per_chunk)
        array[chunk] = _read(store, column, rows[chunk])

    threads = min(cpu_count(), MAX_THREADS)
    starts = range(0, len(rows), frames_per_chunk)
    with ThreadPoolExecutor(threads) as pool:
        written = map_ahead(pool, write_chunk, starts, threads)
        list(tqdm(written, desc=name, total=len(starts), leave=False, unit="chunk", disable=None))


def _read(store: Store, column: str, rows: Indices) -> np.ndarray:
    if column == FRAMES:
        return store.images(rows.tolist())
    return store.read_features(column, rows.tolist()).numpy()


def _frame_bytes(store: Store, column: str) -> int:
    empty = _read(store, column, np.empty(0, int))
    return math.prod(empty.shape[1:]) * empty.itemsize
