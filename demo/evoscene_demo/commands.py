"""The product's public commands, run as a user would run them."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from evoscene_client import Client
from evoscene_schemas.errors import EvoSceneError


def run_command(name: str, *arguments: object, log: Path | None = None) -> None:
    """With `log`, the command and its output go to that file."""
    words = _words(name, arguments)
    shown = f"$ {shlex.join([name, *words[1:]])}"
    if log:
        with log.open("a") as file:
            print(shown, file=file, flush=True)
            status = subprocess.run(words, stdout=file, stderr=file, check=False).returncode
    else:
        print(shown, flush=True)
        status = subprocess.run(words, check=False).returncode
    if status:
        where = f"in {log}" if log else "above"
        raise EvoSceneError(f"{name} stopped with status {status}. Fix what it reports {where}, and run this again.")


@contextmanager
def served(policy: Path) -> Iterator[Client]:
    """A client of `evoscene-policy serve`, on a free port of this machine."""
    words = _words("evoscene-policy", ("serve", policy, "--port", 0, "--device", "cpu"))
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            if not (listening := server.stdout.readline()):
                raise EvoSceneError("evoscene-policy serve did not start. Fix what it reports above.")
            with Client(port=int(listening.rpartition(":")[2]), api_key=os.environ.get("EVOSCENE_API_KEY")) as client:
                yield client
        finally:
            server.terminate()


def use_one_thread() -> None:
    """For the commands that follow. A tiny model gains nothing from more, and on a busy machine they stall it."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def as_options(settings: Mapping[str, object]) -> list[str]:
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def _words(name: str, arguments: tuple[object, ...]) -> list[str]:
    # Beside this interpreter, so that it works without the virtual environment on PATH.
    return [str(Path(sys.executable).with_name(name)), *map(str, arguments)]
