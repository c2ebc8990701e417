"""PyTorch's real CUDA code on the stand-in driver. tests/test_null_gpu.py runs these, in a process of their own.

Whatever is read back from this device is zero, so they check counts, memory and messages, and never values.
"""

import gc

import pytest
import torch

from benchmarks import null_gpu
from testkit.stores import random_episode, write_store
from testkit.training import KEY_FRAMES

collect_ignore_glob = [] if null_gpu.is_loaded() else ["test_*.py"]


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("stores") / "store"
    write_store(path, [random_episode(14, seed=seed) for seed in range(5)], key_frames=KEY_FRAMES)
    return path


@pytest.fixture
def leave_free(monkeypatch):
    """Shrinks the card, so that this many MiB are free."""

    def shrink(mebibytes):
        gc.collect()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        monkeypatch.setenv("NULL_GPU_MIB", str((total - free) // 2**20 + mebibytes))

    return shrink
