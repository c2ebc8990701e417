"""Formats the measurements as Markdown tables. A figure is a mean over the seeds, with its range."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from evoscene_demo.closed_loop.probes import CHUNKS_PER_ROUND
from evoscene_demo.closed_loop.recipe import Trial
from evoscene_schemas.utils.intervals import auroc

THRESHOLDS = (0.9, 0.99)  # Of `scene_surprise`.

Result = dict[str, Any]  # What was measured of one trial, by the measurement's name.
Results = Mapping[Trial, Result]


def all_tables(results: Results) -> dict[str, str]:
    """Returns the tables that these results fill, by their titles."""
    sections = {
        "Success, in percent": (
            ["Task", "Variant", "By seed", "Mean", "CPU-minutes of training"],
            _success_rows(results),
        ),
        "Teacher features on the held-out episodes": (
            ["Task", "Term", "Baseline", "Error below it, in percent"],
            _anchor_rows(results),
        ),
        "Disturbances. The alarms are in percent, of calm and of disturbed chunks": (
            ["Task", "Disturbance", "Success after it", "AUROC", *(f"Alarms above {value}" for value in THRESHOLDS)],
            _disturbance_rows(results),
        ),
        "A prior carried for 30 chunks": (["Chunks and prior", "Action error"], _drift_rows(results)),
    }
    return {title: _table(columns, rows) for title, (columns, rows) in sections.items() if rows}


def _success_rows(results: Results) -> list[list[str]]:
    by_variant = defaultdict(list)
    for trial, result in results.items():
        by_variant[trial.task, trial.variant].append(result)
    rows = []
    for (task, variant), seeds in by_variant.items():
        rates = [100 * np.mean(result["success"]) for result in seeds]
        minutes = np.mean([result["training_seconds"] for result in seeds]) / 60
        by_seed = ", ".join(f"{rate:.0f}" for rate in rates)
        rows.append([task, variant, by_seed, f"{np.mean(rates):.1f}", f"{minutes:.1f}"])
    return rows


def _anchor_rows(results: Results) -> list[list[str]]:
    gains = defaultdict(list)
    for trial, result in results.items():
        for term, errors in result.get("anchors", {}).items():
            for baseline in sorted(errors.keys() - {"model"}):
                gain = 1 - errors["model"]["mean"] / errors[baseline]["mean"]
                gains[trial.task, term, baseline].append(100 * gain)
    return [[*names, _over_seeds(values, ".1f")] for names, values in gains.items()]


def _disturbance_rows(results: Results) -> list[list[str]]:
    by_disturbance = defaultdict(list)
    for trial, result in results.items():
        for name, disturbance in result.get("disturbances", {}).items():
            by_disturbance[trial.task, name].append(disturbance)
    rows = []
    for names, seeds in by_disturbance.items():
        success = ""
        if "success" in seeds[0]:
            success = _over_seeds([100 * np.mean(seed["success"]) for seed in seeds], ".1f")
        rows.append([*names, success, *_signal_cells(seeds)])
    return rows


def _signal_cells(seeds: Sequence[Mapping[str, list[Any]]]) -> list[str]:
    calm = np.array([seed["calm"] for seed in seeds], float)  # [seed, layout]
    disturbed = np.array([seed["disturbed"] for seed in seeds], float)
    if np.isnan(calm).any():  # There were too few episodes to calibrate a signal.
        return [""] * (1 + len(THRESHOLDS))
    areas = [auroc(*pair).value for pair in zip(calm, disturbed, strict=True)]
    cells = [_over_seeds(areas, ".3f")]
    for threshold in THRESHOLDS:
        cells.append(f"{100 * np.mean(calm > threshold):.1f} and {100 * np.mean(disturbed > threshold):.1f}")
    return cells


def _drift_rows(results: Results) -> list[list[str]]:
    errors = defaultdict(list)
    for result in results.values():
        if "drift" not in result:
            continue
        drift = result["drift"]
        carried = np.array(drift["carried"])  # [layout, chunk]
        errors["7-12, carried from chunk 1"].append(carried[:, CHUNKS_PER_ROUND : 2 * CHUNKS_PER_ROUND].mean())
        errors["25-30, carried from chunk 1"].append(carried[:, -CHUNKS_PER_ROUND:].mean())
        errors["25-30, carried from chunk 25"].append(np.mean(drift["restarted"]))
        errors["25-30, reset at each"].append(np.mean(drift["reset"]))
    return [[name, _over_seeds(values, ".4f")] for name, values in errors.items()]


def _over_seeds(values: Sequence[float], form: str) -> str:
    return f"{np.mean(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    text_rows = [titles, *rows]
    widths = []
    for column in range(len(titles)):
        widths.append(max(len(row[column]) for row in text_rows))
    text_rows.insert(1, ["-" * width for width in widths])

    lines = []
    for row in text_rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)
