"""The whole command through Ray, less its start-up, beside the same teacher alone on the same threads."""

import itertools
import subprocess

import torch

import evoscene_teachers
from benchmarks.rig import panning, real_frame
from benchmarks.rows import Row, alternate
from evoscene_pipeline.stages.features import FRAMES_PER_BATCH, cpu_batches, torch_threads
from testkit import sources
from testkit.commands import command

FRAMES = 320  # About a minute of work, so that two seconds' spread in the start-up do not decide the ratio.


def rows(rig):
    scratch = rig.scratch
    frame, teacher, stores = real_frame(), evoscene_teachers.load("dinov2"), itertools.count()
    batch = frame.repeat(FRAMES_PER_BATCH["cpu"], 1, 1, 1, 1)
    for name, length in (("one", 1), ("many", 1 + FRAMES)):
        take = sources.Take(panning(length + 1), sources.take(length).joints)
        sources.robotwin_classic(scratch / name, [take])

    def build(name):
        arguments = ["build-teachers", scratch / name, "--out", scratch / f"store{next(stores)}", "--teacher", "dinov2"]
        subprocess.run([command("evoscene-pipeline"), *arguments], check=True, capture_output=True)

    def bare():
        list(threads.map(teacher, [batch] * (FRAMES // len(batch))))

    cores = torch.get_num_threads()
    threads = torch_threads(cpu_batches(cores), cores)
    teacher(batch)
    start_up, whole, alone = alternate(lambda: build("one"), lambda: build("many"), bare, rounds=3)
    note = f"dinov2-small; start-up {start_up:.0f} s"
    yield Row.of_rates("build", FRAMES / (whole - start_up), FRAMES / alone, "frames/s", note)
