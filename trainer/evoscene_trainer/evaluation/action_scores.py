"""Adds up how a policy's chunks compare with the recorded ones. Distances are mean absolute, in the robot's units."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from evoscene_trainer.evaluation.replay import Moment
from evoscene_trainer.policy.network import Scene
from evoscene_trainer.policy.policy import Chunk, scene_mismatch
from evoscene_trainer.policy.spec import PolicySpec

Actions = Float[np.ndarray, "step action"]
OTHER_SCENES = 256  # Kept from the first chunks, to show what the mismatch is between scenes that are unrelated.


class Scores:
    def __init__(self, spec: PolicySpec) -> None:
        self._spec = spec
        self._rows: dict[str, list[Actions]] = defaultdict(list)
        self._by_place: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._pairs: list[tuple[Scene, Scene]] = []  # A carried prior, and the scene that it was corrected to.
        self._before: tuple[Chunk, dict[str, Actions]] | None = None
        self.chunks = 0

    def add(self, moment: Moment, carried: Chunk, fresh: Chunk) -> dict[str, Actions]:
        """Takes the chunks of a chain in order. Returns the steps that were compared."""
        steps = min(len(moment.actions), len(carried.actions))
        found = {"recorded": moment.actions[:steps], "carried": carried.actions[:steps], "fresh": fresh.actions[:steps]}
        spread = np.array(self._spec.action.spread)
        for name, actions in found.items():
            self._rows[f"inside/{name}"].append(np.abs(np.diff(actions, axis=0)))
            if moment.place and self._before:
                self._rows[f"border/{name}"].append(np.abs(actions[:1] - self._before[1][name][-1]))
            if name != "recorded":
                error = np.abs(actions - found["recorded"])
                self._rows[f"error/{name}"].append(error)
                scaled = (error.mean(axis=0) / np.where(spread, spread, np.inf)).sum() / max(
                    np.count_nonzero(spread), 1
                )
                self._by_place[name][moment.place].append(float(scaled))
        if carried.scene_mismatch is not None:
            self._by_place["mismatch"][moment.place].append(carried.scene_mismatch)
            if self._before and self._before[0].next_prior is not None and len(self._pairs) < OTHER_SCENES:
                self._pairs.append((self._before[0].next_prior.cpu(), carried.scene.cpu()))
        self._before, self.chunks = (carried, found), self.chunks + 1
        return found

    @property
    def mismatches(self) -> list[float]:
        return [value for values in self._by_place["mismatch"].values() for value in values]

    def report(self) -> dict[str, Any]:
        places = range(len(self._by_place["carried"]))
        kinds = ("carried", "fresh", "recorded")
        return {
            "dimensions": [dimension.name for dimension in self._spec.action.dimensions],
            "action_error": {name: self._mean(f"error/{name}") for name in kinds[:2]},
            "step_inside_chunks": {name: self._mean(f"inside/{name}") for name in kinds},
            "step_across_borders": {name: self._mean(f"border/{name}") for name in kinds},
            "by_place_in_chain": {
                "chunks": [len(self._by_place["carried"][place]) for place in places],
                **{
                    name: [float(np.mean(v)) if (v := self._by_place[name].get(place)) else None for place in places]
                    for name in ("carried", "fresh", "mismatch")
                },
            },
            "scene_mismatch": self._mismatch_summary(),
        }

    def _mean(self, key: str) -> list[float] | None:
        rows = [part for part in self._rows[key] if len(part)]
        return np.concatenate(rows).mean(axis=0, dtype=np.float64).tolist() if rows else None

    def _mismatch_summary(self) -> dict[str, float | None] | None:
        if not (values := self.mismatches):
            return None
        priors, scenes = (torch.cat(part) for part in zip(*self._pairs, strict=True))
        others = [scene_mismatch(priors, scenes.roll(shift, 0)) for shift in range(1, len(scenes))]
        return {
            "mean": float(np.mean(values)),
            **{f"p{share}": float(np.percentile(values, share)) for share in (50, 95, 99)},
            "against_other_scenes": float(np.mean(others)) if others else None,
        }
