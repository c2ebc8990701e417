import os
import time

import pytest
from hypothesis import HealthCheck, settings

from tests.support.hub import fake_hub

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # As the commands do, before torch is imported.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.01)))
    with fake_hub(tmp_path) as server:
        yield server
