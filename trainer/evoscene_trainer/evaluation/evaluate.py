"""Replays recorded episodes through a policy, once with the prior carried and once with it reset at every chunk."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.reader.store import open_store
from evoscene_trainer.evaluation.action_scores import Scores
from evoscene_trainer.evaluation.feature_scores import Anchors
from evoscene_trainer.evaluation.plots import Trace, plot_episode, plot_summary
from evoscene_trainer.evaluation.replay import ReplayData
from evoscene_trainer.runs.files import write_whole
from evoscene_trainer.serving.loading import open_with_origin

REPORT, SUMMARY_PLOT, EPISODE_PLOT = "report.json", "summary.png", "episode.png"
REPORT_VERSION = 1
BASELINES = {"position_mean": "each position's mean", "current_scene": "assuming that nothing moves"}


def evaluate_policy(
    where: str,
    location: str,
    out: Path,
    *,
    most: int | None,
    trained_too: bool,
    device: str | None,
    compile: bool,
    seed: int,
    step: str | None = None,
) -> str:
    """Writes the report and its plots, and returns the summary."""
    out, store = out.expanduser(), open_store(location)
    if out.is_file() or (out.exists() and {p.name for p in out.iterdir()} - {REPORT, SUMMARY_PLOT, EPISODE_PLOT}):
        raise EvoSceneError(f"{out} holds something other than an evaluation. Give another --out.")
    policy, training, run = open_with_origin(where, device, compile, step)
    recording = ReplayData(store, policy.spec, training.instruction)
    seen = recording.seen(training.stores)
    usable = [e for e in store.episodes if (trained_too or e.name not in seen) and any(recording.starts(e))]
    if not usable:
        raise EvoSceneError(
            f"{store.folder} has no usable episode that the policy was not trained on. Give a store of other episodes, "
            "or pass --trained-too to measure the fit to these."
        )
    count = min(most or len(usable), len(usable))
    episodes = [usable[number * len(usable) // count] for number in range(count)]  # Spread over the store's tasks.
    out.mkdir(parents=True, exist_ok=True)

    anchors = Anchors(run, store, recording, episodes) if run else None
    scores, traces = Scores(policy.spec), list[Trace]()
    carrying, forgetting = policy.twin(seed), policy.twin(seed)  # The same noise, so that only the prior differs.
    for episode in tqdm(episodes, unit="episode", disable=None):
        for moment in recording.moments(episode):
            if not moment.place:
                carrying.reset()
            forgetting.reset()
            carried, fresh = (p.infer(moment.images, moment.state, moment.instruction) for p in (carrying, forgetting))
            compared = scores.add(moment, carried, fresh)
            if episode is episodes[0]:
                traces.append(Trace(moment.frame, compared))
            if anchors:
                anchors.add(episode, moment, carried)

    report = {
        "format_version": REPORT_VERSION,
        "episodes": [episode.name for episode in episodes],
        "step": run.step if run else None,
        "trained_on": sum(episode.name in seen for episode in episodes),
        "known_by_content": all(trained.marks is not None for trained in training.stores),
        "chunks": scores.chunks,
        **scores.report(),
        "anchors": anchors.report() if anchors else None,
    }
    write_whole(out / REPORT, json.dumps(report, indent=1))
    plot_summary(report, scores.mismatches, out / SUMMARY_PLOT)
    plot_episode(episodes[0].name, report["dimensions"], traces, out / EPISODE_PLOT)
    lines = list(_summary(report))
    if anchors and anchors.missing:
        lines.append(f"Not judged, since the store lacks the run's own column: {', '.join(anchors.missing)}.")
    return "\n".join([*lines, f"\nThe report and its plots are in {out}."])


def _summary(report: Mapping[str, Any]) -> Iterator[str]:
    unseen = "all held out" if report["known_by_content"] else "none of them in the shards that it was trained on"
    seen = f"{report['trained_on']} of them TRAINED ON" if report["trained_on"] else unseen
    yield f"{report['chunks']:,} chunks of {len(report['episodes']):,} episodes, {seen}. In the robot's units:\n"
    columns = {
        "error": report["action_error"]["carried"],
        "with no prior": report["action_error"]["fresh"],
        "step in chunk": report["step_inside_chunks"]["carried"],
        "at border": report["step_across_borders"]["carried"],
        "recorded there": report["step_across_borders"]["recorded"],
    }
    width = max(map(len, report["dimensions"]))
    yield " " * width + "".join(f"{title:>16}" for title in columns)
    for index, name in enumerate(report["dimensions"]):
        yield name.ljust(width) + "".join(f"{_figure(v and v[index]):>16}" for v in columns.values())
    mismatch = ", ".join(f"{key} {_figure(value)}" for key, value in (report["scene_mismatch"] or {}).items())
    yield f"\nscene_mismatch: {mismatch or 'no prior was carried'}"
    for term, answers in (report["anchors"] or {}).items():
        yield f"{term}: " + ", ".join(f"{name} {_figure(errors['mean'])}" for name, errors in answers.items())
        for name, meaning in BASELINES.items():
            if name in answers and answers["model"]["mean"] >= answers[name]["mean"]:
                yield f"  The model's {term} is no better than {meaning}, which needs no learning."
    if not report["known_by_content"]:
        yield "Format 1 knows training episodes by their shards alone. A subset or a renamed copy would pass as new."


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"
