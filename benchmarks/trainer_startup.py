"""Time and peak memory of `evoscene-train`, from launch to a saved first step, on an index of millions of frames.

    python -m benchmarks.trainer_startup [--frames 4000000]

The store has RoboTwin's proportions: episodes of 220 frames, each with 100 wordings of its own, three views and two
teachers. Its index is real. Its tars are hard links to one small tar, so it takes little disk.
"""

import argparse
import hashlib
import io
import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.costs import cost_of
from evoscene_schemas import open_store
from evoscene_schemas.format.manifest import FRAMES, MANIFEST, IndexPart, Piece
from evoscene_schemas.format.members import PHRASING_SEPARATOR
from evoscene_schemas.writer.commit import SHARDS_PER_PART
from testkit.stores import random_episode, write_store

EPISODE_FRAMES, WORDINGS, EPISODES_PER_SHARD = 220, 100, 2


def write_large_store(root: Path, frames: int) -> int:
    write_store(root, [random_episode(EPISODE_FRAMES)])
    seed = open_store(root).manifest
    numbers = range(-(-frames // (EPISODE_FRAMES * EPISODES_PER_SHARD)))
    count = len(numbers) * EPISODES_PER_SHARD
    episodes = [seed.episodes[0].replace(name=f"fake/episode{number}", number=number) for number in range(count)]
    pieces = [Piece(episode=episode.name, start=0, stop=EPISODE_FRAMES) for episode in episodes]
    shards = [
        seed.shards[0].replace(number=n, pieces=pieces[n * EPISODES_PER_SHARD : (n + 1) * EPISODES_PER_SHARD])
        for n in numbers
    ]
    parts = []
    for part in seed.index:
        for shard in shards[1:]:
            (root / shard.path(part.column)).parent.mkdir(exist_ok=True)
            os.link(root / shards[0].path(part.column), root / shard.path(part.column))
        one = pq.read_table(root / part.path)
        for first in numbers[::SHARDS_PER_PART]:
            parts.append(_write_part(root, part.column, one, numbers[first : first + SHARDS_PER_PART]))
    (root / MANIFEST).write_bytes(seed.replace(episodes=episodes, shards=shards, index=parts).to_bytes())
    return count * EPISODE_FRAMES


def _write_part(root: Path, column: str, one_episode: pa.Table, shards: range) -> IndexPart:
    episodes = len(shards) * EPISODES_PER_SHARD
    table = pa.concat_tables([one_episode] * episodes)
    changed = {"shard": pa.array(np.repeat(np.array(shards, np.int32), EPISODES_PER_SHARD * EPISODE_FRAMES))}
    if column == FRAMES:
        generator = np.random.default_rng(shards[0])
        for name in ("signal/observation.state", "signal/action"):
            values = generator.standard_normal(len(table) * 14, np.float32)
            changed[name] = pa.ListArray.from_arrays(np.arange(len(table) + 1, dtype=np.int32) * 14, values)
        sentence = "Use the left arm to lift the can with the red label and set it down beside the pot, {}."
        texts = [
            PHRASING_SEPARATOR.join(map(sentence.format, generator.integers(10**9, size=WORDINGS)))
            for _ in range(episodes)
        ]
        codes = np.repeat(np.arange(episodes, dtype=np.int32), EPISODE_FRAMES)
        changed["text/task"] = pa.DictionaryArray.from_arrays(codes, texts)
    for name, values in changed.items():
        table = table.set_column(table.column_names.index(name), name, values)
    file = io.BytesIO()
    pq.write_table(table, file, compression="zstd", use_dictionary=["text/task"], dictionary_pagesize_limit=1 << 30)
    data = file.getvalue()
    part = IndexPart(size=len(data), sha256=hashlib.sha256(data).hexdigest(), column=column, shards=tuple(shards))
    (root / part.path).write_bytes(data)
    return part


def measure(store, run, steps, *settings):
    options = (f"--set={setting}" for setting in ("validation.batches=1", *settings))
    return cost_of("evoscene-train", store, "--out", run, "--preset", "tiny", "--steps", steps, *options)


def main(frames: int):
    with tempfile.TemporaryDirectory() as scratch:
        store, runs = Path(scratch, "store"), Path(scratch, "runs")
        print(f"{write_large_store(store, frames):,} frames")
        results = {
            "new run": measure(store, runs / "absolute", 1),
            "resumed": measure(store, runs / "absolute", 2),
            "new run, relative actions": measure(store, runs / "relative", 1, "data.relative_actions=true"),
        }
    for name, (seconds, cpu, gigabytes) in results.items():
        print(f"{name:<28}{seconds:6.1f} s{cpu:6.1f} CPU-s{gigabytes:7.2f} GB")
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=4_000_000)
    main(parser.parse_args().frames)
