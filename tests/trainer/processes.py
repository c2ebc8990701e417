"""Runs tests/trainer/worker.py as one or more ranks on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from testkit.paths import REPOSITORY
from testkit.training import as_arguments

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def command_line(stores, out, steps, settings):
    changes = as_arguments({"validation.batches": 1, "model.euler_steps": 2, **settings})
    return [*map(str, stores), "--out", str(out), "--preset", "tiny", "--steps", str(steps), *changes]


def launch(stores, out, steps, settings, ranks=1, expect=0, first_rank=None, **last_rank):
    """`last_rank` and `first_rank` are further environment. Returns what each rank saw, unless it was killed."""
    command = [sys.executable, "-m", "tests.trainer.worker", *command_line(stores, out, steps, settings)]
    shared = os.environ | LOOPBACK | {"WORLD_SIZE": str(ranks), "MASTER_PORT": free_port()}
    logs = [Path(f"{out}.rank{rank}.log") for rank in range(ranks)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            environment = shared | {"RANK": str(rank)} | (last_rank if rank == ranks - 1 else {})
            environment |= first_rank if first_rank and rank == 0 else {}
            with log.open("w") as file:
                root = REPOSITORY
                processes.append(subprocess.Popen(command, env=environment, stdout=file, stderr=file, cwd=root))
        codes = [process.wait(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert codes[-1] == expect, logs[-1].read_text()
    if expect < 0:
        return None
    assert codes[0] == expect, logs[0].read_text()
    return [json.loads(log.with_suffix(".json").read_text()) for log in logs]
