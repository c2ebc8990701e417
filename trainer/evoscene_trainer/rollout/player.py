"""Takes one environment through its episodes, a chunk of actions at a time."""

import random
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.rollout import contract
from evoscene_trainer.rollout.contract import Observation
from evoscene_trainer.rollout.options import RolloutOptions
from evoscene_trainer.rollout.video import Film

LONGEST_EPISODE = 10_000  # In steps. Beyond this, an environment is taken to have no time limit.


class Description(NamedTuple):
    """What an environment offers, to be checked against the policy."""

    cameras: list[str]
    state_width: int
    action_width: int
    fps: float | None
    repeats_layout: bool  # Two resets with one seed gave the same observation.


class Ending(NamedTuple):
    """How an episode ended."""

    success: bool
    steps: int
    clipped_steps: int  # Those whose action lay outside the action space.


class Player:
    """Owns one environment. `start` begins an episode, and `execute` continues it."""

    def __init__(self, env: Any, options: RolloutOptions) -> None:
        self._env = env
        self._options = options
        # Only the outermost layer is asked, so that no wrapper's `step` is ever skipped.
        self._can_skip_images = hasattr(type(env), "step_without_images")
        self._camera_of_view: Mapping[str, str] = {}
        self._film: Film | None = None
        self._steps = 0
        self._clipped_steps = 0
        self._success: bool | None = None  # None until the environment says something.

    def describe(self) -> Description:
        """Looks at the first layout, twice."""
        observation = self._reset(self._options.seed)
        # Copies, since an environment may write its next observation into the same arrays.
        cameras = {name: np.array(image) for name, image in contract.read_cameras(observation).items()}
        state = contract.read_state(observation).copy()
        self._instruction(observation)

        again = self._reset(self._options.seed)
        same_images = all(map(np.array_equal, cameras.values(), contract.read_cameras(again).values()))
        repeats_layout = same_images and np.array_equal(state, contract.read_state(again))
        fps = self._options.fps or self._env.metadata.get("render_fps")
        action_width = self._env.action_space.shape[0]
        return Description(list(cameras), len(state), action_width, float(fps) if fps else None, repeats_layout)

    def start(self, seed: int, camera_of_view: Mapping[str, str], film: Film | None) -> Observation:
        """Begins an episode, and returns its first observation."""
        self._camera_of_view = camera_of_view
        self._film = film
        self._steps = 0
        self._clipped_steps = 0
        self._success = None
        observation = self._read(self._reset(seed))
        if film:
            film.add(0, observation.images.values())
        return observation

    def execute(self, actions: Float[np.ndarray, "spacing action"]) -> Observation | Ending:
        """Executes a whole chunk, unless the episode ends within it."""
        film = self._film
        for number, action in enumerate(actions, 1):
            self._steps += 1
            is_filmed = film is not None and film.wants(self._steps)
            has_images = is_filmed or number == len(actions) or not self._can_skip_images
            step = self._env.step if has_images else self._env.step_without_images
            observation, _, terminated, truncated, info = step(self._clip(action))

            has_ended = self._has_ended(info, terminated or truncated)
            if film and has_images and (is_filmed or has_ended):
                film.add(self._steps, contract.read_images(observation, self._camera_of_view).values())
            if has_ended:
                return Ending(bool(self._success), self._steps, self._clipped_steps)
        return self._read(observation)

    def video(self) -> bytes:
        """Returns the video of the episode that has just ended."""
        assert self._film is not None
        return self._film.encode()

    def _reset(self, seed: int) -> Any:
        # Many environments draw from the global generators. Unseeded, those would make a layout
        # depend on which episodes this process played before.
        random.seed(seed)
        np.random.seed(seed)
        if "torch" in sys.modules:
            sys.modules["torch"].manual_seed(seed)
        result = self._env.reset(seed=seed)
        if not isinstance(result, tuple) or len(result) != 2:
            raise EvoSceneError("The environment's `reset` does not follow Gymnasium. Return (observation, info).")
        return result[0]

    def _read(self, observation: Any) -> Observation:
        images = contract.read_images(observation, self._camera_of_view)
        return Observation(images, contract.read_state(observation), self._instruction(observation))

    def _instruction(self, observation: Any) -> str:
        return self._options.instruction or contract.read_instruction(observation, self._env)

    def _clip(self, action: Float[np.ndarray, " action"]) -> Float[np.ndarray, " action"]:
        space = self._env.action_space
        clipped = np.clip(action, space.low, space.high)
        self._clipped_steps += not np.array_equal(clipped, action)
        return clipped.astype(space.dtype)

    def _has_ended(self, info: Mapping[str, Any], is_done: bool) -> bool:
        """Notes what the step says of success. An episode ends at its first success."""
        success = contract.read_success(info)
        if success is not None:
            self._success = success
        has_ended = success or is_done or self._steps == self._options.max_steps
        if has_ended and self._success is None:
            raise contract.missing_success(info)
        if not has_ended and self._options.max_steps is None and self._steps >= LONGEST_EPISODE:
            raise EvoSceneError(
                f"An episode has not ended after {LONGEST_EPISODE:,} steps, so the environment may have no time "
                "limit. Pass --max-steps N."
            )
        return bool(has_ended)
