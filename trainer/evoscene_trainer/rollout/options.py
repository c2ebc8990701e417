"""The options of `evoscene-policy rollout`."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from evoscene_schemas.errors import EvoSceneError

MOST_DEFAULT_WORKERS = 4


@dataclass(frozen=True, kw_only=True)
class RolloutOptions:
    """What the user has said about the environment and its episodes."""

    environment: str  # metaworld/TASK, module:function or path/to/file.py:function.
    episodes: int
    seed: int  # Of the first episode.
    reset_prior: bool = False
    workers: int | None = None
    videos: int = 0  # Of each outcome.
    max_steps: int | None = None
    instruction: str | None = None
    cameras: Mapping[str, str] = field(default_factory=dict)  # The environment's camera for a view.
    fps: float | None = None

    def __post_init__(self) -> None:
        if self.fps is not None and not 0 < self.fps < math.inf:
            raise EvoSceneError(f"--fps {self.fps:g} is no frame rate. Give a number above 0.")
        if self.instruction is not None and not self.instruction.strip():
            raise EvoSceneError("--instruction is empty. Give the text of training, or leave it out.")

    @property
    def seeds(self) -> range:
        """Each episode's seed, which decides both its layout and the policy's noise."""
        return range(self.seed, self.seed + self.episodes)

    @property
    def worker_count(self) -> int:
        """How many environments run at once."""
        cores = len(os.sched_getaffinity(0))
        return min(self.workers or min(cores, MOST_DEFAULT_WORKERS), self.episodes)
