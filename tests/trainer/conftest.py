import pytest
import torch

from tests.support.stores import random_episode, write_store
from tests.trainer.helpers import KEY_FRAMES


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """These tensors are too small to gain from more, and subprocesses must round as this process does."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """Three views, with targets on every frame. Five episodes, so that one is held out."""
    path = tmp_path_factory.mktemp("stores") / "plain"
    write_store(path, [random_episode(20 + 3 * i, seed=i) for i in range(5)], key_frames=KEY_FRAMES)
    return path


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    """Two stores and what they hold. Both have off-stride chunks, and the second lacks a view and has another codec."""
    root = tmp_path_factory.mktemp("stores")
    common = {"key_frames": KEY_FRAMES, "stride": 2}
    full = write_store(root / "full", [random_episode(15 + 2 * i, seed=i) for i in range(5)], piece_frames=8, **common)
    episodes = [
        random_episode(19, seed=10 + i, views=2, instruction="open the drawer, and then close it") for i in (0, 1)
    ]
    partial = write_store(root / "partial", episodes, views=("head", "right_wrist"), codec="fp32", **common)
    return {root / "full": full, root / "partial": partial}
