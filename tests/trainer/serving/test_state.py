"""A state far outside the training data is clipped for the network, so the client has to be told."""

import warnings

import numpy as np
import pytest

from evoscene_client import Client, StateWarning
from testkit.serving import as_openpi, observation
from tests.trainer.serving.clients import stock_client

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Of how openpi's client connects.
IMAGES, STATE, TEXT = observation(0)
IN_DEGREES = np.where(np.arange(14) == 3, 90.0, 0.0)
TOLD = "far outside the training data in 1 of 14 dimensions: observation.state[3] is 90,"


def test_no_recorded_state_is_far(policy, truth):
    assert not any(policy.spec.state_warning(state) for episode in truth.values() for state in episode.state)


def test_each_reply_tells_and_the_actions_still_come(port):
    client = stock_client(port)
    for chunk, state in enumerate([IN_DEGREES, STATE, IN_DEGREES]):
        reply = client.infer(as_openpi(0) | {"state": state, "episode_step": 4 * chunk})
        assert reply["state_warning"] is None if state is STATE else TOLD in reply["state_warning"]
        assert reply["actions"].shape == (4, 14)


def test_our_client_warns_once_an_episode(port):
    with Client(port=port) as client:
        for _ in range(2):
            client.reset()
            with pytest.warns(StateWarning) as caught:
                assert all(TOLD in client.act(IMAGES, IN_DEGREES, TEXT).state_warning for _ in range(3))
            assert len(caught) == 1


def test_a_robot_can_make_the_warning_an_error(port):
    with Client(port=port) as client, warnings.catch_warnings(action="error", category=StateWarning):
        client.act(IMAGES, STATE, TEXT)
        for _ in range(2):
            with pytest.raises(StateWarning):
                client.act(IMAGES, IN_DEGREES, TEXT)


def test_the_python_policy_logs_it_once(policy, caplog):
    assert all(TOLD in policy.infer(IMAGES, IN_DEGREES, TEXT).state_warning for _ in range(2))
    assert caplog.text.count(TOLD) == 1


@pytest.mark.parametrize(("always", "near", "far"), [(0, 0.01, 0.5), (90, 91, 1.57)])
def test_a_joint_that_never_moved_may_tremble_but_not_be_elsewhere(policy, always, near, far):
    spec = policy.spec.replace(state=policy.spec.state.replace(centre=[always] * 14, spread=[0] * 14))
    assert spec.state_warning(np.full(14, near)) is None
    assert "14 of 14" in spec.state_warning(np.full(14, far))
