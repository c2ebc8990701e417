"""Plays the episodes, with one policy and several environments.

An episode depends on its seed alone. The policy computes each chunk by itself, since a batch would
round differently for each number of environments. Meanwhile, the other environments simulate.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tqdm import tqdm

from evoscene_trainer.policy.policy import Policy
from evoscene_trainer.rollout.contract import Observation
from evoscene_trainer.rollout.options import RolloutOptions
from evoscene_trainer.rollout.player import Ending, Player
from evoscene_trainer.rollout.video import Film
from evoscene_trainer.rollout.workers import Worker, answered


@dataclass
class Episode:
    """What is known of one episode. It is filled in while the episode is played."""

    seed: int
    layout: str = ""  # A hash of the first observation.
    instruction: str = ""  # The first one.
    success: bool = False
    steps: int = 0
    clipped_steps: int = 0
    state_warning: str | None = None  # The first one.
    scene_surprise: list[float | None] = field(default_factory=list)  # For each chunk.
    video: bytes | None = None


class Scheduler:
    """Hands the seeds to the workers, and answers their observations."""

    def __init__(
        self, policy: Policy, options: RolloutOptions, camera_of_view: Mapping[str, str], fps: float | None
    ) -> None:
        self._policy = policy
        self._options = options
        self._camera_of_view = camera_of_view
        self._fps = fps
        self._seeds = iter(options.seeds)
        self._running: dict[Worker, Episode] = {}
        self._finished: list[Episode] = []
        self._policies: dict[Worker, Policy] = {}

    def play(self, workers: Sequence[Worker]) -> list[Episode]:
        """Plays all episodes, and returns them in the order of their seeds."""
        for worker in workers:
            self._policies[worker] = self._policy.twin()
            self._start_next(worker)
        with tqdm(total=self._options.episodes, unit="episode", disable=None) as progress:
            while self._running:
                for worker in answered(self._running):
                    result = worker.receive()
                    if isinstance(result, Observation):
                        self._act(worker, result)
                        continue
                    self._finish(worker, result)
                    self._start_next(worker)
                    progress.set_postfix(successes=sum(episode.success for episode in self._finished), refresh=False)
                    progress.update()
        return sorted(self._finished, key=lambda episode: episode.seed)

    def _start_next(self, worker: Worker) -> None:
        seed = next(self._seeds, None)
        if seed is None:
            return
        self._running[worker] = Episode(seed)
        self._policies[worker].reset(seed)
        may_be_shown = self._is_shown(seed, success=True) or self._is_shown(seed, success=False)
        worker.send(Player.start, seed, self._camera_of_view, Film(self._fps) if may_be_shown else None)

    def _act(self, worker: Worker, observation: Observation) -> None:
        episode = self._running[worker]
        if not episode.layout:
            episode.layout = _fingerprint(observation)
            episode.instruction = observation.instruction
        policy = self._policies[worker]
        if self._options.reset_prior:
            policy.reset()  # The noise goes on as it would with the prior, so that only the prior differs.
        chunk = policy.infer(observation.images, observation.state, observation.instruction)
        episode.state_warning = episode.state_warning or chunk.state_warning
        episode.scene_surprise.append(chunk.scene_surprise)
        worker.send(Player.execute, chunk.actions)

    def _finish(self, worker: Worker, ending: Ending) -> None:
        episode = self._running.pop(worker)
        episode.success, episode.steps, episode.clipped_steps = ending
        self._finished.append(episode)
        if not self._is_shown(episode.seed, episode.success):
            return
        worker.send(Player.video)
        episode.video = worker.receive()
        # Episodes end out of order, so this one may take the place of a later one.
        for other in self._finished:
            if other.video and not self._is_shown(other.seed, other.success):
                other.video = None

    def _is_shown(self, seed: int, success: bool) -> bool:
        """Says whether an episode is among the first with its outcome, as far as is known."""
        earlier = sum(other.seed < seed and other.success == success for other in self._finished)
        return earlier < self._options.videos


def _fingerprint(observation: Observation) -> str:
    digest = hashlib.sha256(observation.instruction.encode())
    for array in (observation.state, *observation.images.values()):
        digest.update(array.tobytes())
    return digest.hexdigest()[:16]
