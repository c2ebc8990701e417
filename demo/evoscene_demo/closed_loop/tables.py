"""The measurements as Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from evoscene_demo.closed_loop.intervals import auroc, mean, wilson
from evoscene_demo.closed_loop.probes import ROUND_CHUNKS
from evoscene_demo.closed_loop.recipe import Trial

Results = Mapping[Trial, Any]


def success_table(results: Results) -> str:
    rows = []
    for trial, found in results.items():
        success, full = found["success"], results.get(trial._replace(variant="full"))
        covered = f"{np.mean(found['covered']):.1%}" if trial.task == "memory" else ""
        gap = f"{mean(np.subtract(success, full['success'], dtype=float)):+.1%}" if full and full is not found else ""
        rows.append([*trial, f"{wilson(sum(success), len(success)):.1%}", gap, covered])
    return _table(["Task", "Variant", "Seed", "Success", "Less `full`", "Covered the block"], rows)


def anchor_table(evaluations: Results) -> str:
    rows = []
    for trial, report in evaluations.items():
        for term, answers in report["anchors"].items():
            model = answers["model"]
            for name, other in answers.items():
                if other is not model:
                    gain = mean(np.subtract(other["episodes"], model["episodes"]))
                    rows.append([*trial, term, f"{model['mean']:.4f}", name, f"{other['mean']:.4f}", f"{gain:+.4f}"])
    return _table(["Task", "Variant", "Seed", "Term", "Error", "Baseline", "Its error", "Gain"], rows)


def drift_table(results: Results) -> str:
    rows = []
    for trial, found in results.items():
        carried = np.array(found["carried"])
        end = carried[:, -ROUND_CHUNKS:].mean(axis=1)
        rows.append([trial.seed, "chunks 25-30, carried from chunk 1", f"{mean(end):.4f}", ""])
        others = {
            "chunks 25-30, carried from chunk 25": found["restarted"],
            "chunks 25-30, reset at each": found["reset"],
            "chunks 7-12, carried from chunk 1": carried[:, ROUND_CHUNKS : 2 * ROUND_CHUNKS],
        }
        for name, chunks in others.items():
            errors = np.mean(chunks, axis=1)
            rows.append([trial.seed, name, f"{mean(errors):.4f}", f"{mean(end - errors):+.4f}"])
    return _table(["Seed", "Prior", "Action error", "First row less this"], rows)


def mismatch_table(results: Results) -> str:
    rows = [
        [trial.seed, kind, *(f"{np.mean(scores):.4f}" for scores in cases.values()), f"{auroc(**cases):.3f}"]
        for trial, found in results.items()
        for kind, cases in found.items()
    ]
    return _table(["Seed", "Disturbance", "Mean when calm", "When disturbed", "AUROC"], rows)


def _table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(map(str, row)) for row in (titles, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)
