"""Lets Meta-World's scripted expert demonstrate a task. In some episodes it recovers from a disturbance."""

from collections.abc import Iterator
from contextlib import closing
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from evoscene_demo.meta_world.lerobot import Demonstration, LeRobotWriter
from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.rollout.meta_world import MetaWorld

DIMENSIONS = ("x", "y", "z", "gripper")
# A chain of training chunks may start at any of an episode's first frames, up to the spacing. On
# the robot, a hidden goal is in view of the first chunk, so it must be in view of all of those.
SPACING = 5
LONGEST_EPISODE = 250  # In steps. An expert that has not succeeded by then is stuck.
STEPS_AFTER_SUCCESS = 5
MOST_FAILURES_IN_A_ROW = 30
LAYOUTS = 5_000  # Only the seeds below this are recorded. `rollout` starts at 10,000.

DISTURBED_SHARE = 0.75  # Of the episodes.
DISTURBANCES = 3  # In each of those, at any time before the success.
DELAY = 15  # About how many steps they add, and so how far past the calm episode's end they may come.
OBJECT_SHARE = 0.15  # Of the disturbances. The others knock the hand.
OBJECT_METRES = (0.02, 0.08)
KNOCK_STEPS = (2, 7)  # The hand moves about a centimetre in each.


class Script(NamedTuple):
    """All that decides an episode."""

    number: int
    disturbed_steps: list[int]


def record(task: str, out: Path, episodes: int, recoveries: bool = True) -> None:
    """Writes so many successful episodes to the folder `out`."""
    with closing(MetaWorld(task, goal_frames=SPACING)) as env, closing(MetaWorld(task, cameras={})) as blind_env:
        writer = LeRobotWriter(out, "metaworld", env.metadata["render_fps"], DIMENSIONS, env.task_description)
        scripts = _successful_scripts(blind_env, task, recoveries)
        for script in tqdm(islice(scripts, episodes), total=episodes, unit="episode", disable=None):
            demonstration = _demonstrate(env, script)
            assert demonstration, "Taking pictures does not change the physics."
            writer.add(demonstration)
        writer.finish()


def _successful_scripts(blind_env: MetaWorld, task: str, recoveries: bool) -> Iterator[Script]:
    """Yields the episodes in which the expert succeeds. Without pictures, a try costs a tenth as much."""
    failures = 0
    for number in count():
        script = Script(number, disturbed_steps=[])
        demonstration = _demonstrate(blind_env, script)
        random = np.random.default_rng([number, 0])
        if demonstration and recoveries and random.random() < DISTURBED_SHARE:
            steps = random.integers(SPACING, max(len(demonstration.actions), SPACING) + DELAY, DISTURBANCES)
            script = Script(number, steps.tolist())
            demonstration = _demonstrate(blind_env, script)
        failures = 0 if demonstration else failures + 1
        if failures == MOST_FAILURES_IN_A_ROW:
            raise EvoSceneError(f"The scripted expert of {task} failed {failures} times in a row. Take another task.")
        if demonstration:
            yield script


def _demonstrate(env: MetaWorld, script: Script) -> Demonstration | None:
    """Plays one episode. Returns None if the expert fails."""
    random = np.random.default_rng([script.number, 1])
    observation, _ = env.reset(seed=script.number % LAYOUTS)
    demonstration = Demonstration([], [], [])
    last_step = None
    for step in range(LONGEST_EPISODE):
        if step in script.disturbed_steps and last_step is None:
            _disturb(env, random)
            observation = env.observe()
        action = env.expert_action()
        demonstration.images.append(observation["pixels"])
        demonstration.states.append(observation["agent_pos"])
        demonstration.actions.append(action)
        if step == last_step:
            return demonstration
        observation, _, _, _, info = env.step(action)
        if info["is_success"] and last_step is None:
            last_step = step + STEPS_AFTER_SUCCESS
    return None


def _disturb(env: MetaWorld, random: np.random.Generator) -> None:
    """Moves the object or knocks the hand, between two frames, so that every recorded action is the expert's."""
    angle = random.uniform(0, 2 * np.pi)
    direction = np.array([np.cos(angle), np.sin(angle)])
    if random.random() < OBJECT_SHARE and env.move_object(direction * random.uniform(*OBJECT_METRES)):
        return
    knock = env.expert_action()  # The gripper stays as it was.
    knock[:3] = [*direction, random.uniform(-0.5, 0.5)]
    for _ in range(random.integers(*KNOCK_STEPS)):
        env.step_without_images(knock)
