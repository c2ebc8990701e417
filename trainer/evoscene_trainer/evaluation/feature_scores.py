"""Whether a run's heads predict the teachers' features better than two answers that need no learning.

    position_mean   each view's and token's mean over the very targets that are judged
    current_scene   for `pred`: the scene now, decoded as if nothing will move

Errors are those of the losses. The prior is carried as on the robot, and not as in training.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from evoscene_schemas.format.chunks import action_chunks, target_rows
from evoscene_schemas.format.manifest import Episode
from evoscene_schemas.format.teacher import TeacherCard
from evoscene_schemas.reader.store import Store
from evoscene_trainer.evaluation.replay import Moment, ReplayData
from evoscene_trainer.policy.policy import Chunk
from evoscene_trainer.training.model import Trained

Features = Float[Tensor, "frame view token width"]


class Anchors:
    def __init__(self, run: Trained, store: Store, recording: ReplayData, episodes: Sequence[Episode]) -> None:
        self._model, self._spec, self._store = run.model, run.record.policy, store
        stored = {name: _identity(column.teacher) for name, column in store.manifest.columns.items()}
        teachers = run.record.teachers.items()
        self._columns = {role: card.name for role, card in teachers if stored.get(card.name) == _identity(card)}
        self.missing = sorted({card.name for role, card in teachers if role not in self._columns})
        self._has_features = {name: store.index.has_features(name) for name in self._columns.values()}
        self._views = [view for view in store.views if view in self._spec.views]
        self._errors: dict[str, dict[str, dict[str, list[float]]]] = defaultdict(lambda: defaultdict(dict))
        sums: dict[str, Any] = defaultdict(float)
        counts: dict[str, int] = defaultdict(int)
        for episode in episodes:
            for frame, _ in recording.starts(episode):
                for term, features in self._targets(episode, frame):
                    sums[term], counts[term] = sums[term] + features.double(), counts[term] + 1
        self._means = {term: (total / counts[term]).float() for term, total in sums.items()}

    @torch.no_grad()
    def add(self, episode: Episode, moment: Moment, chunk: Chunk) -> None:
        for term, true in self._targets(episode, moment.frame):
            distance = F.smooth_l1_loss if term == "geo" else F.l1_loss
            for name, answer in {**self._answers(term, moment, chunk), "position_mean": self._means[term]}.items():
                error = distance(answer.float().cpu().expand_as(true), true).item()
                self._errors[term][name].setdefault(episode.name, []).append(error)

    def report(self) -> dict[str, dict[str, dict[str, Any]]]:
        """By term and answer: the mean over episodes, and each episode's own for intervals."""
        by_episode = {
            term: {name: [float(np.mean(chunks)) for chunks in errors.values()] for name, errors in answers.items()}
            for term, answers in self._errors.items()
        }
        return {
            term: {name: {"mean": float(np.mean(errors)), "episodes": errors} for name, errors in answers.items()}
            for term, answers in by_episode.items()
        }

    def _answers(self, term: str, moment: Moment, chunk: Chunk) -> dict[str, Features]:
        model, spec, device = self._model, self._spec, chunk.scene.device
        views = torch.tensor([spec.views.index(view) for view in self._views], device=device)
        with torch.autocast(device.type, torch.bfloat16, chunk.hidden.dtype == torch.bfloat16):
            if term == "geo":
                images, present = model.image_tokens(chunk.hidden), chunk.present.views
                return {"model": model.depth_head(model.policy.slots.bank, images, present, chunk.scene, views)}
            now = model.decoder(chunk.scene, views)
            if term == "rep":
                return {"model": now}
            last, horizon = len(moment.actions) - 1, spec.architecture.horizon
            actions = action_chunks(moment.actions, 0, last, horizon, spec.action.dimensions)
            packed = spec.pack_state(moment.state), spec.pack_actions(actions, moment.state)
            state, recorded = (torch.tensor(array[None], device=device) for array in packed)
            future = model.predictor(state, chunk.scene, recorded)[0]
            return {"model": model.decoder(future, views), "current_scene": now}

    def _targets(self, episode: Episode, start: int) -> Iterator[tuple[str, Features]]:
        store, first = self._store, self._store.index.first_row[episode.name]
        now, *later = target_rows(start, episode.length - 1, self._spec.architecture.key_frames).tolist()
        views = [store.views.index(view) for view in self._views]
        columns = {term: self._columns.get("depth" if term == "geo" else "3d") for term in ("rep", "pred", "geo")}
        for term, column in columns.items():
            frames = later if term == "pred" else [now]
            if column and self._has_features[column][first + np.array(frames)].all():
                yield term, torch.stack([store.features(column, episode.name, frame)[views] for frame in frames])


def _identity(card: TeacherCard) -> object:
    """The same weights may have come from the Hub for one store and from a file for another."""
    return card.model_dump(exclude={"weights": {"__all__": {"hub_id"}}})
