import json

import numpy as np
import pytest

from testkit import sources
from testkit.commands import build, pipeline, refused, try_build

NULL, QUALIFIED, SUBTASK, UNQUALIFIED, TASK, UNTRANSLATED = range(6)
ONE = sources.take(6)


def texts(store):
    return [store.sample(store.episodes[0].name, t).instruction for t in range(ONE.length)]


@pytest.mark.parametrize(("year", "state", "action"), [(2026, [4] * 4 + [3] * 3, [6] * 12), (2025, [4] * 4, [3] * 3)])
def test_the_whole_body_is_the_default_and_the_base_stops_at_the_end(year, state, action, tmp_path):
    store = build(sources.galaxea(tmp_path / "data", [ONE], year), tmp_path / "store")
    sample = store.sample(store.episodes[0].name, 5)
    assert sample.state.tolist() == [*ONE.joints[5], *state]
    assert sample.actions[0].tolist() == [*ONE.joints[6], *action]
    assert sample.actions[1].tolist() == [*ONE.joints[6], *[0] * len(action)]
    assert "observation.images.head_right_rgb" not in store.manifest.sources[0].cameras.values()


def test_text_is_the_task_or_the_english_subtask_and_never_a_label(tmp_path):
    labels = {"task_index": [SUBTASK, NULL, UNTRANSLATED, QUALIFIED, UNQUALIFIED, SUBTASK]}
    source = sources.galaxea(tmp_path / "data", [ONE], labels=labels)
    assert texts(build(source, tmp_path / "a")) == ["clean the sink"] * 6
    expected = ["pick up the cup", *["clean the sink"] * 4, "pick up the cup"]
    assert texts(build(source, tmp_path / "b", "--instruction", "subtask")) == expected


@pytest.mark.parametrize(
    ("name", "expected"), [("Boil_The_Water_20250714_006", "boil the water"), ("data", "pick up the cup")]
)
def test_a_missing_task_label_falls_back_to_the_name_then_the_subtask(name, expected, tmp_path):
    source = sources.galaxea(tmp_path / name, [ONE], labels={"coarse_task_index": NULL})
    assert texts(build(source, tmp_path / "store")) == [expected] * 6


def test_no_chunk_starts_on_or_runs_into_an_unqualified_stretch(tmp_path):
    quality = [QUALIFIED] * 6 + [UNQUALIFIED] * 5 + [TASK] + [QUALIFIED] * 2  # Some labels point at task text.
    source = sources.galaxea(tmp_path / "data", [sources.take(14)], labels={"quality_index": quality})
    assert "5 frames are unqualified, which excludes 8 starts" in try_build(source, tmp_path / "a", "--key-frames", 4)
    store = build(source, tmp_path / "a")
    assert np.flatnonzero(store.index.starts(4)).tolist() == [0, 1, 2, 11, 12, 13]
    assert np.flatnonzero(~store.index.has_features("toy")).tolist() == [7, 8, 9, 10]
    assert json.loads(pipeline("inspect", tmp_path / "a", "--json"))["unusable_frames"] == 5
    assert build(source, tmp_path / "b", "--keep-unqualified").index.starts(4).all()


def test_a_wholly_unqualified_dataset_is_not_an_empty_success(tmp_path):
    source = sources.galaxea(tmp_path / "data", [ONE], labels={"coarse_quality_index": UNQUALIFIED})
    assert "--keep-unqualified" in refused(source, tmp_path / "store")


def test_timestamps_that_drop_to_zero_do_not_matter(tmp_path):
    source = sources.galaxea(tmp_path / "data", [ONE])
    sources.edit_parquet(sources.data_file(source, 0), timestamp=[0, 0.066, 0.133, 0, 0, 0])
    store = build(source, tmp_path / "store")
    assert sources.frame_number(store.sample(store.episodes[0].name, 5).images[0]) == 5


def test_a_quality_label_that_cannot_be_looked_up_is_not_taken_for_qualified(tmp_path):
    source = sources.galaxea(tmp_path / "data", [ONE], labels={"quality_index": 99})
    assert "has quality_index 99" in refused(source, tmp_path / "store")
