"""Runs tests/null_gpu and the counts at full size, on a stand-in driver that must be loaded as a process starts."""

import json
import os
import subprocess
import sys

import pytest
import torch

from benchmarks import null_gpu
from testkit.paths import REPOSITORY

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch has no CUDA code to run")


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
@pytest.mark.integration
def test_the_cuda_code_on_a_stand_in_driver(marks):
    arguments = [sys.executable, "-m", "pytest", "-q", "-m", marks, "tests/null_gpu"]
    assert subprocess.run(arguments, cwd=REPOSITORY, env=os.environ | null_gpu.environment()).returncode == 0


@pytest.mark.slow
def test_the_counts_at_full_size_are_within_their_limits(tmp_path):
    subprocess.run([sys.executable, "-m", "benchmarks", "null-gpu", "--out", tmp_path / "rows.json"], cwd=REPOSITORY)
    passes = {row["name"]: row["passes"] for row in json.loads((tmp_path / "rows.json").read_text())}
    assert {"step-launches", "lora-launches", "chunk-kernels", "late-graphs"} <= passes.keys()
    assert all(passes.values())
