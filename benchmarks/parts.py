"""Runs each part of a set in a process of its own, which keeps their peaks of memory and their failures apart."""

import io
import multiprocessing
import os
from contextlib import redirect_stdout, suppress
from pkgutil import resolve_name

import torch

# By name, so that a part imports only what it needs: upstream's policy brings its own transformers.
CPU = {"teachers": "teachers:cpu_rows", "reading": "reading:rows", "building": "building:rows"}
GPU = {"teachers": "teachers:gpu_rows", "latency": "latency:rows", "step": "step:rows", "training": "training:rows"}
NULL_GPU = {
    "step": "null_gpu.training:paper_rows",
    "lora": "null_gpu.training:lora_rows",
    "chunk": "null_gpu.inference:chunk_rows",
    "teachers": "null_gpu.inference:teacher_rows",
}
SETS = {"cpu": CPU, "gpu": GPU, "tiny": GPU, "null-gpu": NULL_GPU}


def run_part(function, rig, compiler):
    """The rows that it reached, and whether it finished. A crash in a driver or a kill for memory loses none."""
    context, rows = multiprocessing.get_context("spawn"), []
    inbox, outbox = context.Pipe(duplex=False)
    process = context.Process(target=_send_rows, args=(function, rig, compiler, outbox))
    with outbox:
        process.start()
    with inbox, suppress(EOFError):
        while True:
            rows.append(inbox.recv())
    process.join()
    return rows, process.exitcode == 0


def _send_rows(function, rig, compiler, outbox):
    os.set_inheritable(outbox.fileno(), False)  # A child that outlived the part would keep the pipe open.
    compile = torch.compile
    torch.compile = lambda *given, **options: compile(*given, **options | {"backend": compiler})
    with outbox, redirect_stdout(io.StringIO()):  # What the trainer tells its user.
        for row in resolve_name(function)(rig):
            outbox.send(row)
