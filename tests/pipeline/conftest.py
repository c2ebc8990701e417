import pytest

from testkit.teachers import write_checkpoints


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    return write_checkpoints(tmp_path_factory.mktemp("weights"))
