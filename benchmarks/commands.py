"""Time and peak memory of all that a user calls, on an input and on one ten times as large."""

import argparse
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import inputs
from benchmarks.costs import Cost, cost_of
from benchmarks.rig import camera_frames
from benchmarks.rows import alternate
from evoscene_client import Client
from testkit import sources
from testkit.commands import TOY
from testkit.hub import fake_hub
from testkit.serving import serving
from testkit.stores import random_episode, write_store
from testkit.training import run

WIDE = "testkit.toy_teachers:Wide"
pipeline = partial(cost_of, "evoscene-pipeline")


def build(source, out, *flags):
    return pipeline("build-teachers", source, "--out", out, "--no-ray", *flags)


def helps(_folder, _scale):
    for name in ("pipeline", "train", "policy", "demo"):
        yield f"evoscene-{name} --help", cost_of(f"evoscene-{name}", "--help")


def planning(folder, scale):
    source = inputs.many_episodes(folder / "source", 500 * scale)
    yield "--dry-run, 500 episodes", build(source, folder / "store", "--dry-run")


def formats(folder, scale):
    writers = {name: partial(inputs.episodes, write) for name, write in inputs.FORMATS.items()}
    for number, (name, write) in enumerate((writers | {"One 720p episode": inputs.long_episode}).items()):
        source = write(folder / f"source{number}", 200 * scale)
        yield f"{name}, 200 frames", build(source, folder / f"store{number}", "--teacher", TOY)


def stores(folder, scale):
    """With features as wide as Pi3's."""
    source, store = inputs.episodes(sources.robotwin_classic, folder / "source", 50 * scale), folder / "store"
    for codec in ("fp32", "bf16", "int4", "int8"):
        shutil.rmtree(store, ignore_errors=True)
        yield f"--codec {codec}, 50 frames", build(source, store, "--teacher", WIDE, "--codec", codec)
    yield "verify", pipeline("verify", store)
    yield "inspect", pipeline("inspect", store)
    yield "inspect --html", pipeline("inspect", store, "--html", folder / "page.html")
    yield "export-zarr", pipeline("export-zarr", store, folder / "dense.zarr")
    with fake_hub(folder):
        yield "publish, to a stand-in", pipeline("publish", store, "me/store", "--source-licence", "MIT")


def models(folder, scale):
    """Nearly all the weights are word embeddings, so that a step itself costs little."""
    write_store(folder / "store", [random_episode(12)])
    size = f"--set=backbone.vocabulary={10_000_000 * scale // 64}"
    train = partial(cost_of, "evoscene-train", folder / "store", "--out", folder / "run", "--preset", "tiny", size)
    yield "Start, one step and a save, 10 M weights", train("--steps", 1)
    yield "Resume, one step and a save", train("--steps", 2)
    yield "export", cost_of("evoscene-policy", "export", folder / "run", folder / "policy")


def requests(folder, scale):
    """A `tiny` policy at 224 px with ten Euler steps, so this is mostly what surrounds the network."""
    write_store(folder / "store", [random_episode(12, size=224)])
    run([folder / "store"], folder / "run", 1, {"model.euler_steps": 10})
    images = camera_frames(round(320 * scale**0.5))
    with serving(folder / "run") as port, Client(port=port) as client:
        client.reset()
        [seconds] = alternate(lambda: client.act(images, np.zeros(14), "stack the bowls"), rounds=101)
        yield "A served request, three 320 x 240 frames", Cost(seconds, np.nan, np.nan)


GROUPS = {group.__name__: group for group in (helps, planning, formats, stores, models, requests)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=GROUPS, action="append")
    os.environ["SVT_LOG"] = "1"  # The AV1 encoder's banner.
    for name in parser.parse_args().only or GROUPS:
        costs = []
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                costs.append(dict(GROUPS[name](Path(folder), scale)))
        for case, small in costs[0].items():
            large = costs[1][case]
            memory = "" if np.isnan(small.gigabytes) else f"{small.gigabytes:7.2f} GB{large.gigabytes:7.2f} GB"
            print(f"{case:<44}{small.seconds:8.3g} s{large.seconds:8.3g} s{memory}", flush=True)


if __name__ == "__main__":
    main()
