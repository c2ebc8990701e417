"""Sound datasets, edited as people edit them, give the right samples or a refusal."""

import json
import shutil
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from evoscene_pipeline.cli import app
from evoscene_schemas import open_store
from testkit import sources
from testkit.commands import build_arguments

FIRST_FRAMES, LENGTHS = (0, 100, 200, 300), (6, 6, 8, 6)  # Equal lengths hide the most.
TAKES = [
    sources.take(n, first, cameras=1, text=f"task {first}") for first, n in zip(FIRST_FRAMES, LENGTHS, strict=True)
]
HEAD = sources.LEROBOT_CAMERAS[0]


class Dataset:
    """The tables of either version, and the edits to them."""

    def __init__(self, root, rng):
        self.root, self.rng, self.is_v3 = root, rng, (root / "meta/episodes").exists()
        self.list_path = root / ("meta/episodes/chunk-000/file-000.parquet" if self.is_v3 else "meta/episodes.jsonl")

    def change_rows(self, change):
        path = self.rng.choice(sorted(self.root.glob("data/*/*.parquet")))
        table = pq.read_table(path)
        if len(table) > 2:
            pq.write_table(change(table), path)

    def change_list(self, change):
        if self.is_v3:
            listed = change(pq.read_table(self.list_path).to_pylist())
            pq.write_table(pa.Table.from_pylist(listed), self.list_path)
        else:
            sources.write_lines(self.list_path, change(list(map(json.loads, self.list_path.read_text().splitlines()))))

    def without(self, count):
        return np.delete(np.arange(count), self.rng.integers(count))

    def drop_rows(self):
        self.change_rows(lambda table: table.take(self.without(len(table))))

    def repeat_rows(self):
        self.change_rows(lambda table: table.take(np.sort([*range(len(table)), self.rng.integers(len(table))])))

    def reorder_rows(self):
        self.change_rows(lambda table: table.take(self.rng.permutation(len(table))))

    def renumber_rows(self):
        def change(table):
            episodes = table["episode_index"].to_numpy()
            counted = [(episodes[:row] == episode).sum() for row, episode in enumerate(episodes)]
            return table.set_column(table.column_names.index("frame_index"), "frame_index", [counted])

        self.change_rows(change)

    def drop_from_list(self):
        self.change_list(lambda listed: [listed[n] for n in self.without(len(listed))] or listed)

    def repeat_in_list(self):
        self.change_list(lambda listed: [*listed, self.rng.choice(listed)])

    def reorder_list(self):
        self.change_list(lambda listed: list(self.rng.permutation(listed)))

    def renumber_files(self):
        """Version 2's data and video, but not the rows in them."""
        paths = sorted(self.root.glob("data/*/episode_*.parquet"))
        if paths:
            old, new = int(self.rng.choice(paths).stem[-6:]), int(paths[-1].stem[-6:]) + 1
            for name in (sources.data_file, sources.video_file):
                name(self.root, old).rename(name(self.root, new))
            self.change_list(
                lambda listed: [e | {"episode_index": new} if e["episode_index"] == old else e for e in listed]
            )

    def renumber_data_files_alone(self):
        """Closes the gap of a deleted episode, and forgets the videos."""
        paths = sorted(self.root.glob("data/*/episode_*.parquet"))
        if len(paths) > 1:
            for earlier, later in pairwise(paths[self.rng.integers(len(paths) - 1) :]):
                later.replace(earlier)
            self.change_list(lambda listed: [{"episode_index": int(path.stem[-6:])} for path in paths[:-1]])

    def merge_without_new_task_numbers(self):
        index = "task_index"
        self.change_rows(lambda table: table.set_column(table.column_names.index(index), index, [[0] * len(table)]))

    def merge_into_one_clip(self):
        def change(listed):
            first, second = self.rng.choice(listed, 2)
            second |= {key: value for key, value in first.items() if key.startswith("videos/")}
            return listed

        self.change_list(change)

    def merge_a_stale_file(self):
        paths = sorted(self.root.glob("data/*/file-*.parquet"))
        if paths:
            shutil.copy(self.rng.choice(paths), paths[0].with_name("file-009.parquet"))


EDITS = [name for name in vars(Dataset) if name.startswith(("drop", "repeat", "reorder", "renumber", "merge"))]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    return [sources.lerobot_v2(folder / "v2", TAKES), sources.lerobot_v3(folder / "v3", TAKES, per_file=(2,))]


@pytest.mark.integration
@settings(max_examples=120)
@given(st.integers(0, 1), st.lists(st.sampled_from(EDITS), min_size=1, max_size=3), st.integers(0, 999))
def test_an_edited_dataset_gives_the_right_samples_or_is_refused(sound, version, edits, seed):
    with tempfile.TemporaryDirectory() as scratch:
        dataset = Dataset(shutil.copytree(sound[version], Path(scratch, "data")), np.random.default_rng(seed))
        for edit in edits:
            getattr(dataset, edit)()
        flags = ["--no-ray", "--key-frames", "1", "--skip-bad-episodes", "--removed-episodes", "drop"]
        result = CliRunner().invoke(
            app, build_arguments(dataset.root, f"{scratch}/store", *flags), catch_exceptions=False
        )
        if result.exit_code:
            event("refused")
            assert "error: " in result.output
            return
        store = open_store(f"{scratch}/store")
        event("some episodes refused" if store.manifest.skipped else "built")
        for episode in store.episodes:
            samples = [store.sample(episode.name, row) for row in range(episode.length)]
            numbers = [sources.frame_number(sample.images[0]) for sample in samples]
            assert numbers == sorted(numbers) and numbers[0] // 100 == numbers[-1] // 100
            for number, sample in zip(numbers, samples, strict=True):
                one, row = TAKES[number // 100], number % 100
                assert np.array_equal(sample.state, one.joints[row])
                assert np.array_equal(sample.actions[0], one.joints[row + 1])
                assert sample.instruction == one.text
