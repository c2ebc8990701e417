import sys

import pytest
from huggingface_hub import constants

from testkit.teachers import write_checkpoints, write_dinov2


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-teachers")
    return write_checkpoints(folder) | {"dinov2": write_dinov2(folder / "dinov2")}


@pytest.fixture
def offline_cache(tmp_path, monkeypatch):
    """An empty Hub cache, and no way to fill it."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


@pytest.fixture
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Tests rewrite a file within one second.
    return tmp_path
