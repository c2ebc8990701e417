"""Other rates, units and meanings are refused in one build, in a later addition, and across the stores of a run."""

import numpy as np
import pytest

from evoscene_schemas import EvoSceneError
from evoscene_schemas.format.mixing import Description, Extents, unit_conflict
from evoscene_schemas.format.robot import Dimension
from evoscene_trainer.data.corpus import Corpus
from testkit import sources
from testkit.commands import build, contents, refused
from testkit.sources import data_file, described, edit_parquet, smooth, with_values
from testkit.training import tiny

FIRST, SECOND = smooth(30, 4), smooth(30, 4, seed=1)
JOINTS, POSE = ["hip", "knee", "ankle", "gripper"], ["x", "y", "z", "gripper"]


def named(root, state, action, names=JOINTS, fps=30):
    return described(with_values(root, (state, action), fps=fps), state=JOINTS, action=names)


def with_gripper(values, size):
    return np.c_[values[:, :3], np.linspace(0, size, len(values))]


OTHERS = {
    "rate": (lambda root: named(root, SECOND, SECOND, fps=50), "30 frames/s", "rates"),
    "degrees": (lambda root: named(root, np.degrees(SECOND), np.degrees(SECOND)), "other units", "units"),
    "gripper": (lambda root: named(root, *[with_gripper(SECOND, 32)] * 2), "gripper ranges up to", "units"),
    "poses": (lambda root: named(root, SECOND, SECOND, POSE), "named hip in", "names"),
    "order": (lambda root: named(root, SECOND, SECOND[:, ::-1], JOINTS[::-1]), "named hip in", "names"),
    "unnamed poses": (lambda root: with_values(root, (SECOND, smooth(30, 4, 7) + 2)), "tracks the state in", "names"),
    "unnamed order": (lambda root: with_values(root, (SECOND, SECOND[:, [1, 0, 2, 3]])), "in another order", "names"),
    "one angle": (lambda root: named(root, *[SECOND * [57.3, 1, 1, 1]] * 2), "other units", "units"),
    "deltas": (lambda root: named(root, SECOND[:-1], np.diff(SECOND, axis=0)), "and a velocity", None),
}


@pytest.mark.parametrize("difference", OTHERS)
def test_it_is_refused_in_all_three_places_unless_asked_for(difference, tmp_path):
    write, message, topic = OTHERS[difference]
    first, other = named(tmp_path / "first", *[with_gripper(FIRST, 1)] * 2), write(tmp_path / "other")
    stores = [str(tmp_path / name) for name in "ab"]
    flags = ["--mix", topic] if topic else ["--kind", "0-3=unknown"]
    assert message in (output := refused([first, other], stores[0])) and flags[0] in output

    build(first, stores[0])
    before = contents(stores[0])
    assert message in refused(other, stores[0]) and contents(stores[0]) == before

    build(other, stores[1])
    with pytest.raises(EvoSceneError, match=message):
        Corpus(stores, tiny())
    if topic:
        assert Corpus(stores, tiny({"data.mix": topic})).fps == (None if topic == "rates" else 30)
    assert len(build(other, stores[0], *flags).episodes) == 2
    assert len(Corpus(stores[:1], tiny()).sources[0].spans) == 2


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"timestamp": np.arange(30) / 10}, "10 frames/s in data/episode1"),
        ({"observation.state": np.degrees(SECOND), "action": np.degrees(SECOND)}, "in data/episode1. They seem"),
        ({"action": np.diff(SECOND, axis=0, append=SECOND[-1:])}, "state) in data/episode0, and a velocity"),
        ({"action": smooth(30, 4, 7) + 2}, "tracks the state in data/episode0, and does not in data/episode1"),
        ({"action": SECOND[:, [1, 0, 2, 3]]}, "in data/episode1, so they seem to be in another order"),
    ],
)
def test_a_merged_dataset_is_checked_against_itself(columns, message, tmp_path):
    source = with_values(tmp_path / "data", (FIRST, FIRST), (SECOND, SECOND))
    edit_parquet(data_file(source, 1), **columns)
    assert message in refused(source, tmp_path / "store")


