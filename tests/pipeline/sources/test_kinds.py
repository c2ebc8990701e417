"""What a dimension is: by the flag, the declaration, the numbers and the name, in that order."""

import json

import h5py
import numpy as np
import pytest

from evoscene_pipeline.sources import evidence, kinds
from evoscene_pipeline.sources.recording import dimensions, numbered
from evoscene_schemas.format.manifest import Flags
from evoscene_schemas.format.robot import Robot
from testkit import sources
from testkit.commands import build, refused, try_build
from testkit.sources import described, smooth, with_values


def judged(episodes, state_names=None, action_names=None):
    names = {"state": state_names, "action": action_names}
    signals = {
        key: dimensions(key, tuple(names[key] or numbered(key, values.shape[1])))
        for key, values in zip(names, episodes[0], strict=True)
    }
    robot = Robot(name=None, signals=signals, state=["state"], action=["action"])
    signs = [evidence.gather({"state": state, "action": action}, signals, ["state"]) for state, action in episodes]
    return kinds.decided("action", kinds.with_evidence(robot, signs), Flags())


def kinds_of(*arguments):
    return [dimension.kind for dimension in judged(*arguments)]


def lagging(targets, rng):
    """What a real controller makes of them."""
    state = targets.copy()
    for row in range(1, len(state)):
        state[row] = state[row - 1] + 0.4 * (targets[row - 1] - state[row - 1])
    return state + rng.normal(0, 0.002, state.shape)


@pytest.mark.parametrize("seed", range(10))
def test_noisy_positions_and_scaled_deltas_are_told_apart_in_any_order(seed):
    rng, episodes = np.random.default_rng(seed), []
    order = rng.permutation(6)
    for number in range(3):
        targets = smooth(150, 8, 3 * seed + number)
        commands = np.c_[targets[:, :3], 20 * np.diff(targets[:, 3:6], axis=0, append=targets[-1:, 3:6])]
        episodes.append((lagging(targets, rng), commands[:, order]))
    found = judged(episodes)
    assert [dimension.kind for dimension in found] == ["position" if place < 3 else "velocity" for place in order]
    assert [dimension.tracks for dimension in found] == [("state", p) if p < 3 else None for p in order]


@pytest.mark.parametrize("width", [7, 8])
def test_an_action_that_has_nothing_to_do_with_the_state_stays_unknown(width):
    found = []
    for seed in range(20):
        episodes = [
            (smooth(120, width, 10 * seed + n), np.diff(smooth(121, 7, 999 + 10 * seed + n), axis=0)) for n in range(3)
        ]
        found += kinds_of(episodes)
    assert found == ["unknown"] * 140


def test_an_action_that_tracks_a_velocity_is_one():
    names, values = ["elbow.pos", "x.vel", "vx", "wz", "ee.x", "ee.wz"], smooth(50, 6)
    expected = ["position", "velocity", "velocity", "velocity", "position", "position"]
    assert kinds_of([(values, values)], names, names) == expected


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (
            "velocity",
            "delta_x vy angular_z base_speed dyaw shoulder_pan.vel twist.linear.x jointVelocity3 ee_delta_pos",
        ),
        ("gripper", "gripper left_gripper gripper.pos kRightGripper gripper_close"),
        ("position", "elbow.pos joint_position_2"),
        ("unknown", "x wz ee.wx linear_rail_1 wrist_twist delta_robot_link gripper_link_x speed_limit_joint level"),
    ],
)
def test_only_whole_well_known_names_count(kind, names):
    names = names.split()
    assert kinds_of([(np.zeros((5, 2)), np.ones((5, len(names))))], None, names) == [kind] * len(names)


def test_the_flag_outranks_the_declaration_which_outranks_the_numbers_and_they_the_name(tmp_path):
    values = smooth(30, 4)
    source = described(with_values(tmp_path / "data", (values, values)), action=["a", "b", "delta_x", "d"])
    parts = {"both": {"start": 0, "end": 2, "absolute": False}}
    (source / "meta/modality.json").write_text(json.dumps({"action": parts}))
    output = " ".join(try_build(source, tmp_path / "store", "--kind", "a=position", "--kind", "3=unknown").split())
    assert "0 a position given by a flag 1 b velocity declared by modality.json 2 delta_x position it tracks" in output
    sample = build(source, tmp_path / "store").sample("data/episode0", 29)
    assert sample.actions[1].tolist() == pytest.approx(values[-1] * [1, 0, 1, 1])
    assert sample.has_loss[:2].tolist() == [[True] * 4, [True, True, True, False]]


