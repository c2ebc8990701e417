"""The measurements that are made through a served policy. Each gives one entry per unseen layout."""

from collections.abc import Callable
from itertools import islice

import numpy as np

from evoscene_client import Client
from evoscene_demo.rollout import ask_policy, move_right_arm, play
from evoscene_demo.world.expert import demonstrate
from evoscene_demo.world.tabletop import SPACING, World
from evoscene_demo.world.tasks import HideAndSeek

ROUNDS = 5
CHUNKS_PER_ROUND = 6
PUSH_METRES = 0.06


def roll_out(client: Client, task: Callable[[int], World], layouts: range, carry_prior: bool) -> dict[str, list[bool]]:
    """Plays each layout once, and records whether the policy succeeded and whether it covered the block.

    `covered` tells a policy that cannot move from one that cannot remember.
    """
    success = []
    covered = []
    for seed in layouts:
        world = task(seed)
        was_covered = False
        for _ in play(client, world, seed, carry_prior):
            if isinstance(world, HideAndSeek) and world.covered:
                was_covered = True
        success.append(bool(world.succeeded))
        covered.append(was_covered)
    return {"success": success, "covered": covered}


def drift(client: Client, layouts: range) -> dict[str, list[list[float]]]:
    """Measures the policy's action error at each chunk, while the expert repeats the memory task.

    `carried` has all 30 chunks. The other two have only the last round: `restarted` with a prior
    that begins fresh there, and `reset` with a fresh prior at every chunk.
    """
    last_round = (ROUNDS - 1) * CHUNKS_PER_ROUND
    carried = []
    restarted = []
    reset = []
    for seed in layouts:
        carried.append(_action_errors(client, seed, first_chunk=0, carry_prior=True))
        restarted.append(_action_errors(client, seed, first_chunk=last_round, carry_prior=True))
        reset.append(_action_errors(client, seed, first_chunk=last_round, carry_prior=False))
    return {"carried": carried, "restarted": restarted, "reset": reset}


def disturbances(client: Client, layouts: range) -> dict[str, dict[str, list[float | None]]]:
    """Measures `scene_surprise` at one chunk, with and without a disturbance just before that chunk.

    `pushed`: before the second, third or fourth chunk, all that stands on the table is pushed aside
    in a random direction. `moved`: before the second chunk, the block changes places with another
    cup. All else is equal in the calm and the disturbed roll-out.
    """
    pushed: dict[str, list[float | None]] = {"calm": [], "disturbed": []}
    moved: dict[str, list[float | None]] = {"calm": [], "disturbed": []}
    for seed in layouts:
        random = np.random.default_rng([seed, 1])
        angle = random.uniform(0, 2 * np.pi)
        chunks_before_push = int(random.integers(1, 4))
        places_further = int(random.integers(1, 4))

        world = _world_after(client, seed, chunks_before_push)
        pushed["calm"].append(ask_policy(client, world).scene_surprise)

        world = _world_after(client, seed, chunks_before_push)
        world.push_aside(PUSH_METRES * np.array([np.cos(angle), np.sin(angle), 0]))
        pushed["disturbed"].append(ask_policy(client, world).scene_surprise)

        world = _world_after(client, seed, chunks=1)
        moved["calm"].append(ask_policy(client, world).scene_surprise)

        world = _world_after(client, seed, chunks=1)
        world.move_block((world.place + places_further) % len(world.seats))
        moved["disturbed"].append(ask_policy(client, world).scene_surprise)
    return {"pushed": pushed, "moved": moved}


def _action_errors(client: Client, seed: int, first_chunk: int, carry_prior: bool) -> list[float]:
    """Lets the expert act, and compares the policy's actions with the expert's from `first_chunk` on."""
    world = HideAndSeek(seed)
    client.reset(seed)
    right_arm_actions = np.array(list(demonstrate(world, ROUNDS)))[:, 7:]
    errors = []
    for number, chunk in enumerate(right_arm_actions.reshape(-1, SPACING, 7)):
        if not carry_prior:
            client.reset()
        if number >= first_chunk:
            predicted = ask_policy(client, world).actions
            errors.append(float(np.abs(predicted - chunk).mean()))
        for action in chunk:
            move_right_arm(world, action)
    return errors


def _world_after(client: Client, seed: int, chunks: int) -> HideAndSeek:
    """Starts the memory task afresh, and lets the policy play so many chunks."""
    world = HideAndSeek(seed)
    for _ in islice(play(client, world, seed), SPACING * chunks):
        pass
    return world
