"""Lets a served policy control the world's right arm."""

from collections.abc import Iterator

import numpy as np

from evoscene_client import Client, Reply
from evoscene_client.robotwin import VIEWS
from evoscene_demo.world.arm import Joints
from evoscene_demo.world.tabletop import LEFT, RIGHT, World
from evoscene_demo.world.views import render

FIRST_UNSEEN = 2_000_000  # The layouts from this seed on are neither trained nor tuned on.


def ask_policy(client: Client, world: World) -> Reply:
    """Asks the policy for its next chunk of actions.

    It gets the three pictures, the arm's joints and the instruction, and nothing else of the world.
    """
    images = {VIEWS[camera]: picture for camera, picture in render(world).items()}
    return client.act(images, world.joints[RIGHT], world.instruction)


def move_right_arm(world: World, action: Joints) -> None:
    """Steps the world with these targets for the right arm, while the left arm stays where it is."""
    world.step(np.concatenate([world.joints[LEFT], action]))


def play(client: Client, world: World, seed: int, carry_prior: bool = True) -> Iterator[int]:
    """Runs the policy until the task is decided or its time is up, and yields after every step.

    `seed` decides the policy's noise. Without `carry_prior`, the policy is reset before each chunk.
    """
    client.reset(seed)
    steps = 0
    while world.succeeded is None and steps < world.step_limit:
        if not carry_prior:
            client.reset()
        for action in ask_policy(client, world).actions:
            move_right_arm(world, action)
            steps += 1
            yield steps


def succeeds(client: Client, world: World, seed: int, carry_prior: bool = True) -> bool:
    """Plays one whole episode, and tells whether the policy solved the task."""
    for _ in play(client, world, seed, carry_prior):
        pass
    return bool(world.succeeded)
