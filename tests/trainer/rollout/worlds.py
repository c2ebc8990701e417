"""Small Gymnasium environments that fit the `exported` policy. Workers import this file, so it has no torch."""

import json
import os
import time
from pathlib import Path

import gymnasium
import numpy as np

CAMERAS = ("cam_high", "cam_left_wrist", "cam_right_wrist")
WIDTH = 14
LIMIT = 10  # Steps.


class Walk(gymnasium.Env):
    """The first joint must walk `seed % 15 + 1` units, by at most one a step. Only the images show how far."""

    task_description = "walk to the goal"

    def __init__(self, cameras=CAMERAS, state_width=WIDTH, action_width=WIDTH, fps=30, limit=LIMIT):
        self.cameras, self.state_width, self.limit = cameras, state_width, limit
        self.metadata = {"render_fps": fps}
        self.action_space = gymnasium.spaces.Box(-1, 1, (action_width,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seed, self.goal, self.steps = seed, seed % 15 + 1, 0
        self.state = np.zeros(self.state_width, np.float32)
        self.noise = np.random.randint(0, 40, (24, 32, 3), np.uint8)  # From the global generator, on purpose.
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.state = self.state + action
        self.steps += 1
        return self.observe(), 0.0, False, self.steps == self.limit, self.info()

    def info(self):
        return {"is_success": self.state[0] >= self.goal}

    def observe(self):
        image = self.noise + np.uint8(self.steps % 10 * 20)
        image[0, 0] = self.goal
        return {"pixels": dict.fromkeys(self.cameras, image), "agent_pos": self.state}


class Logged(Walk):
    """Writes each episode's actions to a file. Even seeds succeed at step 7, and take longer."""

    def step(self, action):
        with Path(os.environ["WALK_LOG"], f"{self.seed}.jsonl").open("a") as log:
            print(json.dumps(action.tolist()), file=log)
        time.sleep(0.02 * (self.seed % 2 == 0))
        return super().step(action)

    def info(self):
        return {"success": float(self.seed % 2 == 0 and self.steps == 7)}


class Silent(Walk):
    def info(self):
        return {"distance": 1.0}


class Broken(Walk):
    def step(self, action):
        raise ZeroDivisionError("the simulator's own words")


class Crashing(Walk):
    def step(self, action):
        os._exit(7)


class Unseeded(Walk):
    def observe(self):
        return super().observe() | {"agent_pos": np.random.default_rng().normal(0, 0.1, WIDTH)}


class OneLayout(Walk):
    def reset(self, *, seed=None, options=None):
        np.random.seed(0)
        return super().reset(seed=0)


def narrow_state():
    return Walk(state_width=4)


def narrow_action():
    return Walk(action_width=4)


def fast():
    return Walk(fps=80)


def no_rate():
    return Walk(fps=None)


def other_cameras():
    return Walk(cameras=("sky", *CAMERAS[1:]))


def vector():
    return gymnasium.make_vec("Pendulum-v1", 2)


def discrete():
    return gymnasium.make("CartPole-v1")


def no_images():
    return gymnasium.make("Pendulum-v1")
