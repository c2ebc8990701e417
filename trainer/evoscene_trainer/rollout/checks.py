"""Checks that an environment fits a policy, before the first episode."""

from collections.abc import Mapping

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.mixing import rate_conflict
from evoscene_schemas.text import listing
from evoscene_trainer.policy.normalisation import Vector
from evoscene_trainer.policy.spec import PolicySpec
from evoscene_trainer.rollout.contract import ONLY_CAMERA
from evoscene_trainer.rollout.player import Description
from evoscene_trainer.serving.cameras import match_cameras


def check_fit(description: Description, spec: PolicySpec, chosen: Mapping[str, str]) -> dict[str, str]:
    """Refuses an environment that the policy cannot drive. Returns the camera for each view."""
    _check_width("state", description.state_width, spec.state)
    _check_width("action", description.action_width, spec.action)
    _check_rate(description.fps, spec.fps)
    _check_choices(chosen, description.cameras, spec)
    if description.cameras == [ONLY_CAMERA] and len(spec.views) == 1:
        return {spec.views[0]: ONLY_CAMERA}
    try:
        matches = match_cameras(description.cameras, spec, chosen)
    except EvoSceneError as error:
        cameras = listing(description.cameras)
        raise EvoSceneError(f"The environment's cameras ({cameras}) do not fit the policy. {error}") from None
    return {view: matches[view] for view in spec.views if view in matches}


def _check_width(part: str, width: int, trained: Vector) -> None:
    names = [dimension.name for dimension in trained.dimensions]
    if width != len(names):
        raise EvoSceneError(
            f"The environment's {part} has {width} values, and the policy's has {len(names)} ({listing(names)}). "
            f"Wrap the environment so that its {part} is that of training, or train on this environment's episodes."
        )


def _check_rate(fps: float | None, trained_fps: float | None) -> None:
    if fps and trained_fps and rate_conflict({fps: "the environment", trained_fps: "training"}):
        raise EvoSceneError(
            f"The environment takes {fps:g} steps a second, and the policy was trained at {trained_fps:g}. "
            "Make the environment step at that rate. If each step already is one frame of the training data, "
            f"pass --fps {trained_fps:g}."
        )


def _check_choices(chosen: Mapping[str, str], cameras: list[str], spec: PolicySpec) -> None:
    for view, camera in chosen.items():
        if view not in spec.views:
            raise EvoSceneError(f"--camera names the view {view}. Give one of the policy's: {', '.join(spec.views)}.")
        if camera not in cameras:
            raise EvoSceneError(f"--camera names the camera {camera}. Give one of these: {', '.join(cameras)}.")
