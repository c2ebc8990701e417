"""Formats the measurements as Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from evoscene_demo.closed_loop.probes import CHUNKS_PER_ROUND
from evoscene_demo.closed_loop.recipe import Trial
from evoscene_schemas.utils.intervals import auroc, mean, wilson

Results = Mapping[Trial, Mapping[str, list[bool]]]  # What `probes.roll_out` gave for each trial.


def success_table(results: Results) -> str:
    """Shows each trial's success rate, and its gap to the `full` variant on the same layouts."""
    rows = []
    for trial, result in results.items():
        success = result["success"]
        success_rate = f"{wilson(sum(success), len(success)):.1%}"

        gap = ""
        full_trial = trial._replace(variant="full")
        if trial != full_trial and full_trial in results:
            differences = np.subtract(success, results[full_trial]["success"], dtype=float)
            gap = f"{mean(differences):+.1%}"

        covered = ""
        if trial.task == "memory":
            covered = f"{np.mean(result['covered']):.1%}"
        rows.append([*trial, success_rate, gap, covered])
    return _table(["Task", "Variant", "Seed", "Success", "Less `full`", "Covered the block"], rows)


def anchor_table(trial: Trial, report: Mapping[str, Any]) -> str:
    """Compares the model's error on the teacher's features with that of each baseline.

    `report` is the report.json of `evoscene-policy evaluate`.
    """
    rows = []
    for term, errors in report["anchors"].items():
        model = errors["model"]
        for name, baseline in errors.items():
            if name == "model":
                continue
            gain = mean(np.subtract(baseline["episodes"], model["episodes"]))
            rows.append([*trial, term, f"{model['mean']:.4f}", name, f"{baseline['mean']:.4f}", f"{gain:+.4f}"])
    return _table(["Task", "Variant", "Seed", "Term", "Error", "Baseline", "Its error", "Gain"], rows)


def drift_table(trial: Trial, result: Mapping[str, Any]) -> str:
    """Compares the action error of a long-carried prior with that of younger ones, from `probes.drift`."""
    carried = np.array(result["carried"])  # [layout, chunk]
    last_round = carried[:, -CHUNKS_PER_ROUND:].mean(axis=1)
    rows = [[trial.seed, "chunks 25-30, carried from chunk 1", f"{mean(last_round):.4f}", ""]]
    comparisons = {
        "chunks 25-30, carried from chunk 25": result["restarted"],
        "chunks 25-30, reset at each": result["reset"],
        "chunks 7-12, carried from chunk 1": carried[:, CHUNKS_PER_ROUND : 2 * CHUNKS_PER_ROUND],
    }
    for name, chunk_errors in comparisons.items():
        errors = np.mean(chunk_errors, axis=1)
        rows.append([trial.seed, name, f"{mean(errors):.4f}", f"{mean(last_round - errors):+.4f}"])
    return _table(["Seed", "Prior", "Action error", "First row less this"], rows)


def mismatch_table(trial: Trial, result: Mapping[str, Any]) -> str:
    """Shows how well `scene_surprise` tells disturbed chunks from calm ones, from `probes.disturbances`."""
    rows = []
    for disturbance, scores in result.items():
        calm = scores["calm"]
        disturbed = scores["disturbed"]
        means = [f"{np.mean(calm):.4f}", f"{np.mean(disturbed):.4f}"]
        rows.append([trial.seed, disturbance, *means, f"{auroc(calm, disturbed):.3f}"])
    return _table(["Seed", "Disturbance", "Mean when calm", "When disturbed", "AUROC"], rows)


def _table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text_rows = [list(titles)]
    for row in rows:
        text_rows.append([str(cell) for cell in row])

    widths = []
    for column in range(len(titles)):
        widths.append(max(len(row[column]) for row in text_rows))
    text_rows.insert(1, ["-" * width for width in widths])

    lines = []
    for row in text_rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)
