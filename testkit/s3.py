"""An S3 server on loopback, with one bucket."""

import logging
import os
from contextlib import contextmanager
from unittest.mock import patch
from urllib.request import Request, urlopen

SLOW_DOWN = "<Error><Code>SlowDown</Code><Message>Too many requests</Message></Error>"


@contextmanager
def fake_s3(folder, slows_down=lambda request: False):
    """Gives the bucket's address. This process and the ones it starts get dummy keys and no other endpoint."""
    from moto.server import ThreadedMotoServer
    from werkzeug import Request as Received
    from werkzeug import Response

    def with_faults(app):
        def answer(environ, start):
            if not slows_down(request := Received(environ)):
                return app(environ, start)
            request.get_data()
            return Response(SLOW_DOWN, 503, content_type="application/xml")(environ, start)

        return answer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    environment = {
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "EVOSCENE_CACHE": str(folder / "shard-cache"),
    }
    with patch.dict(os.environ, environment):
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        try:
            os.environ["AWS_ENDPOINT_URL"] = endpoint = "http://{}:{}".format(*server.get_host_and_port())
            urlopen(Request(f"{endpoint}/moto-api/reset", method="POST")).close()
            urlopen(Request(f"{endpoint}/bucket", method="PUT")).close()
            server._server.app = with_faults(server._server.app)
            yield "s3://bucket"
        finally:
            server.stop()
