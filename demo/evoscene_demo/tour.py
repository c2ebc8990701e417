"""Record, build, train, sum up. The middle two are the public commands, run as a user would run them."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tqdm import trange

from evoscene_demo.recorder import record
from evoscene_demo.summary import ON_YOUR_DATA, summarise
from evoscene_schemas.errors import EvoSceneError

MARKER = ".evoscene-demo"
PARTS = ("episodes", "store", "run")
STAND_IN = "facebook/dinov2-small"


def tour(out: Path, episodes: int, steps: int, seed: int) -> None:
    recordings, store, run = claim(out)

    print(f"[1/3] Recording {episodes} episodes of two arms stacking blocks, in RoboTwin's format", flush=True)
    task = recordings / "stack_blocks" / "demo_randomized"
    frames = sum(record(task, number, seed + number) for number in trange(episodes, unit="episode", disable=None))

    print(f"\n[2/3] Building the store, with {STAND_IN} standing in for both teachers")
    teacher = ["--teacher", "dinov2", "--weights", f"dinov2={STAND_IN}"]
    run_command("evoscene-pipeline", "build-teachers", task, "--out", store, *teacher, "--stride", 5)

    print("\n[3/3] Training the tiny policy from the store")
    run_command("evoscene-train", store, "--out", run, "--preset", "tiny", "--steps", steps)

    print(f"\nTrained for {steps} steps on {episodes} episodes ({frames} frames, three cameras).\n")
    print(summarise(run / "metrics.jsonl"))
    print(f"\nThe episodes, the store and the run are in {out}.\n\n{ON_YOUR_DATA}")


def claim(out: Path) -> list[Path]:
    """Makes room for the demo's three folders. It removes only those, and only where it made them."""
    if out.exists() and not (out / MARKER).is_file() and (not out.is_dir() or any(out.iterdir())):
        raise EvoSceneError(f"{out} exists and was not made by the demo. Pass --out with a new or empty folder.")
    out.mkdir(parents=True, exist_ok=True)
    (out / MARKER).write_text(f"evoscene-demo replaces these folders each time it runs: {', '.join(PARTS)}\n")
    parts = [out / name for name in PARTS]
    for part in parts:
        if part.exists():
            shutil.rmtree(part)
    return parts


def run_command(name: str, *arguments: object) -> None:
    words = [str(argument) for argument in arguments]
    print(f"$ {shlex.join([name, *words])}", flush=True)
    # Beside this interpreter, so that it works without the virtual environment on PATH.
    status = subprocess.run([Path(sys.executable).with_name(name), *words], check=False).returncode
    if status:
        raise EvoSceneError(f"{name} stopped with status {status}. Fix what it reports above, and run the demo again.")
