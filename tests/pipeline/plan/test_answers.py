"""A flag acts on what it was given for, or is refused."""

import shutil

import h5py
import numpy as np
import pytest

from evoscene_schemas import open_store
from testkit import sources
from testkit.commands import build, contents, pipeline, refused, stamps
from testkit.sources import data_file, edit_json, edit_parquet, take, write_lines
from tests.pipeline.checks import assert_holds


@pytest.fixture
def out(tmp_path):
    return tmp_path / "store"


def takes(first):
    return [take(6, first + 10 * number, cameras=1, text=text) for number, text in enumerate(("lift", "push", "pull"))]


def sound(root, first=0, **options):
    return sources.lerobot_v2(root, takes(first), **options)


def unlisted(root, first):
    write_lines(sound(root, first) / "meta/episodes.jsonl", [{"episode_index": 0}])
    return root


def two_tasks(root, first):
    edit_parquet(data_file(sound(root, first), 2), task_index=[0] * 6)
    return root


def mobile(root, first):
    with h5py.File(sources.robotwin_aloha(root, [take(4, first)]) / "episode_0/episode_0.hdf5", "r+") as file:
        del file["observations/left_arm_dim"]
        file["compress_len"] = np.ones((3, 4))
    return root


def half_unpacked(root, first):
    folder = sources.robotwin_classic(root / "demo", takes(first))
    shutil.make_archive(folder, "zip", folder)
    (folder / "data/episode2.hdf5").unlink()
    return root


@pytest.mark.parametrize(
    ("write", "flag"),
    [
        (unlisted, "--removed-episodes keep"),
        (unlisted, "--removed-episodes drop"),
        (half_unpacked, "--removed-episodes keep"),
        (half_unpacked, "--removed-episodes drop"),
        (two_tasks, "--instruction task"),
        (mobile, "--red-blue swap"),
    ],
)
def test_an_answer_holds_for_its_own_source_and_for_no_other(write, flag, out, tmp_path):
    first, second = write(tmp_path / "first", 0), write(tmp_path / "second", 100)
    count = len(build(first, out, *flag.split()).episodes)
    before = contents(out)
    assert f"The store's {flag} was not given for" in refused(second, out)
    build(first, out)
    assert contents(out) == before
    build(second, out, *flag.split())
    assert len(build([first, second], out).episodes) == 2 * count


def test_an_answer_does_not_settle_another_sources_deleted_episode(out, tmp_path):
    other = sources.robotwin_classic(tmp_path / "other/demo", takes(100))
    build([half_unpacked(tmp_path / "first", 0), other], out, "--removed-episodes", "drop")
    (other / "data/episode1.hdf5").unlink()
    assert "other/demo/episode1, which its source no longer has" in refused(other, out)


def test_a_new_sources_answer_does_not_undo_an_earlier_one(out, tmp_path):
    build(two_tasks(tmp_path / "first", 0), out, "--instruction", "episode_task")
    assert "would also hold for first" in refused(two_tasks(tmp_path / "second", 100), out, "--instruction", "task")


@pytest.mark.parametrize(
    "flag",
    ["--red-blue swap", "--keep-unqualified", "--camera head=other", "--episodes 1", "--removed-episodes drop"],
)
def test_a_flag_for_reading_sources_is_refused_on_a_store_alone(flag, out, tmp_path):
    build(sound(tmp_path / "data"), out)
    before = contents(out)
    assert f"{flag.split()[0]} can only act while the sources are read" in refused(out, out, *flag.split())
    build(out, out, "--camera", "head=cam_high", "--episodes", "0-2")
    assert contents(out) == before


def test_colours_that_are_in_no_doubt_are_not_said_to_be_swapped(out, tmp_path):
    assert "acts only on Mobile ALOHA's files" in refused(sound(tmp_path / "data"), out, "--red-blue", "swap")


def test_a_store_alone_brings_dropped_episodes_back(out, tmp_path):
    source = sources.robotwin_classic(tmp_path / "task/demo", takes(0))
    build(source, out)
    written = stamps(out)
    (source / "data/episode1.hdf5").unlink()
    assert len(build(source, out, "--removed-episodes", "drop").episodes) == 2
    pipeline("build-teachers", out, "--out", out, "--removed-episodes", "keep")
    assert_holds(open_store(out), takes(0), views=1)
    assert len(build(source, out).episodes) == 3 and stamps(out) == written


@pytest.mark.parametrize("mix", [[], ["--mix", "rates"]])
def test_the_rate_of_an_addition_does_not_relabel_the_store(mix, out, tmp_path):
    build(sound(tmp_path / "first"), out)
    second = sound(tmp_path / "second", 100, fps=50)
    assert "would also relabel the store's episodes, which have 30" in refused(second, out, "--fps", 50, *mix)
    assert build(second, out, "--fps", 30).manifest.rates == [30]


def test_the_stores_rate_does_not_relabel_an_addition(out, tmp_path):
    build(sound(tmp_path / "first"), out, "--fps", 20)
    second = sound(tmp_path / "second", 100, fps=50)
    assert "--fps auto" in refused(second, out, "--mix", "rates")
    build(out, out, "--fps", "auto")
    assert build(second, out, "--mix", "rates").manifest.rates == [30, 50]


@pytest.mark.parametrize("together", [False, True])
def test_only_the_copy_that_held_an_episode_out_takes_that_back(together, out, tmp_path):
    def held_out(*given):
        return [episode.held_out for episode in build(list(given), out).episodes]

    data = sound(tmp_path / "data")
    backup = shutil.copytree(data, tmp_path / "backup")
    edit_json(backup / "meta/info.json", lambda info: info.update(splits={"test": "2:3"}))
    both = [data] * together + [backup]
    assert held_out(data) == [False] * 3
    assert held_out(*both) == held_out(data) == [False, False, True]
    edit_json(backup / "meta/info.json", lambda info: info.pop("splits"))
    assert held_out(*both) == [False] * 3


def test_a_dataset_that_shares_one_episode_with_a_stored_one_is_another(out, tmp_path):
    build(sound(tmp_path / "a/data"), out)
    other = sources.lerobot_v2(tmp_path / "b/data", [takes(0)[0], *takes(100)[1:]])
    assert "through a link with a name of its own" in refused(other, out)
    (tmp_path / "link").symlink_to(other)
    assert_holds(build(tmp_path / "link", out), [*takes(0), *takes(100)[1:]], views=1)


def test_a_renamed_dataset_whose_shared_video_has_grown_is_the_same(out, tmp_path):
    more = [*takes(0), take(6, 100, cameras=1)]
    build(sources.lerobot_v3(tmp_path / "data", more[:3], per_file=(2,)), out)
    store = build(sources.lerobot_v3(tmp_path / "renamed", more, per_file=(2,)), out)
    assert [episode.name for episode in store.episodes] == [f"data/episode{number}" for number in range(4)]
