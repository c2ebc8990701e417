"""A served policy at the controls of the world's right arm."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from evoscene_client import Client, Reply
from evoscene_client.robotwin import VIEWS
from evoscene_demo.views import render
from evoscene_demo.world import RIGHT, World

FIRST_UNSEEN = 2_000_000  # The layouts from this seed on are neither trained nor tuned on.


def ask(client: Client, world: World) -> Reply:
    """The policy gets the three pictures, the arm's joints and the instruction, and nothing else of the world."""
    images = {VIEWS[camera]: picture for camera, picture in render(world).items()}
    return client.act(images, world.joints[RIGHT], world.instruction)


def move(world: World, action: Float[np.ndarray, "7"]) -> None:
    world.step(np.concatenate([world.joints[0], action]))


def play(client: Client, world: World, seed: int, carry_prior: bool = True) -> Iterator[int]:
    """Yields after every step, until the task is decided or its time is up. `seed` decides the policy's noise."""
    client.reset(seed)
    steps = 0
    while world.succeeded is None and steps < world.step_limit:
        if not carry_prior:
            client.reset()
        for action in ask(client, world).actions:
            move(world, action)
            steps += 1
            yield steps


def succeeds(client: Client, world: World, seed: int, carry_prior: bool = True) -> bool:
    for _ in play(client, world, seed, carry_prior):
        pass
    return bool(world.succeeded)
