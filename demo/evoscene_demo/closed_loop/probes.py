"""What is measured through a served policy. Each function gives one entry per unseen layout."""

from collections.abc import Callable
from itertools import islice

import numpy as np

from evoscene_client import Client
from evoscene_demo.expert import demonstrate
from evoscene_demo.rollout import ask, move, play
from evoscene_demo.tasks import HideAndSeek
from evoscene_demo.world import SPACING, World

ROUNDS, ROUND_CHUNKS = 5, 6  # 30 chunks.
PUSH = 0.06  # Metres.


def roll_out(client: Client, task: Callable[[int], World], layouts: range, carry_prior: bool) -> dict[str, list[bool]]:
    """`covered` tells a policy that cannot move from one that cannot remember."""
    found: dict[str, list[bool]] = {"success": [], "covered": []}
    for seed in layouts:
        world = task(seed)
        steps = play(client, world, seed, carry_prior)
        covered = [isinstance(world, HideAndSeek) and world.covered for _ in steps]
        found["success"].append(bool(world.succeeded))
        found["covered"].append(any(covered))
    return found


def drift(client: Client, layouts: range) -> dict[str, list[list[float]]]:
    """The expert repeats the memory task, and the policy is asked at each chunk. Gives each chunk's action error.

    `carried` has all 30 chunks. The others go through the last round again: `restarted` with a
    prior that begins fresh there, and `reset` with a fresh one at every chunk.
    """
    found: dict[str, list[list[float]]] = {"carried": [], "restarted": [], "reset": []}
    last = (ROUNDS - 1) * ROUND_CHUNKS
    for seed in layouts:
        for name, errors in found.items():
            world = HideAndSeek(seed)
            client.reset(seed)
            errors.append([])
            for number, chunk in enumerate(demonstrate(world, ROUNDS)[:, 7:].reshape(-1, SPACING, 7)):
                if name == "reset":
                    client.reset()
                if name == "carried" or number >= last:
                    errors[-1].append(float(np.abs(ask(client, world).actions - chunk).mean()))
                for action in chunk:
                    move(world, action)
    return found


def disturbances(client: Client, layouts: range) -> dict[str, dict[str, list[float | None]]]:
    """The mismatch of one chunk of a roll-out, with and without a disturbance just before it, all else being equal.

    `pushed`: before the second, third or fourth chunk, all on the table is pushed aside in a random direction.
    `moved`: before the second chunk, the block changes places with another cup.
    """
    found: dict[str, dict[str, list[float | None]]] = {k: {"calm": [], "disturbed": []} for k in ("pushed", "moved")}
    for seed in layouts:
        random = np.random.default_rng([seed, 1])
        angle, chunks, further = random.uniform(0, 2 * np.pi), int(random.integers(1, 4)), int(random.integers(1, 4))
        for kind, cases in found.items():
            for case, scores in cases.items():
                world = HideAndSeek(seed)
                for _ in islice(play(client, world, seed), SPACING * (chunks if kind == "pushed" else 1)):
                    pass
                if case == "disturbed" and kind == "pushed":
                    world.push_aside(PUSH * np.array([np.cos(angle), np.sin(angle), 0]))
                elif case == "disturbed":
                    world.move_block((world.place + further) % len(world.seats))
                scores.append(ask(client, world).scene_mismatch)
    return found
