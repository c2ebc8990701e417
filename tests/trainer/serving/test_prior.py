"""A chunk has the prior of its moment, or its request is refused, or the user has asked for none."""

import numpy as np
import pytest

from evoscene_client import Client, PolicyError
from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.serving.loading import open_policy
from testkit.serving import as_lingbot, as_openpi, observation, serving
from testkit.training import run
from tests.trainer.serving.clients import RESET, connection, stock_client

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Of how openpi's client connects.


@pytest.fixture
def policy(calibrated):
    """Its replies show whether a prior was carried."""
    return open_policy(calibrated, "cpu")


def carried(infer, requests):
    return [infer(request)["scene_surprise"] is not None for request in requests]


def at(*steps, form=as_openpi):
    return [form(0) | {"episode_step": step} for step in steps]


def episode(policy, length):
    """The actions of a robot that sees `observation(step)` and executes whole chunks of four."""
    policy.reset()
    return [policy.act(*observation(step)) for step in range(0, length, 4)]


@pytest.mark.parametrize("form", [as_openpi, as_lingbot])
def test_a_client_that_marks_nothing_is_refused_before_the_robot_moves(port, form):
    client = stock_client(port)
    assert client.get_server_metadata()["carries_prior"]
    client.reset()  # In openpi, this sends nothing.
    with pytest.raises(RuntimeError, match=r"episode_step.*--whole-chunks.*all 4 actions.*--reset-prior"):
        client.infer(form(0))


def test_a_reset_does_not_show_that_an_openpi_client_executes_whole_replies(policy):
    infer = connection(policy)
    infer(RESET)
    with pytest.raises(EvoSceneError, match="episode_step"):
        infer(as_openpi(0))


def test_an_openpi_client_with_episode_step_gets_the_prior_in_each_episode(port, policy):
    client = stock_client(port)
    for length in (12, 8):
        replies = [client.infer(as_openpi(step) | {"episode_step": step}) for step in range(0, length, 4)]
        assert np.array_equal([reply["actions"] for reply in replies], episode(policy, length))
    assert "infer_ms" in replies[0]["policy_timing"]


@pytest.mark.parametrize("form", [as_openpi, as_lingbot])
def test_step_0_starts_an_episode(policy, form):
    assert carried(connection(policy), at(0, 4, 8, 0, 0, np.int64(4), form=form)) == [0, 1, 1, 0, 0, 1]


@pytest.mark.parametrize("step", [3, 4, 7, 9, 12])
def test_a_step_that_the_prior_does_not_describe_is_refused(policy, step):
    with pytest.raises(EvoSceneError, match=f"is {step}, and the policy's prior describes step 8.*action_horizon=4"):
        carried(connection(policy), at(0, 4, step))


def test_only_a_reset_lets_an_episode_go_on_without_its_past(policy):
    with pytest.raises(EvoSceneError, match="on a new connection"):
        carried(connection(policy), at(8))
    infer = connection(policy)
    carried(infer, at(0))
    infer(RESET)
    assert carried(infer, at(3, 7)) == [False, True]


def test_our_client_is_told_when_it_has_left_a_chunk_early(port):
    with Client(port=port) as client:
        client.act(*observation(0), step=0)
        with pytest.raises(PolicyError, match="reset after leaving one early"):
            client.act(*observation(1), step=3)


def test_whole_chunks_carries_the_prior_for_an_unchanged_openpi_client(exported, policy):
    with serving(exported, "--whole-chunks") as port:
        for _ in range(2):
            client = stock_client(port)
            actions = [client.infer(as_openpi(step))["actions"] for step in (0, 4, 8)]
            assert np.array_equal(actions, episode(policy.twin(), 12))


def test_whole_chunks_still_refuses_what_shows_the_prior_to_be_stale(policy):
    with pytest.raises(EvoSceneError, match="instruction has changed"):
        carried(connection(policy, whole_chunks=True), [as_openpi(0), as_openpi(1) | {"prompt": "wipe the sink"}])
    with pytest.raises(EvoSceneError, match="describes step 4"):
        carried(connection(policy, whole_chunks=True), at(0, 2))


def test_reset_prior_starts_every_chunk_fresh_for_any_client_and_says_so(calibrated, policy):
    with serving(calibrated, "--reset-prior") as port, Client(port=port) as ours:
        theirs = stock_client(port)
        assert not theirs.get_server_metadata()["carries_prior"]
        assert not theirs.get_server_metadata()["gives_surprise"]
        for seed in range(3):
            policy.reset()
            is_chain_start = policy.act(*observation(seed))
            assert np.array_equal(theirs.infer(as_openpi(seed))["actions"], is_chain_start)
            reply = ours.act(*observation(seed), step=seed)
            assert np.array_equal(reply.actions, is_chain_start) and reply.scene_surprise is None


def test_a_policy_without_a_memory_takes_any_client(root, truth, tmp_path):
    run([root / "store"], tmp_path / "run", 1, {"model.recurrent": False})
    assert carried(connection(open_policy(tmp_path / "run", "cpu")), [as_openpi(0), *at(5, 2)]) == [False] * 3
