"""The GPU benchmarks must work the first time that they meet a GPU."""

import json
import os
import subprocess
import sys

import pytest
import torch

from benchmarks.parts import run_part
from benchmarks.rows import Row, alternate, fastest
from testkit.paths import REPOSITORY

RATES = {"teachers-gpu", "step-gpu", "latency-gpu", "latency-large"}
CHECKS = {"error-pi3", "error-lingbot-depth", "error-actions", "error-losses", "error-gradient"}
CHECKS |= {"error-actions-large", "learning", "memory-paper", "memory-lora"}


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.integration
def test_the_gpu_set_runs_and_passes_its_checks_at_a_tiny_size(tmp_path, compiler):
    command = [sys.executable, "-m", "benchmarks", "tiny", "--compiler", compiler, "--out", tmp_path / "rows.json"]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = {row["name"]: row for row in json.loads((tmp_path / "rows.json").read_text())}
    assert all(rows[name]["ours"] > 0 and rows[name]["ratio"] is None for name in RATES)
    assert all(0 < rows[name]["ours"] < rows[name]["baseline"] for name in CHECKS)
    assert "not measured" in done.stdout


def test_a_higher_ratio_is_better_and_nan_passes_no_check():
    assert Row.of_rates("", 6, 2, "").ratio == Row.of_costs("", 2, 6, "").ratio == 3
    assert [Row.of_check("", value, 1, "").passes for value in (0, 1, 1.5, float("nan"))] == [True, True, False, False]


def test_sides_take_turns_and_give_their_medians():
    calls, ticks = [], iter([0, 1, 1, 11, 11, 13, 13, 43, 43, 143, 143, 163])
    sides = (lambda: calls.append("a"), None, lambda: calls.append("b"))
    assert alternate(*sides, rounds=3, clock=lambda: next(ticks)) == [2, None, 20]
    assert calls == ["a", "b"] * 3


def test_a_setting_that_does_not_run_is_passed_over(capsys):
    def too_large():
        raise torch.OutOfMemoryError

    assert fastest({"large": too_large, "small": dict}) == ("small", dict)
    assert fastest({"large": too_large, "broken": lambda: 1 / 0}) == (None, None)
    assert "Left out broken: ZeroDivisionError" in capsys.readouterr().err


def dies_after_one_row(_rig):
    yield Row.of_rates("first", 6, 2, "")
    os._exit(1)


@pytest.mark.integration
def test_a_part_that_dies_keeps_the_rows_that_it_reached():
    assert run_part(f"{__name__}:dies_after_one_row", None, "eager") == ([Row("first", 6, 2, 3, "")], False)
