import pytest

from evoscene_trainer.serving.export import export_run
from evoscene_trainer.serving.loading import open_policy
from tests.serving.helpers import KEY_FRAMES, serving
from tests.support.stores import random_episode, write_store
from tests.trainer.conftest import one_thread  # noqa: F401
from tests.trainer.helpers import run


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


@pytest.fixture
def policy(exported):
    return open_policy(exported, "cpu")


@pytest.fixture(scope="session")
def port(exported):
    with serving(exported, "--max-message", 2) as port:
        yield port
