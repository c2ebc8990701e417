"""Starts a private Ray on loopback, or joins the user's cluster. Ray reads these settings when it is imported."""

import logging
import os
import secrets
import signal
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

from evoscene_pipeline.utils.parallel import cpu_count
from evoscene_schemas.errors import EvoSceneError

_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:none",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would build the workers a new environment.
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_BACKEND_LOG_LEVEL": "fatal",  # Ray Data's own actors draw an error-level line that means nothing.
}
_ONE_MACHINE = {
    # Despite its name it works on Linux, where it stops Ray from looking for the machine's outside address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_worker_niceness": "0",  # At Ray's own 15, any other job on the machine would starve the build.
}
CONNECT_SECONDS = 10
_OBJECT_STORE_BYTES = 256 << 20  # Only the plan and receipts pass through it.


@contextmanager
def loopback_environment() -> Iterator[Path]:
    """All that keeps a Ray started in it from contacting anything outside. Gives its temporary folder."""
    # In /tmp, because a scheduler's TMPDIR can be too long for the path of a socket.
    with tempfile.TemporaryDirectory(prefix="evoscene-", dir="/tmp", ignore_cleanup_errors=True) as home:
        # Without this file Ray asks the metadata addresses of three clouds, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        private = {"HOME": home, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        with patch.dict(os.environ, _ALWAYS | _ONE_MACHINE | private):
            yield Path(home)


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    from evoscene_schemas.devices import gpu_count

    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _terminate))
        if address:
            _check_reachable(address)
            stack.enter_context(patch.dict(os.environ, _ALWAYS))
            options: dict[str, Any] = {"address": address}
        else:
            options = {
                "address": "local",
                "_node_ip_address": "127.0.0.1",
                "_temp_dir": str(stack.enter_context(loopback_environment())),
                "include_dashboard": False,
                "num_cpus": cpu_count(),
                "num_gpus": gpu_count(),
                "object_store_memory": _OBJECT_STORE_BYTES,
            }
        import ray

        # Ray prints pages there when a worker dies. The build says what matters itself, on stderr.
        stack.enter_context(redirect_stdout(stack.enter_context(Path(os.devnull).open("w"))))
        stack.callback(ray.shutdown)  # Also if its start is interrupted.
        try:
            with _silenced():
                ray.init(logging_level=logging.CRITICAL, log_to_driver=False, **options)
        except ConnectionError as error:
            raise _unreachable(address, error) from None
        except SystemExit:  # From the handler that Ray has while it starts.
            _terminate()
        signal.signal(signal.SIGTERM, _terminate)  # Ray has put in its own, which prints a native stack.
        yield


def _terminate(*_: object) -> NoReturn:
    """Unwinds, so that Ray is stopped and the store's lock is released."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second one must not cut that short.
    raise SystemExit(128 + signal.SIGTERM)


def _check_reachable(address: str) -> None:
    """Ray itself would go on trying for many minutes, and say nothing."""
    if "://" in address:
        raise _unreachable(address, "Ray Data does not run over Ray Client; run this on a node, with HOST:PORT or auto")
    host, _, port = address.rpartition(":")
    try:
        if port.isdigit():
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise _unreachable(address, error) from None


def _unreachable(address: str | None, cause: object) -> EvoSceneError:
    return EvoSceneError(
        f"Cannot use the Ray cluster at {address} ({cause}). Check the address, or leave out --ray-address and "
        "RAY_ADDRESS to build on this machine."
    )


@contextmanager
def _silenced() -> Iterator[None]:
    """Ray's native code greets on the terminal whatever its log level. Errors still come as exceptions."""
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    try:
        with Path(os.devnull).open("wb") as nowhere:
            for stream in saved:
                os.dup2(nowhere.fileno(), stream)
        yield
    finally:
        for stream, original in saved.items():
            os.dup2(original, stream)
            os.close(original)