@pytest.mark.parametrize(("width", "cameras", "grippers"), [(8, 1, []), (14, 1, []), (16, 3, []), (14, 3, [6, 13])])
def test_joints_are_not_split_into_arms_by_their_count(width, cameras, grippers, tmp_path):
    one = sources.take(9, width=width)
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
        file["observations/qpos"], file["action"], file["base_action"] = (
            one.joints[:-1],
            one.joints[1:],
            np.ones((9, 2)),
        )
        for position, camera in enumerate(sources.ALOHA_CAMERAS[:cameras]):
            file[f"observations/images/{camera}"] = one.images[:-1, position]
    robot = build(tmp_path / "episode_0.hdf5", tmp_path / "store").robot
    expected = ["gripper" if place in grippers else "position" for place in range(width)] + ["velocity"] * 2
    assert [dimension.kind for dimension in robot.dimensions(robot.action)] == expected


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ([[1.0, 2.0]] * 3 + [None] + [[1.0, 2.0]] * 2, "missing or non-finite value in action at row 3"),
        ([[1.0] * n for n in range(1, 7)], "does not have the same count of numbers"),
        (["[1, 2]"] * 6, "holds text"),
        (np.zeros((6, 2000)), "has over 1,024 values"),
        (None, "cannot tell which columns are the action"),
    ],
)
def test_a_faulty_action_is_never_replaced_by_another_column(action, cause, tmp_path):
    source = sources.lerobot_v2(tmp_path / "data", [sources.take(6, cameras=1)])
    decoys = {"annotation.human.action.task": [0] * 6, "action_is_pad": [False] * 6, "last_action": np.ones((6, 2))}
    sources.edit_parquet(sources.data_file(source, 0), action=action, **decoys)
    assert cause in refused(source, tmp_path / "store")


def test_a_chunk_in_each_row_gives_its_first_step_and_another_matrix_is_asked_about(tmp_path):
    steps = smooth(12, 3)
    source = with_values(tmp_path / "data", (steps[:8], steps[:8]))
    sources.edit_parquet(sources.data_file(source, 0), action=[steps[row : row + 5].tolist() for row in range(8)])
    assert np.allclose(build(source, tmp_path / "a").sample("data/episode0", 2).actions[:3], steps[2:5])
    sources.edit_parquet(sources.data_file(source, 0), action=[[[1.0, 2, 3], [4, 5, row]] for row in range(8)])
    assert "--action 'action[0]'" in refused(source, tmp_path / "b")
    assert build(source, tmp_path / "b", "--action", "action").sample("data/episode0", 7).actions[0, 5] == 7


def test_what_is_left_out_is_announced(tmp_path):
    keys = [*sources.LEROBOT_CAMERAS[:1], "observation.images.cam_high_depth"]
    source = sources.lerobot_v2(tmp_path / "data", [sources.take(4)], cameras=keys)
    sources.edit_parquet(sources.data_file(source, 0), **{"action.gripper": [0.0] * 4, "action_is_pad": [False] * 4})
    output = try_build(source, tmp_path / "store")
    assert "--camera chooses others: observation.images.cam_high_depth\n" in output
    assert "--action chooses others: action.gripper\n" in output


def test_a_camera_that_is_only_named_like_depth_is_asked_about(tmp_path):
    keys = ["observation.images.front", "observation.images.depth_cam"]
    source = sources.lerobot_v2(tmp_path / "data", [sources.take(4)], cameras=keys)
    assert "depth_cam is named like a depth map" in refused(source, tmp_path / "store")
    store = build(source, tmp_path / "store", "--camera", "front=front", "--camera", "side=depth_cam")
    assert list(map(sources.band_colour, store.sample("data/episode0", 0).images)) == [0, 1]


@pytest.mark.parametrize("flags", ["--kind state:1=velocity", "--names state=a,b.vel,c"])
@pytest.mark.parametrize("later", [False, True])
def test_an_action_that_tracks_what_a_flag_calls_a_velocity_stops_at_the_end(flags, later, tmp_path):
    values, out = smooth(30, 3), tmp_path / "store"
    source = with_values(tmp_path / "data", (values, values))
    if later:
        build(source, out)
    sample = build(out if later else source, out, *flags.split()).sample("data/episode0", 29)
    assert sample.actions[1].tolist() == pytest.approx(values[-1] * [1, 0, 1])
