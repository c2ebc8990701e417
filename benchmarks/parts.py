"""Runs each part of a set in a process of its own, which keeps their peaks of memory and their failures apart."""

import io
import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pkgutil import resolve_name

import torch

CPU = {"teachers": "teachers:cpu_rows", "reading": "reading:rows", "building": "building:rows"}
GPU = {"teachers": "teachers:gpu_rows", "latency": "latency:rows", "step": "step:rows", "training": "training:rows"}
SETS = {"cpu": CPU, "gpu": GPU, "tiny": GPU}


def run_part(function, rig, compiler):
    """The rows that it reached, and whether it finished."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_collect, function, rig, compiler).result()


def _collect(function, rig, compiler):
    compile, rows = torch.compile, []
    torch.compile = lambda *given, **options: compile(*given, **options | {"backend": compiler})
    try:
        with redirect_stdout(io.StringIO()):  # What the trainer tells its user.
            rows.extend(resolve_name(f"benchmarks.{function}")(rig))
    except Exception:
        traceback.print_exc()
        return rows, False
    return rows, True
