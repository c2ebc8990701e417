"""Collects what a policy's signal says of recorded chunks, in which nothing was disturbed."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch

from evoscene_trainer.policy.memory import Scene
from evoscene_trainer.policy.policy import Chunk, scene_mismatch
from evoscene_trainer.policy.surprise import ALARM

PERCENTILES = (50, 95, 99)
THRESHOLDS = (0.9, ALARM)
# This many of the first scenes are kept, to show what the mismatch is between unrelated scenes.
KEPT_SCENES = 256


class SignalScores:
    """Adds up `scene_surprise`, and the `scene_mismatch` of format 1, over many chunks."""

    def __init__(self) -> None:
        self.surprises: list[float] = []
        self.mismatches: list[float] = []
        # By "surprise" or "mismatch", and then by place in the chain:
        self._by_place: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        # Carried priors, and the scenes that they were corrected to:
        self._priors: list[Scene] = []
        self._scenes: list[Scene] = []

    def add(self, place: int, prior: Scene | None, chunk: Chunk) -> None:
        """Notes the signal of a chunk that was computed from `prior`."""
        if chunk.scene_surprise is not None:
            self.surprises.append(chunk.scene_surprise)
            self._by_place["surprise"][place].append(chunk.scene_surprise)
        if chunk.scene_mismatch is not None and prior is not None:
            self.mismatches.append(chunk.scene_mismatch)
            self._by_place["mismatch"][place].append(chunk.scene_mismatch)
            if len(self._scenes) < KEPT_SCENES:
                self._priors.append(prior.cpu())
                self._scenes.append(chunk.scene.cpu())

    def by_place(self, places: int) -> dict[str, list[float | None]]:
        """Returns the mean of each signal at each place in the chain."""
        report: dict[str, list[float | None]] = {}
        for name in ("surprise", "mismatch"):
            report[name] = []
            for place in range(places):
                values = self._by_place[name][place]
                report[name].append(float(np.mean(values)) if values else None)
        return report

    def report(self) -> dict[str, Any]:
        """Returns the scores, as they stand in `report.json`."""
        return {"scene_surprise": self._report_surprise(), "scene_mismatch": self._report_mismatch()}

    def _report_surprise(self) -> dict[str, Any] | None:
        if not self.surprises:
            return None
        surprises = np.array(self.surprises)
        share_above = {str(threshold): float(np.mean(surprises > threshold)) for threshold in THRESHOLDS}
        return {"chunks": len(surprises), "mean": float(surprises.mean()), "share_above": share_above}

    def _report_mismatch(self) -> dict[str, float | None] | None:
        if not self.mismatches:
            return None
        report: dict[str, float | None] = {"mean": float(np.mean(self.mismatches))}
        for percentile in PERCENTILES:
            report[f"p{percentile}"] = float(np.percentile(self.mismatches, percentile))

        priors = torch.cat(self._priors)
        scenes = torch.cat(self._scenes)
        unrelated = []
        for shift in range(1, len(scenes)):  # Pairs each prior with the scene of every other chunk.
            unrelated.append(scene_mismatch(priors, scenes.roll(shift, 0)))
        report["against_other_scenes"] = float(np.mean(unrelated)) if unrelated else None
        return report
