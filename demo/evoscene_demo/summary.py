"""The demo's last words: what the five losses did, how the policy fared, and how to do the same on real data."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

TERMS = {
    "act_fm": "flow matching of the actions",
    "geo": "depth features of a hidden view",
    "rep": "3D features of the scene now",
    "pred": "3D features at the key frames",
    "scene_fm": "flow matching of the future scene",
}
WINDOW = 10  # Steps averaged at each end, since one step's loss depends on its noise level.

ON_YOUR_DATA = """\
DINOv2-small stood in for both teachers, and the policy was the tiny preset: this shows that the tools work, not how
well the method does. On your own episodes, with Pi3 and LingBot-Depth (a GPU is advised):

  evoscene-pipeline build-teachers YOUR_EPISODES --out my-store --stride 5
  evoscene-train my-store --out my-run --preset tiny"""


def summarise(metrics: Path) -> str:
    steps = [json.loads(line) for line in metrics.read_text().splitlines() if line.strip()]
    lines = [f"  {'loss':<10}{'before':>9}{'after':>9}{'change':>8}"]
    for term, meaning in TERMS.items():
        # A step whose chunks all start off the teachers' stride has no target for some terms.
        values = [step[f"loss/{term}"] for step in steps if step.get(f"loss/{term}") is not None]
        lines.append(f"  {term:<10}{_before_and_after(values):>26}   {meaning}")
    return "\n".join(lines)


def verdict(outcomes: Sequence[bool]) -> str:
    count = (
        f"The policy gripped the block without touching the post on {sum(outcomes)} of {len(outcomes)} unseen layouts."
    )
    if 2 * sum(outcomes) > len(outcomes):
        return count
    return f"{count} So short a run has not learned the task: give it more --episodes and --steps."


def _before_and_after(values: list[float]) -> str:
    window = min(WINDOW, len(values) // 2)
    if not window:
        return "too few steps"
    before, after = fmean(values[:window]), fmean(values[-window:])
    change = f"{after / before - 1:+.0%}" if before else ""
    return f"{before:9.4f}{after:9.4f}{change:>8}"