def test_an_idle_arm_and_a_rounded_rate_are_no_difference(tmp_path):
    left, right = (np.degrees(FIRST) * mask + 1e-3 for mask in ([1, 1, 0, 0], [0, 0, 1, 1]))
    both = [
        with_values(tmp_path / "left", (left, left), fps=30),
        with_values(tmp_path / "right", (right, right), fps=29),
    ]
    assert len(build(both, tmp_path / "store").episodes) == 2


def test_earlier_flags_do_not_hide_that_a_new_source_differs(tmp_path):
    out, unclear = tmp_path / "store", with_values(tmp_path / "unclear", (FIRST, np.zeros((30, 4))), fps=50)
    build(unclear, out, "--velocities", "0-3", "--fps", 20)
    assert "is a velocity (given by a flag) in the store" in refused(
        with_values(tmp_path / "a", (SECOND, SECOND), fps=50), out
    )
    assert "20 frames/s in the store" in refused(with_values(tmp_path / "b", (SECOND, np.zeros((30, 4)))), out)
    assert build(sources.with_values(tmp_path / "c", (SECOND, np.zeros((30, 4))), fps=50), out).manifest.rates == [20]


@pytest.mark.parametrize(
    "flags", ["--kind 3=gripper", "--kind state:0=position", "--velocities 3", "--names state=a,b,c,d"]
)
def test_a_flag_about_something_else_does_not_hide_it_either(flags, tmp_path):
    out, new = tmp_path / "store", with_values(tmp_path / "new", (SECOND, np.c_[SECOND[:, :3], np.zeros(30)]))
    build(with_values(tmp_path / "unclear", (FIRST, np.zeros((30, 4)))), out, "--velocities", "0-2")
    assert "is a velocity (given by a flag) in the store" in refused(new, out, *flags.split())
    assert len(build(new, out, "--kind", "0-2=position").episodes) == 2


def test_names_that_say_position_do_not_hide_an_unrelated_action(tmp_path):
    source = with_values(tmp_path / "data", (FIRST, FIRST), (SECOND, smooth(30, 4, 7) + 2))
    described(source, action=[f"{name}.pos" for name in JOINTS])
    assert "does not in data/episode1" in refused(source, tmp_path / "store")
    assert len(build(source, tmp_path / "store", "--mix", "names").episodes) == 2


def test_an_unrelated_action_does_not_become_a_delta_beside_deltas(tmp_path):
    deltas = with_values(tmp_path / "deltas", (FIRST[:-1], np.diff(FIRST, axis=0)))
    poses = with_values(tmp_path / "poses", (SECOND, smooth(30, 4, 7) + 2))
    assert "tracks the state's change in deltas, and does not in poses" in refused([deltas, poses], tmp_path / "store")


def has_other_units(first, second, merged):
    """For five episodes of each, which the functions make from curves in radians."""
    episodes = [change(smooth(100, 14, 5 * n + seed)) for n, change in enumerate((first, second)) for seed in range(5)]
    values, spans = np.concatenate(episodes), [(f"episode{n}", slice(100 * n, 100 * n + 100)) for n in range(10)]
    groups = [
        Extents.of("data", dict(part), values, values) for part in ([spans] if merged else [spans[:5], spans[5:]])
    ]
    dimensions = [Dimension(name=f"joint{n}") for n in range(14)]
    return unit_conflict(groups, Description("", dimensions, dimensions)) is not None


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "differs"),
    [
        (lambda v: v * ([1000] * 7 + [1] * 7), lambda v: v * ([1000] * 7 + [57.3] * 7), True),
        (lambda v: v, lambda v: v * ([1] * 13 + [57.3]), True),
        (lambda v: np.c_[v[:, 1:], [3.14] * 100], lambda v: np.c_[v[:, 1:], [180] * 100], True),
        (lambda v: np.c_[v[:, 1:], v[:, 0] / 20 + 0.4], lambda v: np.c_[v[:, 1:], v[:, 0] * 50 + 400], True),
        (np.degrees, lambda v: np.c_[np.degrees(v[:, 7:]), 0.5 + 0.088 * (v[:, :7] > 0)], False),
        (np.degrees, np.degrees, False),
    ],
    ids=["beside millimetres", "one angle", "a fixed roll", "one length", "an arm that jitters at rest", "the same"],
)
def test_units_are_judged_in_each_dimension(first, second, differs, merged):
    assert has_other_units(first, second, merged) == differs
