"""What the demo prints at its end: the losses, the policy's score, and the next steps."""

import json
from collections.abc import Sequence
from pathlib import Path

TERMS = {
    "act_fm": "flow matching of the actions",
    "geo": "depth features of a hidden view",
    "rep": "3D features of the scene now",
    "pred": "3D features at the key frames",
    "scene_fm": "the expert's future scenes",
    "outlook": "the robot's state, chunks later",
}

ON_YOUR_DATA = """\
DINOv2-small stood in for both teachers, and the policy was the small preset: this shows that the tools work, not how
well the method does. On your own episodes, with Pi3 and LingBot-Depth (a GPU is advised):

  evoscene-pipeline build-teachers YOUR_EPISODES --out my-store --stride 5
  evoscene-train my-store --out my-run --preset small"""


def summarise(metrics: Path) -> str:
    """Makes a table of each loss at the start and the end of training, from a run's metrics.jsonl."""
    steps = [json.loads(line) for line in metrics.read_text().splitlines() if line.strip()]
    lines = [f"  {'loss':<10}{'before':>9}{'after':>9}{'change':>8}"]
    for term, meaning in TERMS.items():
        key = f"loss/{term}"
        # A step whose chunks all start off the teachers' stride has no target for some terms.
        values = [step[key] for step in steps if step.get(key) is not None]
        lines.append(f"  {term:<10}{_before_and_after(values):>26}   {meaning}")
    return "\n".join(lines)


def verdict(outcomes: Sequence[bool]) -> str:
    """Says how often the policy succeeded, and adds advice unless it did so on most layouts."""
    successes = sum(outcomes)
    score = f"The policy gripped the block without touching the post on {successes} of {len(outcomes)} unseen layouts."
    if 2 * successes > len(outcomes):
        return score
    return f"{score} So short a run has not learned the task: give it more --episodes and --steps."


def _before_and_after(values: list[float]) -> str:
    """Each value is already a mean over the steps of one line of the log."""
    if len(values) < 2:
        return "too few steps"
    before = values[0]
    after = values[-1]
    change = f"{after / before - 1:+.0%}" if before != 0 else ""
    return f"{before:9.4f}{after:9.4f}{change:>8}"
