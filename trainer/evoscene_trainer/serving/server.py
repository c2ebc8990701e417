"""The websocket server. Connections share one network, and each has a prior and a noise generator of its own."""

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
from evoscene_trainer.serving.options import MEGABYTE, Options

log = logging.getLogger(__name__)


class Server:
    def __init__(self, policy: Policy, options: Options) -> None:
        if unknown := [view for view in options.cameras if view not in policy.spec.views]:
            raise EvoSceneError(
                f"--camera names the view {unknown[0]}, which the policy lacks. Choose from: "
                f"{', '.join(policy.spec.views)}."
            )
        self._policy, self._options = policy, options
        self._worker = ThreadPoolExecutor(1)  # One chunk at a time, while the event loop keeps answering.

    def run(self, host: str, port: int) -> None:
        """Until SIGINT or SIGTERM."""
        with self._worker:
            self._worker.submit(self._warm_up).result()
            asyncio.run(self._listen(host, port))

    def _warm_up(self) -> None:
        """Two chunks, so that the carried prior's path has run too, and a broken policy fails before it listens."""
        policy, spec = self._policy.twin(), self._policy.spec
        images = dict.fromkeys(spec.camera_sets[0], np.zeros((spec.image_size, spec.image_size, 3), np.uint8))
        for _ in range(2):
            policy.act(images, np.array(spec.state.centre), self._options.instruction or "warm up")

    async def _listen(self, host: str, port: int) -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with serve(
            self._talk,
            host,
            port,
            process_request=self._admit,
            origins=[None],  # Only a browser sends an origin, and any web page could otherwise reach loopback.
            compression=None,
            max_size=self._options.max_bytes,
            create_connection=_Connection,
            max_queue=1,
            ping_timeout=None,  # A simulator can hold its interpreter for minutes.
        ) as server:
            bound = next(iter(server.sockets)).getsockname()[1]
            device = describe_device(self._policy.engine.device)
            print(f"Serving {self._offer()} on {device} at ws://{host}:{bound}", flush=True)
            await stop.wait()

    def _offer(self) -> str:
        spec = self._policy.spec
        rate = f", for {spec.fps:.3g} frames/s" if spec.fps else ""
        prior = "with the prior carried" if carries_prior(spec, self._options) else "with no prior"
        return f"{spec.architecture.spacing} actions a reply{rate}, {prior},"

    def _admit(self, connection: ServerConnection, request: Request) -> Response | None:
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        given = ",".join(request.headers.get_all("Authorization")).encode(errors="replace")
        key = self._options.api_key
        if key and not hmac.compare_digest(given, f"Api-Key {key}".encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "Send the header `Authorization: Api-Key KEY`.\n")
        return None

    async def _talk(self, connection: ServerConnection) -> None:
        conversation = Connection(self._policy.twin(self._options.seed), self._options)
        with suppress(ConnectionClosed):
            await connection.send(pack(self._metadata()))
            async for message in connection:
                try:
                    reply = await asyncio.wrap_future(self._worker.submit(conversation.answer, message))
                except Exception as error:
                    # Both protocols report a failure as text, and then close. The prior goes with the connection.
                    await connection.send(_explain(error))
                    await connection.close(CloseCode.INTERNAL_ERROR)
                    return
                await connection.send(reply)

    def _metadata(self) -> dict[str, Any]:
        spec = self._policy.spec
        return {
            "robot": spec.robot,
            "views": spec.views,
            "state": [dimension.name for dimension in spec.state.dimensions],
            "action": [dimension.name for dimension in spec.action.dimensions],
            "spacing": spec.architecture.spacing,
            "fps": spec.fps,
            "carries_prior": carries_prior(spec, self._options),
        }


class _Connection(ServerConnection):
    """A request over the limit never reaches the handler, so the remedy has to go into the closing frame."""

    def __init__(self, protocol: ServerProtocol, *arguments: Any, **settings: Any) -> None:
        fail, megabytes = protocol.fail, (protocol.max_message_size or 0) / MEGABYTE

        def fail_with_remedy(code: int, reason: str = "") -> None:
            if code == CloseCode.MESSAGE_TOO_BIG:  # A reason holds at most 123 bytes.
                reason = f"The request is over {megabytes:g} MB. Send smaller frames, or raise `serve --max-message`."
                log.warning("Refused a request: %s", reason)
            fail(code, reason)

        protocol.fail = fail_with_remedy  # type: ignore[method-assign]
        super().__init__(protocol, *arguments, **settings)


def _explain(error: Exception) -> str:
    """A traceback goes to the log alone, since it shows the server's paths."""
    if isinstance(error, EvoSceneError):
        log.warning("Refused a request: %s", error)
        return str(error)
    log.error("A request failed.", exc_info=error)
    return f"The server failed on this request ({type(error).__name__}). Its log has the details."
