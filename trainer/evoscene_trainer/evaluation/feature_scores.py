"""Measures whether a run's heads predict the teachers' features better than two simple baselines.

Neither baseline needs any learning:

    position_mean   each view's and token's mean over the very targets that are judged
    current_scene   for `pred`: the scene now, decoded as if nothing will move

The errors are those of the losses, but in the teacher's own units, and not standardised. The prior
is carried as on the robot, and not as in training.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from evoscene_schemas.format.chunks import action_chunks, target_rows
from evoscene_schemas.format.manifest import Episode
from evoscene_schemas.format.teacher import Role, TeacherCard
from evoscene_schemas.reader.store import Store
from evoscene_trainer.data.replay import RecordedChunk, ReplayData
from evoscene_trainer.policy.policy import Chunk

if TYPE_CHECKING:
    from evoscene_trainer.training.model import Trained

Features = Float[Tensor, "frame view token width"]
ErrorsByEpisode = dict[str, list[float]]

TEACHER_OF_TERM: dict[str, Role] = {"rep": "3d", "pred": "3d", "geo": "depth"}


class FeatureScores:
    """Adds up the errors of the model and of the baselines, for the terms `rep`, `pred` and `geo`."""

    def __init__(self, run: "Trained", store: Store, data: ReplayData, episodes: Sequence[Episode]) -> None:
        self._model = run.model
        self._spec = run.record.policy
        self._store = store
        self._views = [view for view in store.views if view in self._spec.views]

        self._columns: dict[Role, str] = {}
        missing = set()
        for role, teacher in run.record.teachers.items():
            if _has_teacher(store, teacher):
                self._columns[role] = teacher.name
            else:
                missing.add(teacher.name)
        self.missing_columns = sorted(missing)
        self._has_features = {name: store.index.has_features(name) for name in self._columns.values()}

        self._position_means = self._mean_targets(data, episodes)
        # By term, and then by who predicted: the model or a baseline.
        self._errors: dict[str, dict[str, ErrorsByEpisode]] = defaultdict(lambda: defaultdict(dict))

    @torch.no_grad()
    def add(self, episode: Episode, recorded: RecordedChunk, chunk: Chunk) -> None:
        """Scores one chunk, on each term for which the store has its targets."""
        for term, target in self._targets(episode, recorded.frame):
            distance = F.smooth_l1_loss if term == "geo" else F.l1_loss
            predictions = self._predictions(term, recorded, chunk)
            predictions["position_mean"] = self._position_means[term]
            for predictor, features in predictions.items():
                error = distance(features.float().cpu().expand_as(target), target).item()
                self._errors[term][predictor].setdefault(episode.name, []).append(error)

    def report(self) -> dict[str, dict[str, dict[str, Any]]]:
        """Returns the mean error over episodes, by term and by who predicted.

        Each episode's own error is given too, so that a reader can compute confidence intervals.
        """
        report: dict[str, dict[str, dict[str, Any]]] = {}
        for term, by_predictor in self._errors.items():
            report[term] = {}
            for predictor, by_episode in by_predictor.items():
                means = [float(np.mean(errors)) for errors in by_episode.values()]
                report[term][predictor] = {"mean": float(np.mean(means)), "episodes": means}
        return report

    def _mean_targets(self, data: ReplayData, episodes: Sequence[Episode]) -> dict[str, Features]:
        sums: dict[str, Any] = defaultdict(float)
        counts: dict[str, int] = defaultdict(int)
        for episode in episodes:
            for start in data.starts(episode):
                for term, target in self._targets(episode, start.frame):
                    sums[term] = sums[term] + target.double()
                    counts[term] += 1
        return {term: (total / counts[term]).float() for term, total in sums.items()}

    def _predictions(self, term: str, recorded: RecordedChunk, chunk: Chunk) -> dict[str, Features]:
        """Runs the head of one term. For `pred`, it also gives the baseline `current_scene`."""
        model = self._model
        device = chunk.scene.device
        view_indices = [self._spec.views.index(view) for view in self._views]
        views = torch.tensor(view_indices, device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=chunk.hidden.dtype == torch.bfloat16):
            if term == "geo":
                images = model.image_tokens(chunk.hidden)
                bank = model.policy.slots.bank
                return {"model": model.depth_head(bank, images, chunk.present.views, chunk.scene, views)}
            now = model.decoder(chunk.scene, views)
            if term == "rep":
                return {"model": now}
            future_scenes = self._predict_future(recorded, chunk)
            return {"model": model.decoder(future_scenes, views), "current_scene": now}

    def _predict_future(self, recorded: RecordedChunk, chunk: Chunk) -> Float[Tensor, "key_frame slot width"]:
        """Runs the Scene Predictor on the recorded actions."""
        spec = self._spec
        device = chunk.scene.device
        last_step = len(recorded.actions) - 1
        actions = action_chunks(recorded.actions, 0, last_step, spec.architecture.horizon, spec.action.dimensions)
        packed_state = torch.tensor(spec.pack_state(recorded.state)[None], device=device)
        packed_actions = torch.tensor(spec.pack_actions(actions, recorded.state)[None], device=device)
        return self._model.predictor(packed_state, chunk.scene, packed_actions)[0]

    def _targets(self, episode: Episode, start_frame: int) -> Iterator[tuple[str, Features]]:
        """Yields the teacher's features for each term that has them all for this chunk."""
        store = self._store
        first_row = store.index.first_row[episode.name]
        key_frames = self._spec.architecture.key_frames
        now, *later = target_rows(start_frame, episode.length - 1, key_frames).tolist()
        views = [store.views.index(view) for view in self._views]
        for term, role in TEACHER_OF_TERM.items():
            if role not in self._columns:
                continue
            column = self._columns[role]
            frames = later if term == "pred" else [now]
            if self._has_features[column][first_row + np.array(frames)].all():
                features = [store.features(column, episode.name, frame)[views] for frame in frames]
                yield term, torch.stack(features)


def _has_teacher(store: Store, teacher: TeacherCard) -> bool:
    column = store.manifest.columns.get(teacher.name)
    return column is not None and _identity(column.teacher) == _identity(teacher)


def _identity(teacher: TeacherCard) -> object:
    """The same weights may have come from the Hub for one store and from a file for another."""
    return teacher.model_dump(exclude={"weights": {"__all__": {"hub_id"}}})
