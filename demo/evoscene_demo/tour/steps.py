"""The demo's five steps. Apart from recording and rolling out, each one runs a public command."""

import shutil
from pathlib import Path

from tqdm import trange

from evoscene_demo.commands import as_flags, run_command, serve_policy, use_one_thread
from evoscene_demo.datasets import TABLETOP_OPTIONS
from evoscene_demo.rollout import FIRST_UNSEEN, succeeds
from evoscene_demo.tour.film import film
from evoscene_demo.tour.summary import ON_YOUR_DATA, summarise, verdict
from evoscene_demo.world.recorder import record
from evoscene_demo.world.tasks import GoAround
from evoscene_schemas.errors import EvoSceneError

MARKER = ".evoscene-demo"  # This file marks a folder as the demo's.
OUTPUTS = ("episodes", "store", "run", "policy", "rollout.gif", "store.html")
TEACHER = "evoscene_demo.small_teachers:QuickDinov2"
LAYOUTS_TRIED = 20
LAYOUTS_FILMED = 4


def run_tour(out: Path, episodes: int, steps: int, seed: int) -> None:
    """Records episodes, builds a store, trains a policy and tries it, all inside the folder `out`."""
    recordings, store, run, policy, gif, page = prepare_folder(out)

    print(f"[1/5] Recording {episodes} episodes of an arm that reaches around a post, in RoboTwin's format", flush=True)
    dataset = recordings / "go_around" / "demo_randomized"
    for number in trange(episodes, unit="episode", disable=None):
        layout = (seed * episodes + number) % FIRST_UNSEEN
        record(dataset, number, GoAround(layout))

    print("\n[2/5] Building the store, with facebook/dinov2-small standing in for both teachers")
    options = as_flags(TABLETOP_OPTIONS | {"--teacher": TEACHER, "--image-size": 56})
    run_command("evoscene-pipeline", "build-teachers", dataset, "--out", store, *options)

    print("\n[3/5] Training a small policy from the store")
    use_one_thread()
    run_command("evoscene-train", store, "--out", run, "--preset", "small", "--steps", steps)

    print(f"\n[4/5] Exporting and serving it, to try it on {LAYOUTS_TRIED} layouts that it has not seen")
    run_command("evoscene-policy", "export", run, policy)
    outcomes = _try_policy(policy, gif)

    print("\n[5/5] Making the store's page")
    run_command("evoscene-pipeline", "inspect", store, "--html", page)

    print(f"\nTrained for {steps} steps on {episodes} episodes, with three cameras.\n")
    print(summarise(run / "metrics.jsonl"))
    print(f"\n{verdict(outcomes)}\n\n{ON_YOUR_DATA}\n")
    print(f"The first {LAYOUTS_FILMED} roll-outs: {gif}\nThe store's page:      {page}")


def prepare_folder(out: Path) -> list[Path]:
    """Clears the way for the demo's `OUTPUTS`, and returns their paths.

    It removes only those outputs, and only from a folder that the demo made.
    """
    if not _is_free_for_demo(out):
        raise EvoSceneError(f"{out} exists and was not made by the demo. Pass --out with a new or empty folder.")
    out.mkdir(parents=True, exist_ok=True)
    (out / MARKER).write_text(f"evoscene-demo replaces these each time it runs: {', '.join(OUTPUTS)}\n")
    paths = [out / name for name in OUTPUTS]
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
    return paths


def _is_free_for_demo(out: Path) -> bool:
    if not out.exists() or (out / MARKER).is_file():
        return True
    return out.is_dir() and not any(out.iterdir())


def _try_policy(policy: Path, gif: Path) -> list[bool]:
    """Tells on which unseen layouts the policy succeeds, and films it on the first few."""
    layouts = range(FIRST_UNSEEN, FIRST_UNSEEN + LAYOUTS_TRIED)
    with serve_policy(policy) as client:
        outcomes = [succeeds(client, GoAround(layout), seed=layout) for layout in layouts]
        worlds = [GoAround(layout) for layout in layouts[:LAYOUTS_FILMED]]
        film(client, worlds, gif, first_seed=FIRST_UNSEEN)
    return outcomes
