"""Measures a served policy's surprise when someone moves an object in Meta-World."""

from contextlib import closing
from typing import Any

import numpy as np

from evoscene_client import Client, Reply
from evoscene_demo.closed_loop.probes import Disturbance, draw_push
from evoscene_trainer.rollout.meta_world import MetaWorld


def moved_object(client: Client, task: str, layouts: range) -> dict[str, Disturbance]:
    """Compares a calm chunk with the same one after the object was pushed aside, before the hand has it."""
    scores: Disturbance = {"calm": [], "disturbed": []}
    with closing(MetaWorld(task)) as env:
        for seed in layouts:
            chunks_before, shift = draw_push(seed)
            for case, values in scores.items():
                _start(client, env, seed, chunks_before)
                if case == "disturbed":
                    env.move_object(shift[:2])
                values.append(_ask(client, env).scene_surprise)
    return {"object moved": scores}


def _start(client: Client, env: MetaWorld, seed: int, chunks: int) -> None:
    env.reset(seed=seed)
    client.reset(seed)
    for _ in range(chunks):
        for action in _ask(client, env).actions:
            env.step_without_images(np.asarray(action))


def _ask(client: Client, env: MetaWorld) -> Reply:
    observation: dict[str, Any] = env.observe()
    return client.act(observation["pixels"], observation["agent_pos"], env.task_description)
