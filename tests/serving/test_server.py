"""The real command, driven by the real openpi client. LingBot-VLA's client is that one with a reset added."""

import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
from openpi_client import image_tools, msgpack_numpy
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from evoscene_client import Client, PolicyError
from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.serving.conversation import Conversation
from evoscene_trainer.serving.dialects import read_observation
from evoscene_trainer.serving.server import Server
from tests.serving.helpers import KEY, as_lingbot, as_openpi, observation, serving

RESET = {"reset": True, "robo_name": "robotwin", "path_to_pi_model": None}
HEAD = "observation.images.cam_high"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Of how openpi's client connects.


def stock_client(port, key=None):
    return WebsocketClientPolicy("127.0.0.1", port, key)


def carried(client, requests):
    return [client.infer(request)["scene_mismatch"] is not None for request in requests]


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
            assert reply["scene_mismatch"] == chunk.scene_mismatch
            assert (reply["scene_mismatch"] is None) == (seed == 0)
            assert set(reply["server_timing"]) == {"infer_ms", "prev_total_ms"}


def test_an_openpi_client_that_marks_nothing_gets_no_prior(port, policy):
    client = stock_client(port)
    for seed in range(3):
        policy.reset()
        reply = client.infer(as_openpi(seed))
        assert np.array_equal(reply["actions"], policy.act(*observation(seed)))
        assert reply["scene_mismatch"] is None
        assert "infer_ms" in reply["policy_timing"]
    client.infer(RESET)  # Says nothing of how much of each reply is executed.
    assert carried(client, [as_openpi(0)] * 2) == [False, False]


def test_a_lingbot_client_that_never_resets_gets_no_prior(port):
    assert carried(stock_client(port), [as_lingbot(0)] * 2) == [False, False]


@pytest.mark.parametrize("form", [as_openpi, as_lingbot])
def test_episode_step_carries_the_prior_only_over_whole_replies(port, form):
    steps = {"start": 0, "whole": 4, "short": 6, "again": 10, "repeat": 10, "new episode": 0, "next": np.int64(4)}
    found = carried(stock_client(port), [form(0) | {"episode_step": step} for step in steps.values()])
    assert [name for name, has_prior in zip(steps, found, strict=True) if has_prior] == ["whole", "again", "next"]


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
    return msgpack_numpy.packb({**as_lingbot(0), **fields})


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


def test_a_message_over_the_limit_is_refused(port):
    images, state, text = observation(0)
    with Client(port=port) as client, pytest.raises(PolicyError, match="connection has closed"):
        client.act(images | {"head": np.zeros((1000, 1000, 3), np.uint8)}, state, text)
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
        unprompted = {key: value for key, value in as_openpi(0).items() if key != "prompt"}
        with Client(port=port, api_key=KEY) as client:
            assert np.array_equal(stock_client(port, KEY).infer(unprompted)["actions"], client.act(*observation(0))[0])


def test_an_empty_key_does_not_leave_the_server_open(policy):
    with pytest.raises(EvoSceneError, match="API key is empty"):
        Server(policy, "", 1, None, 0)


def test_actions_that_are_not_finite_are_never_sent(policy):
    policy.engine.network.expert.action_out_proj.bias[3] = np.inf
    with pytest.raises(EvoSceneError, match="not finite"):
        Conversation(policy, None).answer(changed())
    with pytest.raises(EvoSceneError, match="not finite"):  # In the warm-up, so it never listens.
        Server(policy, None, 1, None, 0).run("127.0.0.1", 0)


def test_the_bars_that_openpi_pads_with_are_removed_for_a_policy_of_stretched_images(policy):
    frame = observation(0)[0]["head"]
    padded = image_tools.resize_with_pad(frame, 64, 64)
    request = as_openpi(0) | {"images": {"cam_high": padded.transpose(2, 0, 1), "cam_low": frame}}

    def head(request, spec=policy.spec):
        (image,) = read_observation(request, spec, None).images.values()
        return image

    assert np.array_equal(head(request), frame)
    assert np.array_equal(head(request | {"keep_bars": True}), padded)
    assert np.array_equal(head(request, policy.spec.replace(resize="pad")), padded)
    dark_sky = np.concatenate([np.zeros((16, 64, 3), np.uint8), frame])
    assert np.array_equal(head(request | {"images": {"cam_high": dark_sky}}), dark_sky)


def test_help_imports_nothing_heavy():
    code = "import sys, evoscene_trainer.serving.cli; print({'numpy', 'torch', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
