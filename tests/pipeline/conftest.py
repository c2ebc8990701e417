import time

import pytest

from tests.support.hub import fake_hub
from tests.support.teachers import write_checkpoints


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    return write_checkpoints(tmp_path_factory.mktemp("weights"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.01)))
    with fake_hub(tmp_path) as server:
        yield server
