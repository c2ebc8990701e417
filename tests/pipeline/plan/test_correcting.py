"""Kinds, names and default columns are metadata, which a later command changes without touching a tar."""

import shutil

import numpy as np
import pytest
import torch
import webdataset as wds

from evoscene_schemas import open_store, to_samples
from testkit import sources
from testkit.commands import build, contents, pipeline, refused, stamps, try_build
from testkit.paths import FIXTURES
from testkit.sources import data_file, edit_parquet, smooth, with_values

STATE, OTHER = smooth(30, 3), np.random.default_rng(0).normal(0, 0.1, (31, 3)).cumsum(axis=0)


@pytest.fixture
def source(tmp_path):
    source = with_values(tmp_path / "data", (STATE, np.diff(OTHER, axis=0)))
    edit_parquet(data_file(source, 0), pose=OTHER[:-1], goal=OTHER[1:], note=["wave"] * 30, gaps=[np.nan] * 30)
    return source


@pytest.fixture
def out(source, tmp_path):
    build(source, tmp_path / "store", "--key-frames", "2,4")
    return tmp_path / "store"


def corrected(out, *flags, fails=False):
    """With no source and no teacher."""
    output = pipeline("build-teachers", out, "--out", out, *flags, fails=fails)
    return output if fails else open_store(out)


def action_kinds(store):
    return [dimension.kind for dimension in store.robot.dimensions(store.robot.action)]


def test_every_correction_can_be_taken_back(out):
    before, written = contents(out), stamps(out)
    assert action_kinds(corrected(out, "--velocities", "0-2")) == ["velocity"] * 3
    assert action_kinds(corrected(out, "--velocities", "1")) == ["unknown", "velocity", "unknown"]
    store = corrected(out, "--names", "action=a,b,gripper", "--kind", "a=position", "--fps", 12.5)
    assert action_kinds(store) == ["position", "velocity", "gripper"] and store.manifest.rates == [12.5]
    assert store.sample("data/episode0", 29).actions[1].tolist() == pytest.approx((OTHER[30] - OTHER[29]) * [1, 0, 1])
    corrected(out, "--state", "pose", "--action", "goal")
    corrected(out, "--state", "observation.state", "--action", "action")
    corrected(out, "--kind", "0-2=auto", "--names", "action=auto", "--fps", "auto")
    assert contents(out) == before and stamps(out) == written


def test_other_defaults_reach_both_readers_and_a_repair(source, out):
    store = corrected(out, "--state", "pose", "--action", "goal", "--instruction", "note")
    streamed = list(wds.WebDataset(store.urls(), shardshuffle=False).compose(to_samples(store)))[7]
    for sample in (streamed, store.sample("data/episode0", 7)):
        assert torch.allclose(sample.state, torch.tensor(OTHER[7]).float())
        assert torch.allclose(sample.actions, torch.tensor(OTHER[8:12]).float())
        assert sample.instruction == "wave"
    before, written = contents(out), stamps(out)
    (out / "frames/000/000000.tar").unlink()
    build(source, out)
    assert contents(out) == before and stamps(out)["toy/000/000000.tar"] == written["toy/000/000000.tar"]


def test_another_state_is_new_evidence(out):
    assert action_kinds(open_store(out)) == ["unknown"] * 3
    assert action_kinds(corrected(out, "--state", "pose")) == ["velocity"] * 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--action", "typo"], "There is no signal 'typo'"),
        (["--action", "gaps"], "is not finite"),
        (["--instruction", "typo"], "not among the text columns"),
        (["--kind", "3=velocity"], "0-2"),
        (["--kind", "0=fast"], "position, gripper, velocity"),
        (["--names", "action=a,b"], "gives 2 names"),
        (["--fps", "-3"], "frames a second"),
        (["--mix", "all"], "rates, units, names"),
    ],
)
def test_a_wrong_correction_changes_nothing(flags, message, out):
    before = contents(out)
    assert message in corrected(out, *flags, fails=True)
    assert contents(out) == before


def test_flags_that_are_left_out_come_from_the_store(tmp_path):
    takes, out = [sources.take(6), sources.take(7, 50)], tmp_path / "store"
    source = sources.galaxea(tmp_path / "data", takes, labels={"quality_index": 3})
    flags = ["--arms-only", "--keep-unqualified", "--camera", "head=head_right_rgb", "--velocities", "0"]
    flags += ["--robot", "mine", "--instruction", "subtask"]
    build(source, out, "--episodes", 0, *flags)
    grown, whole = build(source, out), build(source, tmp_path / "whole", *flags)
    assert (grown.robot, grown.settings, grown.episodes) == (whole.robot, whole.settings, whole.episodes)


def test_a_correction_during_an_unfinished_build_keeps_its_shards(tmp_path):
    takes, out = [sources.take(20), sources.take(20, 100)], tmp_path / "store"
    source = sources.robotwin_classic(tmp_path / "task/demo", takes)
    sources.spoil_a_jpeg(source / "data/episode1.hdf5")
    refused(source, out, "--key-frames", "1,2", "--shard-size", 0.15)
    finished = stamps(out)
    sources.robotwin_classic(source, takes)
    store = build(source, out, "--action", "next/endpose/left_endpose")
    assert finished and finished.items() <= stamps(out).items()
    assert np.allclose(store.sample("task/demo/episode0", 0).actions[0], takes[0].joints[1, :7] + 1)


def test_a_store_of_format_1_can_be_corrected(tmp_path):
    out = shutil.copytree(FIXTURES / "store-v1", tmp_path / "store")
    old, written = open_store(out), stamps(out)
    last = old.episodes[0].name, old.episodes[0].length - 1
    before, after = old.sample(*last), corrected(out, "--velocities", "0").sample(*last)
    assert after.actions[1, 0] == 0 != before.actions[1, 0]
    assert torch.equal(after.actions[:, 1:], before.actions[:, 1:]) and stamps(out) == written
    assert "is whole" in pipeline("verify", out)


def test_a_lost_column_is_announced_when_a_store_grows(source, out, tmp_path):
    assert "the new episodes lack pose, goal" in try_build(with_values(tmp_path / "more", (STATE[:9], OTHER[:9])), out)
