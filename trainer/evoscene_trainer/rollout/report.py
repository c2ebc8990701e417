"""Writes a roll-out's folder, and its summary for the terminal."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.utils.intervals import wilson
from evoscene_trainer.policy.surprise import ALARM
from evoscene_trainer.rollout.episodes import Episode
from evoscene_trainer.rollout.video import SUFFIX
from evoscene_trainer.runs.files import PARTIAL, write_whole

REPORT = "report.json"
REPORT_VERSION = 1
VIDEO_NAME = re.compile(rf"(success|failure)-\d+{re.escape(SUFFIX)}")


def check_out_folder(out: Path) -> None:
    """Only an earlier roll-out may be overwritten."""
    if out.exists() and (out.is_file() or not all(map(_is_own_file, out.iterdir()))):
        raise EvoSceneError(f"{out} holds something other than a roll-out. Give another --out.")


def make_report(settings: Mapping[str, Any], episodes: Sequence[Episode], warnings: Sequence[str]) -> dict[str, Any]:
    """Returns the contents of report.json."""
    successes = sum(episode.success for episode in episodes)
    rate = wilson(successes, len(episodes))
    return {
        "format_version": REPORT_VERSION,
        **settings,
        "successes": successes,
        "success_rate": rate.value,
        "interval": [rate.low, rate.high],
        "warnings": [*warnings, *_warnings(episodes)],
        "episodes": [{**vars(episode), "video": _video_name(episode)} for episode in episodes],
    }


def write_folder(out: Path, report: Mapping[str, Any], episodes: Sequence[Episode]) -> None:
    """Replaces an earlier roll-out. The report comes last, so it never lies beside another's videos."""
    (out / REPORT).unlink(missing_ok=True)
    for path in out.iterdir():
        if VIDEO_NAME.fullmatch(path.name):
            path.unlink()
    for episode in episodes:
        name = _video_name(episode)
        if name and episode.video:
            (out / name).write_bytes(episode.video)
    write_whole(out / REPORT, json.dumps(report, indent=1))


def summary(report: Mapping[str, Any], out: Path) -> str:
    """Returns the report in a few lines."""
    episodes = report["episodes"]
    low, high = report["interval"]
    prior = "with the prior carried" if report["carries_prior"] else "with no prior carried"
    lines = [
        f"{report['environment']}, {prior}: {report['successes']} of {len(episodes)} episodes succeeded.",
        f"The success rate is {report['success_rate']:.1%}, with a 95% interval of {low:.1%} to {high:.1%}.",
    ]
    lines += _surprise_lines(episodes)
    lines += [f"Warning: {warning}" for warning in report["warnings"]]
    has_videos = any(episode["video"] for episode in episodes)
    lines.append(f"The report and the videos are in {out}." if has_videos else f"The report is in {out}.")
    return "\n".join(lines)


def _surprise_lines(episodes: Sequence[Mapping[str, Any]]) -> list[str]:
    """Says how often the signal would have raised an alarm, in the successes and in the failures."""
    figures = []
    for outcome, success in (("successes", True), ("failures", False)):
        surprises = []
        for episode in episodes:
            if episode["success"] == success:
                surprises += [value for value in episode["scene_surprise"] if value is not None]
        if surprises:
            alarms = sum(value > ALARM for value in surprises)
            figures.append(f"{alarms / len(surprises):.1%} of the chunks of {outcome}")
    if not figures:
        return []
    return [f"scene_surprise was above {ALARM} in {', and '.join(figures)}."]


def _warnings(episodes: Sequence[Episode]) -> list[str]:
    warnings = []
    if len(episodes) > 1 and len({episode.layout for episode in episodes}) == 1:
        warnings.append(
            "Every episode began with the same observation, so the rate may describe only one layout. "
            "Draw the layout from the seed of `reset`."
        )
    strays = [episode for episode in episodes if episode.state_warning]
    if strays:
        warnings.append(
            f"In {len(strays)} of {len(episodes)} episodes, the state left the range of training. "
            f"With the seed {strays[0].seed}: {strays[0].state_warning}"
        )
    return warnings


def _video_name(episode: Episode) -> str | None:
    if episode.video is None:
        return None
    outcome = "success" if episode.success else "failure"
    return f"{outcome}-{episode.seed}{SUFFIX}"


def _is_own_file(path: Path) -> bool:
    if path.name != REPORT:
        return path.name == REPORT + PARTIAL or bool(VIDEO_NAME.fullmatch(path.name))
    try:
        return {"format_version", "environment", "success_rate"} <= json.loads(path.read_bytes()).keys()
    except (ValueError, AttributeError):
        return False
