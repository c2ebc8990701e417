"""Starts a private Ray on loopback, or joins the user's cluster.

Ray reads its environment variables when it is imported, so it is imported only after they have been set.
"""

import logging
import os
import secrets
import signal
import socket
import tempfile
from collections.abc import Generator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NoReturn

from evoscene_pipeline.utils.parallel import cpu_count
from evoscene_schemas.errors import EvoSceneError

_COMMON_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:none",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would build the workers a new environment.
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_BACKEND_LOG_LEVEL": "fatal",  # Ray Data's own actors draw an error-level line that means nothing.
}
_ONE_MACHINE_ENVIRONMENT = {
    # Despite its name it works on Linux, where it stops Ray from looking for the machine's outside address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_worker_niceness": "0",  # At Ray's own 15, any other job on the machine would starve the build.
}
CONNECT_SECONDS = 10
_OBJECT_STORE_BYTES = 256 << 20  # Only the plan and receipts pass through it.
_STDOUT_AND_STDERR = (1, 2)


@contextmanager
def connected(address: str | None) -> Generator[None]:
    """Joins the Ray cluster at `address` for a `with` block. With no address, it starts a private Ray."""
    from evoscene_schemas.devices import gpu_count  # It imports torch, which the checks on the episodes do without.

    with ExitStack() as stack:
        previous_handler = signal.signal(signal.SIGTERM, _terminate)
        stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        if address:
            _check_reachable(address)
            stack.enter_context(_environment_variables(_COMMON_ENVIRONMENT))
            options: dict[str, Any] = {"address": address}
        else:
            home = stack.enter_context(loopback_environment())
            options = {
                "address": "local",
                "_node_ip_address": "127.0.0.1",
                "_temp_dir": str(home),
                "include_dashboard": False,
                "num_cpus": cpu_count(),
                "num_gpus": gpu_count(),
                "object_store_memory": _OBJECT_STORE_BYTES,
            }
        import ray

        # Ray prints pages on stdout when a worker dies. The build says what matters itself, on stderr.
        nowhere = stack.enter_context(Path(os.devnull).open("w"))
        stack.enter_context(redirect_stdout(nowhere))
        stack.callback(ray.shutdown)  # Also if its start is interrupted.
        try:
            with _native_output_hidden():
                ray.init(logging_level=logging.CRITICAL, log_to_driver=False, **options)
        except ConnectionError as error:
            raise _unreachable_error(address, error) from None
        except SystemExit:  # From the SIGTERM handler that Ray has while it starts.
            _terminate()
        signal.signal(signal.SIGTERM, _terminate)  # Ray has put in its own handler, which prints a native stack.
        yield


@contextmanager
def loopback_environment() -> Generator[Path]:
    """Sets up all that keeps a Ray from contacting anything outside this machine, and yields its temporary home."""
    # In /tmp, because a scheduler's TMPDIR can be too long for the path of a socket.
    with tempfile.TemporaryDirectory(prefix="evoscene-", dir="/tmp", ignore_cleanup_errors=True) as home:
        # Without this file Ray asks the metadata addresses of three clouds, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        private = {"HOME": home, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        with _environment_variables(_COMMON_ENVIRONMENT | _ONE_MACHINE_ENVIRONMENT | private):
            yield Path(home)


@contextmanager
def _environment_variables(variables: Mapping[str, str]) -> Generator[None]:
    """Sets variables for a `with` block. Afterwards it restores the whole environment, since Ray changes it too."""
    original = os.environ.copy()
    try:
        os.environ.update(variables)
        yield
    finally:
        os.environ.clear()
        os.environ.update(original)


def _terminate(*_: object) -> NoReturn:
    """Handles SIGTERM with an exception, so that Ray is stopped and the store's lock is released."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second signal must not cut that short.
    raise SystemExit(128 + signal.SIGTERM)


def _check_reachable(address: str) -> None:
    """Fails at once on a wrong address. Ray itself would go on trying for many minutes, and say nothing."""
    if "://" in address:
        cause = "Ray Data does not run over Ray Client; run this on a node, with HOST:PORT or auto"
        raise _unreachable_error(address, cause)
    host, _, port = address.rpartition(":")
    if not port.isdigit():
        return
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise _unreachable_error(address, error) from None


def _unreachable_error(address: str | None, cause: object) -> EvoSceneError:
    return EvoSceneError(
        f"Cannot use the Ray cluster at {address} ({cause}). Check the address, or leave out --ray-address and "
        "RAY_ADDRESS to build on this machine."
    )


@contextmanager
def _native_output_hidden() -> Generator[None]:
    """Hides the greeting that Ray's native code prints whatever its log level. Errors still come as exceptions."""
    originals = {descriptor: os.dup(descriptor) for descriptor in _STDOUT_AND_STDERR}
    try:
        with Path(os.devnull).open("wb") as nowhere:
            for descriptor in originals:
                os.dup2(nowhere.fileno(), descriptor)
        yield
    finally:
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)
