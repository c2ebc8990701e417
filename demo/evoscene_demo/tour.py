"""Record, build, train, export, serve and roll out. All but the first and the last are the public commands."""

import shutil
from pathlib import Path

from tqdm import trange

from evoscene_demo.commands import as_options, run_command, served, use_one_thread
from evoscene_demo.film import film
from evoscene_demo.recorder import record
from evoscene_demo.rollout import FIRST_UNSEEN, succeeds
from evoscene_demo.summary import ON_YOUR_DATA, summarise, verdict
from evoscene_demo.tasks import GoAround
from evoscene_demo.training import KEY_FRAMES, TRAINING
from evoscene_schemas.errors import EvoSceneError

MARKER = ".evoscene-demo"
PARTS = ("episodes", "store", "run", "policy", "rollout.gif", "store.html")
TEACHER = "evoscene_demo.small_teachers:SmallDinov2"
TRIED, FILMED = 20, 4  # Layouts.


def tour(out: Path, episodes: int, steps: int, seed: int) -> None:
    recordings, store, run, policy, gif, page = claim(out)

    print(f"[1/5] Recording {episodes} episodes of an arm that reaches around a post, in RoboTwin's format", flush=True)
    task = recordings / "go_around" / "demo_randomized"
    layouts = [(seed * episodes + number) % FIRST_UNSEEN for number in range(episodes)]
    for number in trange(episodes, unit="episode", disable=None):
        record(task, number, GoAround(layouts[number]))

    print("\n[2/5] Building the store, with facebook/dinov2-small standing in for both teachers")
    options = ("--teacher", TEACHER, "--image-size", 84, "--stride", 4, "--key-frames", KEY_FRAMES)
    run_command("evoscene-pipeline", "build-teachers", task, "--out", store, *options)

    print("\n[3/5] Training a tiny policy from the store")
    use_one_thread()
    settings = as_options(TRAINING["visible"] | {"model.image_size": 28, "batch.lanes": 8})
    run_command("evoscene-train", store, "--out", run, "--preset", "tiny", "--steps", steps, *settings)

    print(f"\n[4/5] Exporting and serving it, to try it on {TRIED} layouts that it has not seen")
    run_command("evoscene-policy", "export", run, policy)
    unseen = range(FIRST_UNSEEN, FIRST_UNSEEN + TRIED)
    with served(policy) as client:
        outcomes = [succeeds(client, GoAround(layout), layout) for layout in unseen]
        film(client, map(GoAround, unseen[:FILMED]), gif, unseen.start)

    print("\n[5/5] Making the store's page")
    run_command("evoscene-pipeline", "inspect", store, "--html", page)

    print(f"\nTrained for {steps} steps on {episodes} episodes, with three cameras.\n")
    print(summarise(run / "metrics.jsonl"))
    print(f"\n{verdict(outcomes)}\n\n{ON_YOUR_DATA}\n")
    print(f"The first {FILMED} roll-outs: {gif}\nThe store's page:      {page}")


def claim(out: Path) -> list[Path]:
    """Makes room for the demo's parts. It removes only those, and only where it made them."""
    if out.exists() and not (out / MARKER).is_file() and (not out.is_dir() or any(out.iterdir())):
        raise EvoSceneError(f"{out} exists and was not made by the demo. Pass --out with a new or empty folder.")
    out.mkdir(parents=True, exist_ok=True)
    (out / MARKER).write_text(f"evoscene-demo replaces these each time it runs: {', '.join(PARTS)}\n")
    parts = [out / name for name in PARTS]
    for part in parts:
        if part.is_dir():
            shutil.rmtree(part)
        part.unlink(missing_ok=True)
    return parts
