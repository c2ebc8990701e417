"""The real command, driven by the real openpi client."""

import urllib.request
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
from openpi_client import msgpack_numpy
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from evoscene_client import Client, PolicyError
from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.serving.connection import Connection
from evoscene_trainer.serving.options import ServerOptions
from evoscene_trainer.serving.server import Server
from testkit.serving import KEY, as_lingbot, as_openpi, observation, policy_command, serving
from tests.trainer.serving.clients import RESET, stock_client

HEAD = "observation.images.cam_high"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Of how openpi's client connects.


def test_a_lingbot_client_gets_what_the_python_policy_gives(port, policy):
    client = stock_client(port)
    assert client.get_server_metadata()["spacing"] == 4
    assert client.get_server_metadata()["fps"] == 30
    for _ in range(2):
        assert client.infer(RESET)["action"] is None
        policy.reset()
        for seed in range(3):
            reply, chunk = client.infer(as_lingbot(seed)), policy.infer(*observation(seed))
            assert (reply["action"].shape, reply["action"].dtype) == ((4, 14), np.float32)
            assert np.array_equal(reply["action"], chunk.actions)
            assert reply["scene_surprise"] is reply["scene_mismatch"] is None  # It has no calibration.
            assert set(reply["server_timing"]) == {"infer_ms", "prev_total_ms"}


def test_each_connection_has_its_own_prior(port, policy):
    def episode(act, first):
        return np.stack([act(*observation(seed)) for seed in range(first, first + 4)])

    def served_episode(first):
        with Client(port=port) as client:
            return episode(lambda *seen: client.act(*seen).actions, first)

    with ThreadPoolExecutor(3) as robots:
        found = list(robots.map(served_episode, (0, 10, 20)))
    assert np.array_equal(found, [episode(policy.twin().act, first) for first in (0, 10, 20)])


def changed(**fields):
    return msgpack_numpy.packb({**as_lingbot(0), "episode_step": 0, **fields})


def without(key):
    return msgpack_numpy.packb({name: value for name, value in as_lingbot(0).items() if name != key})


def array(**fields):
    return msgpack.packb({"state": {b"__ndarray__": True, **{key.encode(): value for key, value in fields.items()}}})


BAD = {
    "text": ("hello", "not a map"),
    "not msgpack": (b"\xc1", "cannot be read"),
    "a list": (msgpack.packb([1]), "not a map"),
    "objects": (array(data=bytes(8), dtype="O", shape=[1]), "not allowed"),
    "too few bytes": (array(data=bytes(8), dtype="<f4", shape=[14]), "cannot be read"),
    "no state": (without("observation.state"), "no `observation.state`"),
    "no task": (without("task"), "no text under `task`"),
    "no head": (without(HEAD), "Send those of training: head, left_wrist, right_wrist"),
    "two heads": (changed(**{"observation.images.head": np.zeros((4, 4, 3), np.uint8)}), "Two cameras"),
    "short state": (changed(**{"observation.state": np.zeros(7)}), "14 finite numbers"),
    "nan": (changed(**{"observation.state": np.full(14, np.nan)}), "14 finite numbers"),
    "words as state": (changed(**{"observation.state": ["1"] * 14}), "14 finite numbers"),
    "float image": (changed(**{HEAD: np.zeros((8, 8, 3))}), "Send uint8 RGB"),
    "empty image": (changed(**{HEAD: np.zeros((0, 8, 3), np.uint8)}), "Send uint8 RGB"),
    "a file as image": (changed(**{HEAD: "picture.png"}), "head is a str"),
    "long task": (changed(task="go " * 2000), "longer than"),
    "negative step": (changed(episode_step=-4), "not a count"),
    "a checkpoint": (msgpack.packb(RESET | {"path_to_pi_model": "other/checkpoint"}), "loads no file"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_request_is_explained_and_disturbs_nobody(port, policy, case):
    message, explanation = BAD[case]
    with Client(port=port) as other, connect(f"ws://127.0.0.1:{port}") as socket:
        other.act(*observation(0))
        socket.recv()
        socket.send(message)
        assert explanation in socket.recv()
        with pytest.raises(ConnectionClosed, match="1011"):
            socket.recv()
        policy.act(*observation(0))
        assert np.array_equal(other.act(*observation(1)).actions, policy.act(*observation(1)))


def test_a_message_over_the_limit_names_the_option(port):
    images, state, text = observation(0)
    large, remedy = np.zeros((2160, 3840, 3), np.uint8), "over 2 MB.*--max-message"
    with Client(port=port) as client, pytest.raises(PolicyError, match=f"^The request is {remedy}"):
        client.act(images | {"head": large}, state, text)
    with pytest.raises(ConnectionClosed, match=remedy):
        stock_client(port).infer(as_openpi(0) | {"images": {"cam_high": large}})
    with Client(port=port) as client:
        assert len(client.act(images | {"head": np.zeros((500, 1000, 3), np.uint8)}, state, text).actions) == 4


def test_a_web_page_cannot_connect(port):
    with pytest.raises(InvalidStatus, match="403"), connect(f"ws://127.0.0.1:{port}", origin="http://localhost"):
        pass


def test_the_api_key_is_checked_and_health_needs_none(exported):
    with serving(exported, "--api-key", KEY, "--instruction", "stack the bowls") as port:
        assert urllib.request.urlopen(f"http://127.0.0.1:{port}/healthz").status == 200
        for key in (None, KEY[:-1], KEY + "x"):
            with pytest.raises(InvalidStatus, match="401"):
                stock_client(port, key)
        with pytest.raises(PolicyError, match="401"):
            Client(port=port)
        unprompted = {key: value for key, value in as_openpi(0).items() if key != "prompt"} | {"episode_step": 0}
        with Client(port=port, api_key=KEY) as client:
            assert np.array_equal(stock_client(port, KEY).infer(unprompted)["actions"], client.act(*observation(0))[0])


@pytest.mark.parametrize(
    ("options", "explanation"),
    [
        (["--api-key", ""], "API key is empty"),
        (["--whole-chunks", "--reset-prior"], "only one of them"),
        (["--camera", "head"], "is not VIEW=KEY"),
        (["--camera", "head=a", "--camera", "left_wrist=a"], "repeats a view or a key"),
        (["--camera", "nose=a"], "Choose from: head, left_wrist, right_wrist"),
    ],
)
def test_options_that_cannot_be_obeyed_are_refused(exported, options, explanation):
    assert explanation in policy_command("serve", exported, "--port", 0, "--device", "cpu", *options, fails=True)


def test_actions_that_are_not_finite_are_never_sent(policy):
    policy.engine.network.expert.action_out_proj.bias[3] = np.inf
    with pytest.raises(EvoSceneError, match="not finite"):
        Connection(policy, ServerOptions()).answer(changed())
    with pytest.raises(EvoSceneError, match="not finite"):  # In the warm-up, so it never listens.
        Server(policy, ServerOptions()).run("127.0.0.1", 0)
