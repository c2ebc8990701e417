"""How a global batch is spread over ranks and micro-batches changes nothing but rounding."""

import shutil
import signal
import subprocess
import sys
from itertools import islice
from os import environ

import pytest

from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.steps import plan_steps
from evoscene_trainer.policy.prompt import byte_tokenizer
from testkit.training import OURS, losses, metrics, run, seeded_checkpoint, tiny
from tests.trainer.processes import LOOPBACK, command_line, free_port, launch

STEPS = 6
# Five lanes divide over no number of ranks used here, so filler lanes are in play too.
SETTINGS = {"batch.lanes": 5, "batch.unroll": 3, "data.weights": "1,1", "checkpoint.every": 3, "validation.every": 3}
SETTINGS |= {"optimizer.warmup": 0, "data.colour_jitter": 0.2}


def assert_same(ours, theirs, rel=2e-5):
    assert len(ours) == len(theirs)
    for a, b in zip(ours, theirs, strict=True):
        keys = [key for key in b if key.startswith(("step", "loss", "grad_norm", "val/"))]
        for key in keys:
            # One dimension of a few sampled chunks averages far less rounding away than a loss does.
            limit = 10 * rel if key.startswith("val/action_error/") and rel < 1e-3 else rel
            assert a[key] == pytest.approx(b[key], rel=limit), key


def planned(mixed, first, last):
    config = tiny(SETTINGS)
    return list(
        islice(plan_steps(Corpus([str(path) for path in mixed], config), config, byte_tokenizer()), first, last)
    )


@pytest.fixture(scope="module")
def alone(mixed, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone") / "run"
    run(mixed, out, STEPS, SETTINGS)
    return out


@pytest.fixture(scope="module")
def sharded(mixed, tmp_path_factory):
    out = tmp_path_factory.mktemp("sharded") / "run"
    return out, launch(mixed, out, STEPS, SETTINGS | {"batch.micro_lanes": 2, "runtime.recompute": True}, ranks=2)


def test_the_steps_hold_all_that_could_go_wrong(mixed):
    steps = planned(mixed, 0, STEPS)
    assert all(not step.has_targets.all() and not step.indices.is_chain_start.all() for step in steps)
    assert all(set(step.indices.source[step.has_targets]) == {0, 1} for step in steps[:1])
    assert not steps[3].indices.is_chain_start[0].all()  # A prior crosses the checkpoint.


@pytest.mark.parametrize("micro_lanes", [1, 2])
def test_accumulation_gives_the_losses_of_one_batch(mixed, alone, tmp_path, micro_lanes):
    assert_same(run(mixed, tmp_path / "run", STEPS, SETTINGS | {"batch.micro_lanes": micro_lanes}), metrics(alone))


def test_wrong_priors_depend_on_neither_micro_batches_nor_a_resume(mixed, tmp_path, monkeypatch):
    settings = SETTINGS | OURS
    without = run(mixed, tmp_path / "without", 3, settings)
    monkeypatch.setattr("evoscene_trainer.data.steps.STEPS_BEFORE_WRONG_PRIORS", 1)
    whole = run(mixed, tmp_path / "whole", 3, settings)
    assert losses(whole)[0] == losses(without)[0] and losses(whole) != losses(without)
    assert_same(run(mixed, tmp_path / "narrow", 3, settings | {"batch.micro_lanes": 2}), whole)
    run(mixed, tmp_path / "stopped", 1, settings)
    assert losses(run(mixed, tmp_path / "stopped", 3, settings)) == losses(whole)


@pytest.mark.integration
def test_two_fsdp_ranks_give_the_losses_of_one_process(alone, sharded):
    assert_same(metrics(sharded[0]), metrics(alone))


@pytest.mark.integration
def test_each_unit_is_gathered_once_per_step_and_reduced_once_per_micro_batch(sharded):
    units, micro_batches, validations = 2 + 1 + 2 + 1, 2, 2  # Vision blocks, the embedding, layers and the root.
    for seen in sharded[1]:
        assert len(seen["reductions"]) == units * micro_batches * STEPS
        assert units * STEPS <= len(seen["gathers"]) <= units * (STEPS + validations)


def halfway(source, out):
    shutil.copytree(source, out)
    shutil.rmtree(out / f"checkpoints/step-{STEPS:06d}")
    return out


@pytest.mark.integration
def test_two_ranks_continue_as_one(mixed, sharded, tmp_path):
    assert_same(run(mixed, halfway(sharded[0], tmp_path / "run"), STEPS, SETTINGS), metrics(sharded[0]))


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.integration
def test_one_rank_continues_as_several_on_the_same_samples(mixed, alone, tmp_path, ranks):
    """A signal to one rank stops and saves them all. Of four ranks, the last has no lane."""
    out = halfway(alone, tmp_path / "run")
    signalled = {"KILL_AT": "step:2", "SIGNAL": str(int(signal.SIGUSR1))}
    seen = launch(mixed, out, STEPS, SETTINGS, ranks, expect=128 + signal.SIGUSR1, **signalled)
    assert_same(metrics(out), metrics(alone)[:5])
    assert (out / "checkpoints/step-000005/checkpoint.json").exists()
    chunks = (
        pair for s in planned(mixed, 3, STEPS) for pair in zip(s.indices.source.flat, s.indices.row.flat, strict=True)
    )
    expected = {(str(list(mixed)[source]), row) for source, row in chunks}
    assert {tuple(row) for rank in seen for row in rank["rows"]} == expected


@pytest.mark.slow
def test_two_ranks_killed_while_saving_continue_bit_for_bit(mixed, sharded, tmp_path):
    settings = SETTINGS | {"batch.micro_lanes": 2, "runtime.recompute": True}
    launch(mixed, tmp_path / "run", STEPS, settings, ranks=2, expect=-signal.SIGKILL, KILL_AT="write:2")
    launch(mixed, tmp_path / "run", STEPS, settings, ranks=2)
    assert losses(metrics(tmp_path / "run")) == losses(metrics(sharded[0]))


@pytest.mark.integration
def test_two_ranks_each_hold_the_frozen_weights_whole_and_save_them_once(mixed, tmp_path):
    settings = SETTINGS | seeded_checkpoint(tmp_path / "weights") | {"lora.rank": 4}
    run(mixed, tmp_path / "run", 1, settings)
    launch(mixed, tmp_path / "run", 2, settings, ranks=2)
    assert_same(run(mixed, tmp_path / "run", 3, settings), run(mixed, tmp_path / "alone", 3, settings))


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4])
def test_the_gpu_recipe_runs_on_two_cpu_ranks(mixed, tmp_path, rank):
    """Official weights, bf16, recomputation and whole-block graphs under FSDP, with and without LoRA."""
    settings = SETTINGS | seeded_checkpoint(tmp_path / "weights", shards=2) | {"lora.rank": rank}
    gpu = {"runtime.precision": "bf16", "runtime.recompute": True, "runtime.compile": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMPILE_BACKEND", "aot_eager")
        launch(mixed, tmp_path / "sharded", 2, settings | gpu, ranks=2)
    assert_same(metrics(tmp_path / "sharded"), run(mixed, tmp_path / "alone", 2, settings), rel=0.1)


@pytest.mark.slow
def test_torchrun_launches_it(mixed, alone, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    arguments = command_line(mixed, tmp_path / "run", STEPS, SETTINGS)
    subprocess.run([*torchrun, *loopback, "-m", "evoscene_trainer", *arguments], env=environ | LOOPBACK, check=True)
    assert_same(metrics(tmp_path / "run"), metrics(alone))
