"""At full size, the plan that is chosen for a card must fit it. Each case is a process, and takes about a minute."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.null_gpu import training
from evoscene_trainer.training.memory import StepMemory

CARDS = {"24 GB": ("89", 22_400), "40 GB": ("80", 39_500), "48 GB": ("89", 45_000), "80 GB": ("90", 80_500)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "gpus", "card", "settings"),
    [
        ("lora", 1, "24 GB", {"runtime.compile": False}),
        ("lora", 1, "48 GB", {}),
        ("lora", 2, "24 GB", {}),
        ("paper", 8, "40 GB", {}),
        ("paper", 4, "80 GB", {}),
        ("large", 8, "80 GB", {}),
        ("lingbot-vla", 8, "80 GB", {}),
    ],
)
def test_the_chosen_plan_fits_and_the_estimate_is_near(tmp_path, preset, gpus, card, settings):
    architecture, mebibytes = CARDS[card]
    environment = os.environ | {"NULL_GPU_ARCH": architecture, "NULL_GPU_MIB": str(mebibytes)}
    arguments = [sys.executable, "-m", __name__, json.dumps([str(tmp_path), preset, gpus, settings])]
    found = json.loads(subprocess.check_output(arguments, env=environment).splitlines()[-1])
    print(found)
    assert found["retries"] == 0, "the allocator had to give its cache back, which stalls a step"
    assert found["allocated"] < found["estimate"] < 1.2 * found["reserved"]


def measure(folder, preset, gpus, settings):
    with training.begun(Path(folder), preset, gpus, settings) as (run, batches):
        for _ in range(2):
            run.state.step(batches, training.RATE)
    return {
        "lanes": run.loader.width,
        "recompute": run.state.recompute,
        "estimate": StepMemory(run.record, 48, gpus).needed(run.loader.width, run.state.recompute),
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "retries": torch.cuda.memory_stats()["num_alloc_retries"],
    }


if __name__ == "__main__":
    print(json.dumps(measure(*json.loads(sys.argv[1]))))
