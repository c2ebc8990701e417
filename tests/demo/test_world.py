import numpy as np
import pytest

from evoscene_demo.world.arm import Arm
from evoscene_demo.world.expert import demonstrate
from evoscene_demo.world.tabletop import SPACING
from evoscene_demo.world.tasks import GoAround, HideAndSeek
from evoscene_demo.world.views import cameras, render


def planned_actions(world):
    return np.array(list(demonstrate(world)))


def test_an_arm_at_zero_lies_straight_out():
    assert Arm(1, 2).tip(np.zeros(7))[:3, 3] == pytest.approx([1 + 0.27 + 0.27 + 0.13, 2, 0.09])


def test_reaching_puts_the_fingertips_there_pointing_down():
    arm, point = Arm(0.27, -0.12), np.array([0.05, 0.2, 0.04])
    tip = arm.tip(arm.reach(point, roll=0.3, gripper=1))
    assert tip[:3, 3] == pytest.approx(point)
    assert tip[:3, 0] == pytest.approx([0, 0, -1])


def after(world, actions):
    for action in actions:
        world.step(action)
    return world


def block_columns(world):
    picture = render(world)["head_camera"].astype(int)
    return np.nonzero(np.abs(picture - world.block_colour).max(axis=-1) < 25)[1]


@pytest.mark.parametrize("task", [GoAround, HideAndSeek])
def test_the_expert_succeeds_within_the_speed_and_time_limits(task):
    for seed in range(40):
        world = task(seed)
        actions = planned_actions(world)
        assert world.succeeded is None and len(actions) < task.step_limit
        for action in actions:
            assert world.step(action) == pytest.approx(action)
        assert world.succeeded


@pytest.mark.parametrize("seed", range(10))
def test_both_routes_pass_the_post_and_their_mean_hits_it(seed):
    routes = []
    for side in (-1, 1):
        world = GoAround(seed)
        world.side = side
        routes.append(planned_actions(world))
        assert after(world, routes[-1]).succeeded
    assert after(GoAround(seed), np.mean(routes, axis=0)).succeeded is False


def test_routes_and_places_are_equally_likely():
    assert np.mean([GoAround(seed).side for seed in range(1000)]) == pytest.approx(0, abs=0.1)
    assert np.bincount([HideAndSeek(seed).place for seed in range(1000)]) == pytest.approx([250] * 4, abs=45)


@pytest.mark.parametrize("place", range(4))
def test_the_block_is_in_view_wherever_a_chain_starts(place):
    for seed in range(8):
        world = HideAndSeek(seed, place)
        for action in planned_actions(world)[:SPACING]:
            assert len(block_columns(world)) > 20
            world.step(action)


@pytest.mark.parametrize("seed", range(3))
def test_every_chain_meets_a_moment_with_no_trace_of_the_place(seed):
    """For five frames in a row the four places give the same state and pixels. Only then do the actions part."""
    worlds = [HideAndSeek(seed, place) for place in range(4)]
    plans, alike = [planned_actions(world) for world in worlds], []
    for frame in range(16):
        first, *others = (np.concatenate([*map(np.ravel, render(w).values()), w.joint_vector]) for w in worlds)
        if all(np.allclose(first, other, rtol=0, atol=1e-9) for other in others):
            alike.append(frame)
        for world, plan in zip(worlds, plans, strict=True):
            world.step(plan[frame])
    assert alike == [10, 11, 12, 13, 14]
    assert [bool(np.ptp(plans, axis=0)[frame].max() > 1e-9) for frame in alike] == [False] * 4 + [True]


def test_a_cup_that_is_put_down_askew_leaves_no_trace_either():
    actions = planned_actions(HideAndSeek(0))[:10]
    askew = actions + 0.05 * np.eye(14)[7] * (np.arange(10) < 7)[:, None]
    exact, rough = (render(after(HideAndSeek(0), moves)) for moves in (actions, askew))
    assert all(np.array_equal(exact[camera], rough[camera]) for camera in exact)


def test_only_coming_back_to_the_right_cup_succeeds():
    plans = [planned_actions(HideAndSeek(5, place)) for place in range(4)]
    verdicts = [after(HideAndSeek(5, 2), [*plans[2][:14], *plan[14:]]).succeeded for plan in plans]
    assert verdicts == [False, False, True, False]
    assert after(HideAndSeek(5, 2), plans[1]).succeeded is False  # The block was never covered.
    assert after(HideAndSeek(5, 2), [*plans[2][:6], *plans[2][17:]]).succeeded is False  # The hand never withdrew.


def test_moving_the_block_gives_the_layout_with_that_place():
    world = HideAndSeek(1, 0)
    world.move_block(3)
    assert np.array_equal(render(world)["head_camera"], render(HideAndSeek(1, 3))["head_camera"])


def test_a_seed_decides_the_pictures():
    first, other, again = (render(GoAround(seed))["head_camera"] for seed in (1, 2, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_each_wrist_camera_moves_with_its_own_arm():
    world = GoAround(0)
    before = cameras(world)
    world.step(world.joint_vector + 0.2 * np.eye(14)[7])
    moved = [name for name, camera in cameras(world).items() if not np.allclose(camera.pose, before[name].pose)]
    assert moved == ["right_camera"]


def test_the_head_sees_the_left_place_on_the_left():
    assert block_columns(HideAndSeek(3, 0)).max() < block_columns(HideAndSeek(3, 1)).min()


@pytest.mark.parametrize("step", [4, 8, 12])
def test_the_expert_recovers_from_a_push_that_its_first_plan_would_miss(step):
    outcomes = []
    for follow in (demonstrate, planned_actions):
        world = HideAndSeek(2)
        for number, action in enumerate(follow(world), 1):
            world.step(action)
            if number == step:
                world.push_aside(np.array([0.06, 0, 0]))
        outcomes.append(bool(world.succeeded))
    assert outcomes == [True, False]
