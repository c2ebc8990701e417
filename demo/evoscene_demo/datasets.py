"""Records the demonstrations of a task, and says how a store is built from them."""

import tempfile
from pathlib import Path

from tqdm import trange

from evoscene_demo.world.recorder import record
from evoscene_demo.world.tasks import TASKS
from evoscene_schemas.errors import EvoSceneError

META_WORLD = "metaworld/"
TABLETOP_EPISODES = 800
META_WORLD_EPISODES = 200
CALM_EVERY = 4  # In the other episodes of `memory`, the expert recovers from a disturbance.
# Every tenth episode of `memory` repeats the task three times, so that training meets longer chains too.
LONG_EVERY = 10
LONG_ROUNDS = 3

_RIGHT_ARM = "joint_action/right_arm,joint_action/right_gripper"
_NEXT_RIGHT_ARM = "next/joint_action/right_arm,next/joint_action/right_gripper"
# A store's first key frame is the spacing of the preset `small`, and its last is the horizon.
TABLETOP_OPTIONS: dict[str, object] = {
    "--teacher": "evoscene_demo.small_teachers:ShallowDinov2",
    "--image-size": 28,
    "--stride": 4,
    "--key-frames": "4,8",
    "--state": _RIGHT_ARM,
    "--action": _NEXT_RIGHT_ARM,
}
META_WORLD_OPTIONS: dict[str, object] = {
    "--teacher": "evoscene_demo.small_teachers:QuickDinov2",
    "--image-size": 56,
    "--stride": 5,
    "--key-frames": "5,10",
    "--velocities": "0-2",  # In some tasks, contacts hide this from the build's own evidence.
}


def is_meta_world(task: str) -> bool:
    """Tells Meta-World's tasks from those of the tabletop world, and refuses any other name."""
    if task not in TASKS and not task.startswith(META_WORLD):
        raise EvoSceneError(f"There is no task {task!r}. Choose from: {', '.join(TASKS)}, {META_WORLD}TASK.")
    return task.startswith(META_WORLD)


def build_options(task: str) -> dict[str, object]:
    """Returns the options of `build-teachers` that suit a task."""
    return META_WORLD_OPTIONS if is_meta_world(task) else TABLETOP_OPTIONS


def record_task(task: str, out: Path, episodes: int | None, recoveries: bool = True) -> None:
    """Records a task's expert: in LeRobot's format for Meta-World, and otherwise in RoboTwin's.

    The folder appears whole or not at all.
    """
    record_episodes = _record_meta_world if is_meta_world(task) else _record_tabletop
    out = out.expanduser().resolve()
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise EvoSceneError(f"{out} already holds something. Pass --out with a new or empty folder.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        draft = Path(scratch, "episodes")
        record_episodes(task, draft, episodes, recoveries)
        draft.replace(out)


def _record_tabletop(task: str, out: Path, episodes: int | None, recoveries: bool) -> None:
    needs_memory = task == "memory"
    for number in trange(episodes or TABLETOP_EPISODES, unit="episode", disable=None):
        is_long = needs_memory and number % LONG_EVERY == LONG_EVERY - 1
        disturbed = needs_memory and recoveries and number % CALM_EVERY > 0
        record(out, number, TASKS[task](number), LONG_ROUNDS if is_long else 1, disturbed)


def _record_meta_world(task: str, out: Path, episodes: int | None, recoveries: bool) -> None:
    from evoscene_trainer.rollout.extra import missing_extra

    try:
        from evoscene_demo.meta_world import recorder
    except ModuleNotFoundError as error:
        raise missing_extra(error) from None
    recorder.record(task.removeprefix(META_WORLD), out, episodes or META_WORLD_EPISODES, recoveries)
