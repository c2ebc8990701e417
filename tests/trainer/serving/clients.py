"""openpi's real client. LingBot-VLA's is that one with a reset added."""

from openpi_client import msgpack_numpy
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from evoscene_trainer.serving.connection import Connection
from evoscene_trainer.serving.options import ServerOptions

RESET = {"reset": True, "robo_name": "robotwin", "path_to_pi_model": None}


def stock_client(port, key=None):
    return WebsocketClientPolicy("127.0.0.1", port, key)


def connection(policy, **options):
    """The `infer` of a new connection, without the socket."""
    conversation = Connection(policy.twin(), ServerOptions(**options))
    return lambda request: msgpack_numpy.unpackb(conversation.answer(msgpack_numpy.packb(request)))
