"""The two pictures of an evaluation."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from evoscene_trainer.evaluation.action_scores import Actions

COLOURS = {"carried": "#1f6fd0", "fresh": "#e08a1e", "recorded": "#444444"}
LABELS = {"carried": "prior carried", "fresh": "prior reset each chunk", "recorded": "recorded"}
STYLE: Any = {"text.parse_math": False, "font.size": 8, "axes.spines.top": False, "axes.spines.right": False}
COLUMNS = 4


class Trace(NamedTuple):
    frame: int
    actions: dict[str, Actions]


@matplotlib.rc_context(STYLE)
def plot_summary(report: Mapping[str, Any], mismatches: Sequence[float], path: Path) -> None:
    figure = Figure(figsize=(12, 8), layout="constrained")
    (errors, borders), (drift, scenes) = figure.subplots(2, 2)
    _bars(errors, report["dimensions"], report["action_error"], "Mean absolute action error, in the robot's units")
    _bars(borders, report["dimensions"], report["step_across_borders"], "Mean step from one chunk to the next")
    for name in ("fresh", "carried"):
        drift.plot(report["by_place_in_chain"][name], ".-", color=COLOURS[name], label=LABELS[name])
    drift.set(title="Action error along a chain", xlabel="chunks since the reset", ylabel="normalised error", ylim=0)
    drift.legend()
    scenes.set(title="Carried prior against the corrected scene", xlabel="scene_mismatch", ylabel="chunks")
    if mismatches:
        scenes.hist(mismatches, bins=40, color=COLOURS["carried"])
        if (others := report["scene_mismatch"]["against_other_scenes"]) is not None:
            scenes.axvline(others, color=COLOURS["recorded"], linestyle="--", label="mean against other chunks' scenes")
            scenes.legend()
    else:
        scenes.text(0.5, 0.5, "No prior was carried", ha="center")
    figure.savefig(path, dpi=110)


@matplotlib.rc_context(STYLE)
def plot_episode(name: str, dimensions: Sequence[str], traces: Sequence[Trace], path: Path) -> None:
    """Each chunk is a line of its own, so that a jump at a border shows as one."""
    rows = math.ceil(len(dimensions) / COLUMNS)
    figure = Figure(figsize=(12, 0.6 + 2 * rows), layout="constrained")
    figure.suptitle(f"{name}, by frame: recorded actions (grey), and the policy's chunks with the prior carried (blue)")
    for index, dimension in enumerate(dimensions):
        axes = figure.add_subplot(rows, COLUMNS, index + 1, title=dimension)
        for kind in ("recorded", "carried"):
            gapped = [[*enumerate(t.actions[kind][:, index], t.frame), (np.nan, np.nan)] for t in traces]
            axes.plot(*np.concatenate(gapped).T, ".-", markersize=2, color=COLOURS[kind])
    figure.savefig(path, dpi=110)


def _bars(axes: Axes, dimensions: Sequence[str], series: Mapping[str, Sequence[float] | None], title: str) -> None:
    places, width = np.arange(len(dimensions)), 0.8 / len(series)
    axes.set_title(title)
    axes.set_xticks(places + 0.4, dimensions, rotation=45, ha="right")
    for number, (name, values) in enumerate(series.items()):
        if values:
            axes.bar(places + number * width, values, width, align="edge", color=COLOURS[name], label=LABELS[name])
            axes.legend()
