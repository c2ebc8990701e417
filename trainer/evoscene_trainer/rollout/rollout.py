"""`evoscene-policy rollout`, from top to bottom."""

from collections.abc import Sequence
from pathlib import Path

from evoscene_trainer.policy.policy import Policy
from evoscene_trainer.rollout.checks import check_fit
from evoscene_trainer.rollout.episodes import Scheduler
from evoscene_trainer.rollout.options import RolloutOptions
from evoscene_trainer.rollout.player import Description, Player
from evoscene_trainer.rollout.report import check_out_folder, make_report, summary, write_folder
from evoscene_trainer.rollout.workers import Worker, start_workers
from evoscene_trainer.serving.loading import load_policy


def roll_out_policy(
    location: str, out: Path, options: RolloutOptions, *, step: str | None, device: str | None, compile: bool
) -> str:
    """Plays a policy's episodes. Writes the report and the videos, and returns a summary."""
    out = out.expanduser()
    check_out_folder(out)
    with start_workers(options) as workers:
        # The environment comes first, so that a fault in it does not wait for a large policy to load.
        description = _describe(workers)
        policy, _, run = load_policy(location, device, compile, step)
        camera_of_view = check_fit(description, policy.spec, options.cameras)
        out.mkdir(parents=True, exist_ok=True)
        scheduler = Scheduler(policy, options, camera_of_view, description.fps or policy.spec.fps)
        episodes = scheduler.play(workers)

    settings = {
        "policy": location,
        "step": run.step if run else None,
        "environment": options.environment,
        "carries_prior": policy.spec.architecture.recurrent and not options.reset_prior,
        "max_steps": options.max_steps,
        "fps": description.fps,
        "cameras": camera_of_view,
    }
    report = make_report(settings, episodes, _warnings(description, policy))
    write_folder(out, report, episodes)
    return summary(report, out)


def _describe(workers: Sequence[Worker]) -> Description:
    """Asks every worker, so that all environments have started before the first episode."""
    for worker in workers:
        worker.send(Player.describe)
    descriptions = [worker.receive() for worker in workers]
    return descriptions[0]


def _warnings(description: Description, policy: Policy) -> list[str]:
    warnings = []
    if not description.repeats_layout:
        warnings.append(
            "Two resets with the same seed gave different observations, so these results may not repeat. "
            "Draw all that is random from the seed of `reset`."
        )
    if description.fps is None and policy.spec.fps is not None:
        warnings.append(
            f"The environment states no frame rate, so it was not checked against the policy's {policy.spec.fps:g}. "
            'Set its metadata["render_fps"], or pass --fps.'
        )
    return warnings
