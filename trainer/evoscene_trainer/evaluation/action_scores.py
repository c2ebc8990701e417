"""Compares a policy's chunks with the recorded ones. Distances are mean absolute, in the robot's units.

Each chunk has three kinds of actions:

    recorded   what the robot did
    carried    the policy's, with the prior carried from the chunk before
    fresh      the policy's, with the prior reset
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from evoscene_trainer.data.replay import RecordedChunk
from evoscene_trainer.policy.policy import Chunk
from evoscene_trainer.policy.spec import PolicySpec

Actions = Float[np.ndarray, "step action"]

PREDICTED_KINDS = ("carried", "fresh")
KINDS = (*PREDICTED_KINDS, "recorded")


class ActionScores:
    """Adds up the action errors and the smoothness over many chunks."""

    def __init__(self, spec: PolicySpec) -> None:
        self._spec = spec
        self.chunks = 0
        # By kind of actions:
        self._errors: dict[str, list[Actions]] = defaultdict(list)
        self._steps_inside: dict[str, list[Actions]] = defaultdict(list)
        self._steps_across: dict[str, list[Actions]] = defaultdict(list)
        # By kind of actions, and then by place in the chain:
        self._by_place: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        # Of the chunk before:
        self._previous_actions: dict[str, Actions] | None = None

    def add(self, recorded: RecordedChunk, carried: Chunk, fresh: Chunk) -> dict[str, Actions]:
        """Scores one chunk, and returns the actions that were compared, by kind.

        The chunks of a chain must come in order.
        """
        steps = min(len(recorded.actions), len(carried.actions))
        actions = {
            "recorded": recorded.actions[:steps],
            "carried": carried.actions[:steps],
            "fresh": fresh.actions[:steps],
        }
        self._add_smoothness(actions, recorded.place_in_chain)
        self._add_errors(actions, recorded.place_in_chain)
        self._previous_actions = actions
        self.chunks += 1
        return actions

    def report(self) -> dict[str, Any]:
        """Returns the scores, as they stand in `report.json`."""
        return {
            "dimensions": [dimension.name for dimension in self._spec.action.dimensions],
            "action_error": _means_by_kind(self._errors, PREDICTED_KINDS),
            "step_inside_chunks": _means_by_kind(self._steps_inside, KINDS),
            "step_across_borders": _means_by_kind(self._steps_across, KINDS),
            "by_place_in_chain": self._report_by_place(),
        }

    def _add_smoothness(self, actions: Mapping[str, Actions], place: int) -> None:
        """Notes how far the actions move in one step: inside the chunk, and from the chunk before."""
        for kind, values in actions.items():
            self._steps_inside[kind].append(np.abs(np.diff(values, axis=0)))
            if place > 0 and self._previous_actions is not None:
                last_action = self._previous_actions[kind][-1]
                self._steps_across[kind].append(np.abs(values[:1] - last_action))

    def _add_errors(self, actions: Mapping[str, Actions], place: int) -> None:
        spread = np.array(self._spec.action.spread)
        divisor = np.where(spread, spread, np.inf)  # A dimension that never moved counts as 0.
        moving_dimensions = max(np.count_nonzero(spread), 1)
        for kind in PREDICTED_KINDS:
            error = np.abs(actions[kind] - actions["recorded"])
            self._errors[kind].append(error)
            normalised_error = (error.mean(axis=0) / divisor).sum() / moving_dimensions
            self._by_place[kind][place].append(float(normalised_error))

    def _report_by_place(self) -> dict[str, list[Any]]:
        places = range(len(self._by_place["carried"]))
        report: dict[str, list[Any]] = {}
        report["chunks"] = [len(self._by_place["carried"][place]) for place in places]
        for name in PREDICTED_KINDS:
            report[name] = [_mean_or_none(self._by_place[name].get(place)) for place in places]
        return report


def _means_by_kind(distances: Mapping[str, list[Actions]], kinds: Sequence[str]) -> dict[str, list[float] | None]:
    """Averages each dimension over all steps. A kind with no steps gets None."""
    means: dict[str, list[float] | None] = {}
    for kind in kinds:
        parts = [part for part in distances[kind] if len(part) > 0]
        if parts:
            means[kind] = np.concatenate(parts).mean(axis=0, dtype=np.float64).tolist()
        else:
            means[kind] = None
    return means


def _mean_or_none(values: Sequence[float] | None) -> float | None:
    return float(np.mean(values)) if values else None
