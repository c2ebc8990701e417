"""Draws the two pictures of an evaluation."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from evoscene_trainer.evaluation.action_scores import Actions
from evoscene_trainer.evaluation.signal_scores import SignalScores
from evoscene_trainer.evaluation.summary import Report

COLOURS = {"carried": "#1f6fd0", "fresh": "#e08a1e", "recorded": "#444444"}
LABELS = {"carried": "prior carried", "fresh": "prior reset each chunk", "recorded": "recorded"}
STYLE: Any = {
    "text.parse_math": False,
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
COLUMNS = 4
SURPRISE_BINS = 20
DPI = 110
BAR_GROUP_WIDTH = 0.8  # Of the bars of one dimension together. Dimensions are 1 apart.


class Trace(NamedTuple):
    """One chunk's actions by kind, and the frame at which the chunk starts."""

    frame: int
    actions: dict[str, Actions]


@matplotlib.rc_context(STYLE)
def plot_summary(report: Report, signal: SignalScores, path: Path) -> None:
    """Draws the errors, the jumps between chunks, the drift along a chain and the policy's signal."""
    figure = Figure(figsize=(12, 8), layout="constrained")
    (error_axes, border_axes), (drift_axes, signal_axes) = figure.subplots(2, 2)
    dimensions = report["dimensions"]
    _plot_bars(error_axes, dimensions, report["action_error"], "Mean absolute action error, in the robot's units")
    _plot_bars(border_axes, dimensions, report["step_across_borders"], "Mean step from one chunk to the next")
    _plot_drift(drift_axes, report)
    if signal.mismatches and not signal.surprises:
        _plot_mismatches(signal_axes, report, signal.mismatches)
    else:
        _plot_surprises(signal_axes, signal.surprises)
    figure.savefig(path, dpi=DPI)


@matplotlib.rc_context(STYLE)
def plot_episode(name: str, dimensions: Sequence[str], traces: Sequence[Trace], path: Path) -> None:
    """Draws one episode's recorded and predicted actions, with a panel for each dimension."""
    rows = math.ceil(len(dimensions) / COLUMNS)
    figure = Figure(figsize=(12, 0.6 + 2 * rows), layout="constrained")
    figure.suptitle(f"{name}, by frame: recorded actions (grey), and the policy's chunks with the prior carried (blue)")
    for index, dimension in enumerate(dimensions):
        axes = figure.add_subplot(rows, COLUMNS, index + 1, title=dimension)
        for kind in ("recorded", "carried"):
            frames, values = _points_with_gaps(traces, kind, index)
            axes.plot(frames, values, ".-", markersize=2, color=COLOURS[kind])
    figure.savefig(path, dpi=DPI)


def _points_with_gaps(traces: Sequence[Trace], kind: str, dimension: int) -> tuple[list[float], list[float]]:
    """A NaN after each chunk breaks the line, so that a jump at a border shows as one."""
    frames: list[float] = []
    values: list[float] = []
    for trace in traces:
        chunk_values = trace.actions[kind][:, dimension].tolist()
        frames.extend(range(trace.frame, trace.frame + len(chunk_values)))
        values.extend(chunk_values)
        frames.append(math.nan)
        values.append(math.nan)
    return frames, values


def _plot_bars(axes: Axes, dimensions: Sequence[str], series: Mapping[str, Sequence[float] | None], title: str) -> None:
    group_starts = np.arange(len(dimensions))
    width = BAR_GROUP_WIDTH / len(series)
    axes.set_title(title)
    axes.set_xticks(group_starts + BAR_GROUP_WIDTH / 2, dimensions, rotation=45, ha="right")
    for number, (kind, values) in enumerate(series.items()):
        if values:
            starts = group_starts + number * width
            axes.bar(starts, values, width, align="edge", color=COLOURS[kind], label=LABELS[kind])
            axes.legend()


def _plot_drift(axes: Axes, report: Report) -> None:
    for kind in ("fresh", "carried"):
        axes.plot(report["by_place_in_chain"][kind], ".-", color=COLOURS[kind], label=LABELS[kind])
    axes.set(title="Action error along a chain", xlabel="chunks since the reset", ylabel="normalised error", ylim=0)
    axes.legend()


def _plot_surprises(axes: Axes, surprises: Sequence[float]) -> None:
    axes.set(title="Surprise at the recorded chunks", xlabel="scene_surprise", ylabel="chunks")
    if not surprises:
        axes.text(0.5, 0.5, "No chunk had a scene_surprise", ha="center")
        return
    axes.hist(surprises, bins=SURPRISE_BINS, range=(0, 1), color=COLOURS["carried"])
    even_count = len(surprises) / SURPRISE_BINS
    axes.axhline(even_count, color=COLOURS["recorded"], linestyle="--", label="expected of calm chunks")
    axes.legend()


def _plot_mismatches(axes: Axes, report: Report, mismatches: Sequence[float]) -> None:
    axes.set(title="Carried prior against the corrected scene", xlabel="scene_mismatch", ylabel="chunks")
    axes.hist(mismatches, bins=40, color=COLOURS["carried"])
    unrelated = report["scene_mismatch"]["against_other_scenes"]
    if unrelated is not None:
        axes.axvline(unrelated, color=COLOURS["recorded"], linestyle="--", label="mean against other chunks' scenes")
        axes.legend()
