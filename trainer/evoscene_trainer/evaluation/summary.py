"""Turns an evaluation's report into the text that the command prints."""

from collections.abc import Mapping
from typing import Any

Report = Mapping[str, Any]

BASELINES = {"position_mean": "each position's mean", "current_scene": "assuming that nothing moves"}
COLUMN_WIDTH = 16


def summary_lines(report: Report) -> list[str]:
    """Returns the lines of the summary."""
    lines = [_headline(report), ""]
    lines += _action_table(report)
    lines += ["", _surprise_line(report)]
    if report["scene_mismatch"]:
        lines.append(_mismatch_line(report))
    lines += _feature_lines(report)
    if not report["known_by_content"]:
        lines.append(
            "Format 1 knows training episodes by their shards alone. A subset or a renamed copy would pass as new."
        )
    return lines


def _headline(report: Report) -> str:
    if report["trained_on"]:
        novelty = f"{report['trained_on']} of them TRAINED ON"
    elif report["known_by_content"]:
        novelty = "all held out"
    else:
        novelty = "none of them in the shards that it was trained on"
    episodes = len(report["episodes"])
    return f"{report['chunks']:,} chunks of {episodes:,} episodes, {novelty}. In the robot's units:"


def _action_table(report: Report) -> list[str]:
    """Makes a table with one row for each dimension of the action."""
    columns = {
        "error": report["action_error"]["carried"],
        "with no prior": report["action_error"]["fresh"],
        "step in chunk": report["step_inside_chunks"]["carried"],
        "at border": report["step_across_borders"]["carried"],
        "recorded there": report["step_across_borders"]["recorded"],
    }
    name_width = max(len(name) for name in report["dimensions"])
    header = " " * name_width
    for title in columns:
        header += title.rjust(COLUMN_WIDTH)

    rows = [header]
    for index, name in enumerate(report["dimensions"]):
        row = name.ljust(name_width)
        for values in columns.values():
            value = None if values is None else values[index]
            row += _format_number(value).rjust(COLUMN_WIDTH)
        rows.append(row)
    return rows


def _surprise_line(report: Report) -> str:
    statistics = report["scene_surprise"]
    if report["carries_prior"] and not report["calibrated"]:
        return "scene_surprise: none, since this policy has no calibration. `evoscene-policy export` makes one"
    if statistics is None:
        return "scene_surprise: no prior was carried"
    figures = []
    for threshold, share in statistics["share_above"].items():
        figures.append(f"{share:.1%} of chunks are above {threshold} ({1 - float(threshold):.0%} expected)")
    return "scene_surprise: " + ", and ".join(figures)


def _mismatch_line(report: Report) -> str:
    statistics = report["scene_mismatch"]
    figures = [f"{name} {_format_number(value)}" for name, value in statistics.items()]
    return "scene_mismatch: " + ", ".join(figures)


def _feature_lines(report: Report) -> list[str]:
    if report["anchors"] is None:
        return []
    lines = []
    for term, by_predictor in report["anchors"].items():
        means = {predictor: errors["mean"] for predictor, errors in by_predictor.items()}
        figures = [f"{predictor} {_format_number(mean)}" for predictor, mean in means.items()]
        lines.append(f"{term}: " + ", ".join(figures))
        for baseline, meaning in BASELINES.items():
            if baseline in means and means["model"] >= means[baseline]:
                lines.append(f"  The model's {term} is no better than {meaning}, which needs no learning.")
    return lines


def _format_number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"
