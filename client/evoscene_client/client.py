"""One robot's connection to a served policy."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from websockets.exceptions import ConnectionClosed, InvalidHandshake
from websockets.frames import CloseCode
from websockets.sync.client import connect

from .wire import pack, unpack

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8006


class PolicyError(RuntimeError):
    """Reports that the server cannot be reached, or has refused a request.

    The message names the cause and the remedy.
    """


class StateWarning(UserWarning):
    """Warns that the state is far outside the policy's training data, so its actions cannot be trusted."""


class Reply(NamedTuple):
    """Holds the server's answer to one observation."""

    actions: NDArray[np.float32]  # [spacing, action], in the robot's units and order.
    scene_mismatch: float | None  # The uncalibrated signal of a policy that was trained in format 1, or else None.
    state_warning: str | None = None  # Set when the state is far outside the training data.
    # The share of calm chunks that fit their prior better, so 1 in 100 is above 0.99.
    # None when no prior was carried, or the policy has no calibration.
    scene_surprise: float | None = None


class Client:
    """Asks a served policy for actions, on behalf of one robot.

    The server keeps this connection's prior from one `act` to the next.
    """

    def __init__(
        self, host: str = DEFAULT_HOST, port: int = DEFAULT_PORT, api_key: str | None = None, timeout: float = 60
    ) -> None:
        """Connects to the server. `timeout` is the most seconds to wait for any one reply."""
        self._timeout = timeout
        self._stack = ExitStack()
        is_ipv6 = ":" in host
        address = f"ws://[{host}]:{port}" if is_ipv6 else f"ws://{host}:{port}"
        headers = {"Authorization": f"Api-Key {api_key}"} if api_key else None
        try:
            # No pings: a simulator can hold the interpreter for longer than their deadline.
            connection = connect(
                address,
                additional_headers=headers,
                compression=None,
                ping_interval=None,
                proxy=None,
            )
            self._socket = self._stack.enter_context(connection)
        except (OSError, InvalidHandshake) as error:
            raise PolicyError(
                f"Cannot connect to {address} ({error}). Start `evoscene-policy serve`, and check the host, the port "
                "and the API key."
            ) from None
        self.metadata: dict[str, Any] = self._receive()
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        """Starts a new episode. Call it before each one. A seed makes the episode's noise repeatable."""
        self._ask({"reset": True, "seed": seed})
        self._warned = False

    def act(
        self, images: Mapping[str, NDArray[np.uint8]], state: ArrayLike, instruction: str, step: int | None = None
    ) -> Reply:
        """Sends one observation, and returns the actions to execute next.

        `images` are RGB as [height, width, 3], by view. Execute all the actions before the next call.

        After leaving a chunk early, call `reset`. With `step`, the number of actions executed in this episode, the
        server checks that, and refuses a request that its prior does not fit.
        """
        request: dict[str, Any] = {}
        for view, image in images.items():
            request[f"observation.images.{view}"] = image
        request["observation.state"] = np.asarray(state)
        request["task"] = instruction
        request["episode_step"] = step
        reply = self._ask(request)

        warning = reply["state_warning"]
        if warning and not self._warned:
            warnings.warn(warning, StateWarning, stacklevel=2)
            # It warns once an episode. A warning that was made an error skips this line, and is raised every time.
            self._warned = True
        return Reply(reply["action"], reply["scene_mismatch"], warning, reply["scene_surprise"])

    def close(self) -> None:
        """Closes the connection."""
        self._stack.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        with suppress(ConnectionClosed):  # Receiving tells why.
            self._socket.send(pack(request))
        return self._receive()

    def _receive(self) -> dict[str, Any]:
        try:
            answer = self._socket.recv(self._timeout)
        except ConnectionClosed as error:
            if error.rcvd and error.rcvd.code == CloseCode.MESSAGE_TOO_BIG:
                raise PolicyError(error.rcvd.reason) from None
            raise PolicyError(f"The connection has closed ({error}). Connect again, in a new episode.") from None
        except BaseException as error:
            self.close()  # Or the late reply would be taken for the answer to the next request.
            if isinstance(error, TimeoutError):
                raise PolicyError(f"No reply in {self._timeout} s. Check the server, or raise `timeout`.") from None
            raise
        if isinstance(answer, str):  # The server sends an error as text, and all else as bytes.
            raise PolicyError(answer)
        return unpack(answer)
