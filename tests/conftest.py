import os
import time

import pytest
from hypothesis import HealthCheck, settings

from evoscene_schemas.storage import retry
from testkit.hub import fake_hub

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # As the commands do, before torch is imported.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.01)))
    monkeypatch.setattr(retry, "LONGEST_PAUSE", 0.01)


@pytest.fixture
def hub(tmp_path, short_pauses):
    with fake_hub(tmp_path) as server:
        yield server
