"""Replays recorded episodes through a policy: once with the prior carried, and once with it reset."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import Episode
from evoscene_schemas.reader.store import Store, open_store
from evoscene_trainer.data.replay import ReplayData
from evoscene_trainer.evaluation.action_scores import ActionScores
from evoscene_trainer.evaluation.feature_scores import FeatureScores
from evoscene_trainer.evaluation.plots import Trace, plot_episode, plot_summary
from evoscene_trainer.evaluation.signal_scores import SignalScores
from evoscene_trainer.evaluation.summary import summary_lines
from evoscene_trainer.policy.policy import Policy
from evoscene_trainer.runs.files import write_whole
from evoscene_trainer.serving.loading import load_policy

REPORT = "report.json"
SUMMARY_PLOT = "summary.png"
EPISODE_PLOT = "episode.png"
REPORT_VERSION = 1


def evaluate_policy(
    policy_location: str,
    store_location: str,
    out: Path,
    *,
    max_episodes: int | None,
    trained_too: bool,
    device: str | None,
    compile: bool,
    seed: int,
    step: str | None = None,
) -> str:
    """Evaluates a policy on a store's episodes. Writes the report and its plots, and returns a summary."""
    out = out.expanduser()
    store = open_store(store_location)
    _check_out_folder(out)
    policy, training, run = load_policy(policy_location, device, compile, step)
    data = ReplayData(store, policy.spec, training.instruction)
    trained_names = data.trained_episodes(training.stores)
    excluded_names = set() if trained_too else trained_names
    episodes = _choose_episodes(store, data, excluded_names, max_episodes)
    out.mkdir(parents=True, exist_ok=True)

    # Only a run has the heads that predict features.
    feature_scores = FeatureScores(run, store, data, episodes) if run else None
    action_scores, signal_scores, traces = _replay(policy, seed, data, episodes, feature_scores)

    report: dict[str, Any] = {
        "format_version": REPORT_VERSION,
        "episodes": [episode.name for episode in episodes],
        "step": run.step if run else None,
        "trained_on": sum(episode.name in trained_names for episode in episodes),
        "known_by_content": all(trained.marks is not None for trained in training.stores),
        "chunks": action_scores.chunks,
        "carries_prior": policy.spec.architecture.recurrent,
        "calibrated": policy.calibration is not None,
        **action_scores.report(),
        **signal_scores.report(),
        "anchors": feature_scores.report() if feature_scores else None,
    }
    by_place = report["by_place_in_chain"]
    by_place |= signal_scores.by_place(len(by_place["chunks"]))
    write_whole(out / REPORT, json.dumps(report, indent=1))
    plot_summary(report, signal_scores, out / SUMMARY_PLOT)
    plot_episode(episodes[0].name, report["dimensions"], traces, out / EPISODE_PLOT)

    lines = summary_lines(report)
    if feature_scores and feature_scores.missing_columns:
        missing = ", ".join(feature_scores.missing_columns)
        lines.append(f"Not judged, since the store lacks the run's own column: {missing}.")
    lines += ["", f"The report and its plots are in {out}."]
    return "\n".join(lines)


def _check_out_folder(out: Path) -> None:
    """Only an earlier evaluation may be overwritten."""
    if not out.exists():
        return
    own_files = (REPORT, SUMMARY_PLOT, EPISODE_PLOT)
    if out.is_file() or any(path.name not in own_files for path in out.iterdir()):
        raise EvoSceneError(f"{out} holds something other than an evaluation. Give another --out.")


def _choose_episodes(
    store: Store, data: ReplayData, excluded_names: Collection[str], max_episodes: int | None
) -> list[Episode]:
    usable = []
    for episode in store.episodes:
        if episode.name not in excluded_names and data.has_chunks(episode):
            usable.append(episode)
    if not usable:
        raise EvoSceneError(
            f"{store.folder} has no usable episode that the policy was not trained on. "
            "Give a store of other episodes, or pass --trained-too to measure the fit to these."
        )
    if not max_episodes or max_episodes >= len(usable):
        return usable
    # Take them at even intervals, so that they are spread over the store's tasks.
    return [usable[number * len(usable) // max_episodes] for number in range(max_episodes)]


def _replay(
    policy: Policy,
    seed: int,
    data: ReplayData,
    episodes: Sequence[Episode],
    feature_scores: FeatureScores | None,
) -> tuple[ActionScores, SignalScores, list[Trace]]:
    """Scores every chunk. Returns the scores, and the first episode's actions for its plot."""
    action_scores = ActionScores(policy.spec)
    signal_scores = SignalScores()
    traces = []
    # Both draw the same noise, so that only the prior differs.
    with_prior = policy.twin(seed)
    without_prior = policy.twin(seed)
    for episode in tqdm(episodes, unit="episode", disable=None):
        for recorded in data.chunks(episode):
            if recorded.place_in_chain == 0:
                with_prior.reset()
            without_prior.reset()
            prior = with_prior.prior
            carried = with_prior.infer(recorded.images, recorded.state, recorded.instruction)
            fresh = without_prior.infer(recorded.images, recorded.state, recorded.instruction)
            actions = action_scores.add(recorded, carried, fresh)
            signal_scores.add(recorded.place_in_chain, prior, carried)
            if episode is episodes[0]:
                traces.append(Trace(recorded.frame, actions))
            if feature_scores:
                feature_scores.add(episode, recorded, carried)
    return action_scores, signal_scores, traces
