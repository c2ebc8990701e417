import pytest
import torch

from evoscene_trainer.serving.export import export_run
from evoscene_trainer.serving.export_calibration import CalibrationOptions
from evoscene_trainer.serving.loading import open_policy
from testkit.serving import serving
from testkit.stores import random_episode, write_store
from testkit.training import KEY_FRAMES, run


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


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("serving")


@pytest.fixture(scope="session")
def truth(root):
    """What `root / "store"` holds."""
    return write_store(root / "store", [random_episode(14, seed=i) for i in range(5)], key_frames=KEY_FRAMES)


@pytest.fixture(scope="session")
def trained(root, truth):
    """Its horizon is 6 and its spacing 4. Two of the five episodes are held out."""
    run([root / "store"], root / "run", 3, {"model.spacing": 4, "data.held_out": 0.4})
    return root / "run"


@pytest.fixture(scope="session")
def exported(root, trained):
    export_run(trained, root / "policy")
    return root / "policy"


@pytest.fixture(scope="session")
def calm_store(root):
    """Enough episodes for a calibration. The `trained` run has seen none of them."""
    write_store(root / "calm", [random_episode(16, seed=100 + i) for i in range(40)], key_frames=KEY_FRAMES)
    return root / "calm"


@pytest.fixture(scope="session")
def calibrated(root, trained, calm_store):
    """The same policy as `exported`, with a `scene_surprise`."""
    export_run(trained, root / "calibrated", options=CalibrationOptions(stores=[str(calm_store)]))
    return root / "calibrated"


@pytest.fixture
def policy(exported):
    return open_policy(exported, "cpu")


@pytest.fixture(scope="session")
def port(exported):
    with serving(exported, "--max-message", 2) as port:
        yield port
