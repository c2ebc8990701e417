import numpy as np
import pytest

from evoscene_demo.arm import Arm
from evoscene_demo.expert import demonstrate
from evoscene_demo.views import cameras, render
from evoscene_demo.world import BLOCK, BLOCK_COLOURS, World


def test_an_arm_at_zero_lies_straight_out():
    assert Arm(1, 2).tip(np.zeros(7))[:3, 3] == pytest.approx([1 + 0.27 + 0.27 + 0.13, 2, 0.09])


def test_reaching_puts_the_fingertips_there_pointing_down():
    arm, point = Arm(0.27, -0.12), np.array([0.05, 0.2, 0.04])
    tip = arm.tip(arm.reach(point, roll=0.3, gripper=1))
    assert tip[:3, 3] == pytest.approx(point)
    assert tip[:3, 0] == pytest.approx([0, 0, -1])


@pytest.mark.parametrize("seed", range(20))
def test_the_expert_builds_the_tower_within_the_speed_limits(seed):
    world = World(seed)
    assert not world.succeeded
    for action in demonstrate(world):
        assert world.step(action) == pytest.approx(action)
    assert world.succeeded
    for level, side in enumerate(world.order):
        assert world.blocks[side].centre == pytest.approx([*world.plate[:2], (level + 0.5) * BLOCK], abs=0.01)


def test_another_layouts_actions_do_not_succeed():
    shown, other = World(0), World(1)
    for action in demonstrate(shown):
        shown.step(action)
        other.step(action)
    assert not other.succeeded


def test_a_seed_decides_the_pictures():
    world = World(1)
    first = render(world)["head_camera"]
    world.reset(2)
    assert not np.array_equal(render(world)["head_camera"], first)
    world.reset(1)
    assert np.array_equal(render(world)["head_camera"], first)


def test_each_wrist_camera_moves_with_its_own_arm():
    world = World(0)
    before = cameras(world)
    world.step(world.joint_vector + 0.2 * np.eye(14)[7])
    assert [name for name, camera in cameras(world).items() if not np.allclose(camera.pose, before[name].pose)] == [
        "right_camera"
    ]


def test_the_head_sees_the_left_block_on_the_left():
    world = World(3)
    world.step(world.joint_vector + 0.3 * np.eye(14)[0])
    picture = render(world)["head_camera"].astype(int)
    _, columns = np.nonzero(np.abs(picture - BLOCK_COLOURS[world.blocks[0].colour]).max(axis=-1) < 12)
    assert len(columns) > 50
    assert columns.max() < 160
