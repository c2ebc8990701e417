"""Runs the product's public commands, as a user would run them."""

import os
import shlex
import subprocess
import sys
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from pathlib import Path

from evoscene_client import Client
from evoscene_schemas.errors import EvoSceneError


def run_command(name: str, *arguments: object, log: Path | None = None) -> None:
    """Prints a command and runs it, and raises an error if it fails.

    With `log`, the command and its output go to that file.
    """
    texts = [str(argument) for argument in arguments]
    command = [_executable(name), *texts]
    prompt = f"$ {shlex.join([name, *texts])}"
    if log:
        with log.open("a") as file:
            print(prompt, file=file, flush=True)
            status = subprocess.run(command, stdout=file, stderr=file, check=False).returncode
    else:
        print(prompt, flush=True)
        status = subprocess.run(command, check=False).returncode
    if status != 0:
        where = f"in {log}" if log else "above"
        raise EvoSceneError(f"{name} stopped with status {status}. Fix what it reports {where}, and run this again.")


@contextmanager
def serve_policy(policy: Path) -> Generator[Client]:
    """Starts `evoscene-policy serve` on a free port of this machine, and yields a client of it."""
    command = [_executable("evoscene-policy"), "serve", str(policy), "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            first_line = server.stdout.readline()  # It ends with the address that the server listens on.
            if not first_line:
                raise EvoSceneError("evoscene-policy serve did not start. Fix what it reports above.")
            port = int(first_line.rpartition(":")[2])
            with Client(port=port, api_key=os.environ.get("EVOSCENE_API_KEY")) as client:
                yield client
        finally:
            server.terminate()


def use_one_thread() -> None:
    """Limits the commands that follow to one thread each, unless the user has set a number.

    A tiny model gains nothing from more threads, and on a busy machine they stall it.
    """
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def as_options(settings: Mapping[str, object]) -> list[str]:
    """Turns training settings into `--set KEY=VALUE` arguments."""
    options = []
    for key, value in settings.items():
        options += ["--set", f"{key}={value}"]
    return options


def as_flags(flags: Mapping[str, object]) -> list[str]:
    """Turns flags and their values into arguments. A flag whose value is None is left out."""
    arguments = []
    for flag, value in flags.items():
        if value is not None:
            arguments += [flag, str(value)]
    return arguments


def _executable(name: str) -> str:
    # Beside this interpreter, so that it works without the virtual environment on PATH.
    return str(Path(sys.executable).with_name(name))
