"""Writes the README.md of an exported policy."""

import json
from pathlib import Path

from evoscene_trainer.runs.export_format import CalibrationFacts
from evoscene_trainer.runs.record import RunRecord

OFFICIAL_OWNERS = ("robbyant/", "Qwen/")  # Any other `init.weights` could be a local path.
NON_COMMERCIAL = "license: cc-by-nc-4.0"

CARD = """\
---
library_name: evoscene
pipeline_tag: robotics
tags: [evoscene, vision-language-action]
{licence}---

# An EvoScene-VLA policy

The VLM, the scene slots and the action expert of a run of [EvoScene-VLA](https://arxiv.org/abs/2605.21862): {size:,}
weights after {step:,} steps{unfinished}. This card reports no success rate.
Try the policy in simulation or at low speed first.

```
evoscene-policy serve THIS_REPOSITORY_OR_FOLDER
```

A reply holds {spacing} actions, in the units, order and frame rate of the training data. Execute them all before the
next request, and reset before each episode.{signal}

## What it was trained on

The licences of the starting weights, the data and the teachers may each limit its use.{warning}

```json
{facts}
```
"""
CALIBRATED = """

A reply's `scene_surprise` is the share of calm chunks that fitted their prior better, so a threshold of 0.99 gives
about 1% false alarms on data like the calibration's. It was calibrated on {facts}."""
UNCALIBRATED = """

This policy has no calibration, so its replies have no `scene_surprise`."""


def model_card(run: RunRecord, step: int, size: int, calibration: CalibrationFacts | None = None) -> str:
    """Returns the card's text.

    Names come from datasets, so they appear only as JSON strings in a code block, where they stay text.
    """
    spec = run.policy
    teachers = {teacher.name: teacher.licence for teacher in run.teachers.values()}
    non_commercial = run.is_non_commercial
    planned = run.length
    start = run.config.init.weights
    if start and not start.startswith(OFFICIAL_OWNERS):
        start = "other weights"
    facts = {
        "robot": spec.robot,
        "frames/s": round(spec.fps, 2) if spec.fps else None,
        "views": spec.views,
        "image": f"{spec.image_size} px, {spec.resize}",
        "state": [dimension.name for dimension in spec.state.dimensions],
        "action": [dimension.name for dimension in spec.action.dimensions],
        "carries a prior": spec.architecture.recurrent,
        "started from": start,
        "teachers": teachers,
    }
    lines = (f"  {json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in facts.items())
    return CARD.format(
        licence=f"{NON_COMMERCIAL}\n" if non_commercial else "",
        warning=" **A teacher is non-commercial, so treat this policy as non-commercial.**" if non_commercial else "",
        size=size,
        step=step,
        unfinished=f", of the {planned:,} that were planned" if planned and step < planned else "",
        signal=CALIBRATED.format(facts=calibration) if calibration else UNCALIBRATED,
        spacing=spec.architecture.spacing,
        facts="{\n" + ",\n".join(lines) + "\n}",
    )


def says_non_commercial(card: Path) -> bool:
    """Tells whether a card marks its policy as non-commercial."""
    return card.is_file() and NON_COMMERCIAL.encode() in card.read_bytes()
