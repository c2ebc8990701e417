"""The measurements that are made through a served policy. Each gives one entry per unseen layout."""

from collections import defaultdict
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np

from evoscene_client import Client
from evoscene_demo.rollout import ask_policy, move_right_arm, play, succeeds
from evoscene_demo.world.arm import Point
from evoscene_demo.world.expert import demonstrate
from evoscene_demo.world.tabletop import SPACING, World
from evoscene_demo.world.tasks import HideAndSeek

ROUNDS = 5
CHUNKS_PER_ROUND = 6
PUSH_METRES = 0.06

# By layout: the surprise of a `calm` chunk, that of a `disturbed` one, and perhaps the episode's `success`.
Disturbance = dict[str, list[Any]]


def roll_out(client: Client, task: Callable[[int], World], layouts: range, carry_prior: bool) -> list[bool]:
    """Plays each layout once, and records whether the policy succeeded."""
    return [succeeds(client, task(seed), seed, carry_prior) for seed in layouts]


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


def disturbances(client: Client, layouts: range) -> dict[str, Disturbance]:
    """Disturbs the memory task just before one chunk, and lets the policy play on.

    `pushed`: before the second, third or fourth chunk, all that stands on the table is pushed aside.
    `wrong prior`: the second chunk, which has the block in view, gets the prior of another place.
    All else is equal in the calm and the disturbed roll-out.
    """
    pushed: Disturbance = defaultdict(list)
    wrong_prior: Disturbance = defaultdict(list)
    for seed in layouts:
        chunks_before, shift = draw_push(seed)
        pushed["calm"].append(ask_policy(client, _world_after(client, seed, chunks_before)).scene_surprise)
        world = _world_after(client, seed, chunks_before)
        world.push_aside(shift)
        _play_on(client, world, chunks_before, pushed)

        wrong_prior["calm"].append(ask_policy(client, _world_after(client, seed, 1)).scene_surprise)
        world = _world_after(client, seed, 1)
        other_place = (world.place + 1 + seed % 3) % len(world.seats)
        _world_after(client, seed, 1, other_place)  # The policy keeps the prior of this one.
        _play_on(client, world, 1, wrong_prior)
    return {"pushed": pushed, "wrong prior": wrong_prior}


def draw_push(seed: int) -> tuple[int, Point]:
    """Decides after how many chunks a layout is pushed, and by what."""
    random = np.random.default_rng([seed, 1])
    angle = random.uniform(0, 2 * np.pi)
    return int(random.integers(1, 4)), PUSH_METRES * np.array([np.cos(angle), np.sin(angle), 0])


def _play_on(client: Client, world: World, chunks_played: int, record: Disturbance) -> None:
    """Finishes an episode. Notes the surprise of the next chunk, and the outcome."""
    for chunk in range(chunks_played, world.step_limit // SPACING):
        reply = ask_policy(client, world)
        if chunk == chunks_played:
            record["disturbed"].append(reply.scene_surprise)
        for action in reply.actions:
            move_right_arm(world, action)
        if world.succeeded is not None:
            break
    record["success"].append(bool(world.succeeded))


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


def _world_after(client: Client, seed: int, chunks: int, place: int | None = None) -> HideAndSeek:
    """Starts the memory task afresh, and lets the policy play so many chunks."""
    world = HideAndSeek(seed, place)
    for _ in islice(play(client, world, seed), SPACING * chunks):
        pass
    return world
