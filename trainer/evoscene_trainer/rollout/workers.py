"""Runs each environment in a process of its own.

Simulators hold the GIL, and their OpenGL contexts belong to one thread, so threads would not do.
"""

import multiprocessing
import signal
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.rollout.environments import make_environment
from evoscene_trainer.rollout.options import RolloutOptions
from evoscene_trainer.rollout.player import Player

CLOSING_SECONDS = 5


class Worker:
    """Calls the methods of a `Player` in another process. Each `send` needs one `receive`."""

    def __init__(self, options: RolloutOptions) -> None:
        # A fork would inherit the threads of torch, and its CUDA context.
        context = multiprocessing.get_context("spawn")
        self.connection, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, options))
        self._process.start()
        far_end.close()

    def send(self, method: Callable[..., Any], *arguments: Any) -> None:
        """Starts a call, and does not wait for it."""
        with suppress(ConnectionError):  # The process has ended, and `receive` will say why.
            self.connection.send((method, arguments))

    def receive(self) -> Any:
        """Waits for the call's result, or raises its error."""
        try:
            result = self.connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(CLOSING_SECONDS)
            raise EvoSceneError(
                f"An environment's process ended with exit code {self._process.exitcode}. "
                "If memory ran out, pass fewer --workers. Otherwise, try the environment by itself."
            ) from None
        if isinstance(result, EvoSceneError):
            raise result
        return result

    def stop(self, deadline: float) -> None:
        """Waits for the process to end, and kills it at the deadline."""
        self._process.join(max(0, deadline - time.monotonic()))
        self._process.kill()
        self._process.join()


@contextmanager
def start_workers(options: RolloutOptions) -> Iterator[list[Worker]]:
    """Starts the environments, and ends their processes however the block is left."""
    workers = []
    try:
        for _ in range(options.worker_count):
            workers.append(Worker(options))
        yield workers
    finally:
        for worker in workers:
            worker.connection.close()
        deadline = time.monotonic() + CLOSING_SECONDS
        for worker in workers:
            worker.stop(deadline)


def answered(workers: Collection[Worker]) -> list[Worker]:
    """Waits until any of the workers has a result, and returns those that have one."""
    ready = wait([worker.connection for worker in workers])
    return [worker for worker in workers if worker.connection in ready]


def _serve(connection: Connection, options: RolloutOptions) -> None:
    """Answers calls until the command closes the connection, or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the command, which then closes the connection.
    env = None
    try:
        env = make_environment(options.environment)
        player = Player(env, options)
        for method, arguments in _calls(connection):
            _reply(connection, method(player, *arguments))
    except EvoSceneError as error:
        _reply(connection, error)
    except Exception:
        trace = traceback.format_exc()
        _reply(connection, EvoSceneError(f"{options.environment} failed:\n{trace}Correct that in the environment."))
    finally:
        if env is not None:
            env.close()


def _calls(connection: Connection) -> Iterator[tuple[Callable[..., Any], tuple[Any, ...]]]:
    with suppress(EOFError, ConnectionError):
        while True:
            yield connection.recv()


def _reply(connection: Connection, result: Any) -> None:
    with suppress(ConnectionError):  # The command has stopped, perhaps for another environment's error.
        connection.send(result)
