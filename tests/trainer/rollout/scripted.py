"""Takes a scripted stand-in for a policy through the real loop."""

from types import SimpleNamespace

from evoscene_trainer.rollout.episodes import Scheduler
from evoscene_trainer.rollout.options import RolloutOptions
from evoscene_trainer.rollout.workers import start_workers


class Scripted:
    """`script(seed, images, state, is_first_chunk)` returns a chunk of actions."""

    def __init__(self, script):
        self.script = script

    def twin(self):
        return Scripted(self.script)

    def reset(self, seed):
        self.seed, self.is_first_chunk = seed, True

    def infer(self, images, state, instruction):
        actions = self.script(self.seed, images, state, self.is_first_chunk)
        self.is_first_chunk = False
        return SimpleNamespace(actions=actions, state_warning=None, scene_surprise=None)


def play(script, camera_of_view, **settings):
    options = RolloutOptions(**settings)
    with start_workers(options) as workers:
        return Scheduler(Scripted(script), options, camera_of_view, fps=None).play(workers)
