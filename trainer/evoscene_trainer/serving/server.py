"""The websocket server. Connections share one network, and each has its own prior and noise."""

import asyncio
import hmac
import logging
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import numpy as np
from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response
from websockets.server import ServerProtocol

from evoscene_client.wire import pack
from evoscene_schemas.devices import describe_device
from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.policy.policy import Policy
from evoscene_trainer.serving.connection import Connection, carries_prior
from evoscene_trainer.serving.options import MEGABYTE, ServerOptions

log = logging.getLogger(__name__)


class Server:
    """Serves one policy to any number of clients."""

    def __init__(self, policy: Policy, options: ServerOptions) -> None:
        for view in options.cameras:
            if view not in policy.spec.views:
                raise EvoSceneError(
                    f"--camera names the view {view}, which the policy lacks. "
                    f"Choose from: {', '.join(policy.spec.views)}."
                )
        self._policy = policy
        self._options = options
        # One thread computes one chunk at a time, while the event loop keeps answering.
        self._worker = ThreadPoolExecutor(1)

    def run(self, host: str, port: int) -> None:
        """Warms the policy up, and then serves until SIGINT or SIGTERM."""
        with self._worker:
            self._worker.submit(self._warm_up).result()
            asyncio.run(self._listen(host, port))

    def _warm_up(self) -> None:
        """Runs the policy, so that a broken one fails before the server listens."""
        policy = self._policy.twin()
        spec = policy.spec
        black = np.zeros((spec.image_size, spec.image_size, 3), np.uint8)
        images = dict.fromkeys(spec.camera_sets[0], black)
        state = np.array(spec.state.centre)
        instruction = self._options.instruction or "warm up"
        for _ in range(2):  # The second chunk takes the path of a carried prior.
            policy.act(images, state, instruction)

    async def _listen(self, host: str, port: int) -> None:
        stop = asyncio.Event()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
        async with serve(
            self._handle_client,
            host,
            port,
            process_request=self._check_handshake,
            # Only a browser sends an origin, and any web page could otherwise reach loopback.
            origins=[None],
            compression=None,
            max_size=self._options.max_bytes,
            create_connection=_SizeExplainingConnection,
            max_queue=1,
            ping_timeout=None,  # A simulator can hold its interpreter for minutes.
        ) as server:
            socket = next(iter(server.sockets))
            self._announce(host, port=socket.getsockname()[1])  # Port 0 has taken a free one.
            await stop.wait()

    def _announce(self, host: str, port: int) -> None:
        spec = self._policy.spec
        replies = f"{spec.architecture.spacing} actions a reply"
        if spec.fps:
            replies += f", for {spec.fps:.3g} frames/s"
        prior = "with the prior carried" if carries_prior(spec, self._options) else "with no prior"
        device = describe_device(self._policy.engine.device)
        print(f"Serving {replies}, {prior}, on {device} at ws://{host}:{port}", flush=True)
        if carries_prior(spec, self._options) and self._policy.calibration is None:
            log.warning("Replies have no scene_surprise. For that, serve a policy that `export` has calibrated.")

    def _check_handshake(self, websocket: ServerConnection, request: Request) -> Response | None:
        """Answers a health check or a wrong API key. None lets the client connect."""
        if request.path == "/healthz":
            return websocket.respond(HTTPStatus.OK, "OK\n")
        key = self._options.api_key
        given = ",".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if key and not hmac.compare_digest(given, f"Api-Key {key}".encode()):
            return websocket.respond(HTTPStatus.UNAUTHORIZED, "Send the header `Authorization: Api-Key KEY`.\n")
        return None

    async def _handle_client(self, websocket: ServerConnection) -> None:
        connection = Connection(self._policy.twin(self._options.seed), self._options)
        with suppress(ConnectionClosed):
            await websocket.send(pack(self._metadata()))
            async for message in websocket:
                try:
                    reply = await asyncio.wrap_future(self._worker.submit(connection.answer, message))
                except Exception as error:
                    # Both protocols report a failure as text, and then close. The prior goes with
                    # the connection.
                    await websocket.send(_report_error(error))
                    await websocket.close(CloseCode.INTERNAL_ERROR)
                    return
                await websocket.send(reply)

    def _metadata(self) -> dict[str, Any]:
        """Describes the policy. It is the first message that a client receives."""
        spec = self._policy.spec
        return {
            "robot": spec.robot,
            "views": spec.views,
            "state": [dimension.name for dimension in spec.state.dimensions],
            "action": [dimension.name for dimension in spec.action.dimensions],
            "spacing": spec.architecture.spacing,
            "fps": spec.fps,
            "carries_prior": carries_prior(spec, self._options),
            "gives_surprise": carries_prior(spec, self._options) and self._policy.calibration is not None,
        }


class _SizeExplainingConnection(ServerConnection):
    """Tells a client whose request is over the size limit what to do.

    Such a request never reaches the handler, so the remedy has to go into the closing frame.
    """

    def __init__(self, protocol: ServerProtocol, *arguments: Any, **settings: Any) -> None:
        original_fail = protocol.fail
        megabytes = (protocol.max_message_size or 0) / MEGABYTE

        def fail_with_remedy(code: int, reason: str = "") -> None:
            if code == CloseCode.MESSAGE_TOO_BIG:  # A reason holds at most 123 bytes.
                reason = f"The request is over {megabytes:g} MB. Send smaller frames, or raise `serve --max-message`."
                log.warning("Refused a request: %s", reason)
            original_fail(code, reason)

        protocol.fail = fail_with_remedy  # type: ignore[method-assign]
        super().__init__(protocol, *arguments, **settings)


def _report_error(error: Exception) -> str:
    """Logs a failed request, and returns the text for its client.

    A traceback goes to the log alone, since it shows the server's paths.
    """
    if isinstance(error, EvoSceneError):
        log.warning("Refused a request: %s", error)
        return str(error)
    log.error("A request failed.", exc_info=error)
    return f"The server failed on this request ({type(error).__name__}). Its log has the details."
