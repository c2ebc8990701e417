"""`export-zarr`: chosen episodes as dense arrays, end to end, for notebooks."""

import math
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import zarr
from tqdm import tqdm

from evoscene_pipeline.utils.parallel import cpu_count, map_ahead
from evoscene_pipeline.utils.selection import Selection
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import FRAMES
from evoscene_schemas.format.members import phrasings
from evoscene_schemas.reader.store import Store, open_store
from evoscene_schemas.reader.validate import known_columns
from evoscene_schemas.text import readable_size

CHUNK_BYTES = 8 << 20


def export_zarr(location: str, out: Path, selection: Selection, columns: Sequence[str]) -> str:
    store = open_store(location)
    columns = known_columns(store.folder, store.manifest, columns or store.manifest.all_columns)
    episodes = [episode for episode in store.episodes if episode.number in selection]
    if not episodes:
        raise EvoSceneError(
            f"--episodes matches no episode of {location}. Its first is number {store.episodes[0].number}."
        )
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise EvoSceneError(f"{out} exists already. Give a new folder, or delete that one.")
    rows = np.concatenate([np.r_[store.index.rows_of(episode)] for episode in episodes])
    held = {
        c: np.arange(len(rows)) if c == FRAMES else np.flatnonzero(store.index.has_features(c)[rows]) for c in columns
    }

    out.parent.mkdir(parents=True, exist_ok=True)
    size = sum(len(positions) * _frame_bytes(store, column) for column, positions in held.items())
    if size > (free := shutil.disk_usage(out.parent).free):
        raise EvoSceneError(
            f"That needs {readable_size(size)}, and {readable_size(free)} is free. Choose --episodes or --column."
        )
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        group = zarr.create_group(Path(scratch, "zarr"))
        codes, texts = store.index.texts(store.settings.instruction)
        used, instruction = np.unique(codes[rows], return_inverse=True)
        group.attrs.update(
            episodes=[episode.name for episode in episodes],
            views=store.views,
            instructions=[phrasings(texts[code]) for code in used],
        )
        small = {
            "episode_ends": np.cumsum([episode.length for episode in episodes]),
            "state": store.index.signals(store.robot.state)[rows],
            "action": store.index.signals(store.robot.action)[rows],
            "instruction": instruction,
            "usable": store.index.usable[rows],
            **{f"{column}/rows": positions for column, positions in held.items() if column != FRAMES},
        }
        for name, values in small.items():
            group.create_array(name, data=values)
        for column, positions in held.items():
            _copy(store, column, rows[positions], group)
        Path(scratch, "zarr").rename(out)
    return f"Wrote {len(episodes)} episodes, {len(rows)} frames and {readable_size(size)} to {out}."


def _read(store: Store, column: str, rows: np.ndarray) -> np.ndarray:
    return store.images(rows.tolist()) if column == FRAMES else store.read_features(column, rows.tolist()).numpy()


def _frame_bytes(store: Store, column: str) -> int:
    empty = _read(store, column, np.empty(0, int))
    return math.prod(empty.shape[1:]) * empty.itemsize


def _copy(store: Store, column: str, rows: np.ndarray, group: zarr.Group) -> None:
    empty = _read(store, column, rows[:0])
    step, shape = max(1, CHUNK_BYTES // _frame_bytes(store, column)), empty.shape[1:]
    name = "images" if column == FRAMES else f"{column}/features"
    # Features hardly compress, and trying would take most of the time.
    array = group.create_array(
        name, shape=(len(rows), *shape), chunks=(step, *shape), dtype=empty.dtype, compressors=None
    )

    def copy(first: int) -> None:
        array[first : first + step] = _read(store, column, rows[first : first + step])

    threads, starts = min(cpu_count(), 8), range(0, len(rows), step)
    with ThreadPoolExecutor(threads) as pool:
        list(tqdm(map_ahead(pool, copy, starts, threads), name, len(starts), leave=False, unit="chunk", disable=None))
