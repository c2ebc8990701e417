"""Whatever ends a run, the last sound step is saved, and the run goes on to the same losses."""

import json
import random
import shutil
import signal
from functools import cache
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.reader.store import open_store
from evoscene_trainer.objective.objective import Objective
from evoscene_trainer.runs.checkpoint import held
from evoscene_trainer.runs.folder import RunFolder
from evoscene_trainer.serving.export import export_run
from evoscene_trainer.training.state import TrainState
from testkit.training import losses, metrics, run, saved_tensors
from tests.trainer.processes import launch

STEPS = 14
SETTINGS = {"checkpoint.every": 5, "validation.every": 7, "checkpoint.keep": 2}
SIGNALS = {"hang-up": signal.SIGHUP, "SIGTERM": signal.SIGTERM, "Ctrl-C": signal.SIGINT, "SIGKILL": signal.SIGKILL}
KINDS = ("store away", "hang-up", "blocked logs", "held-out shard", "full disk", "SIGTERM", "Ctrl-C", "SIGKILL")
QUICK = {(0, 1), (1, 1), (2, 1), (3, 1), (0, 2), (3, 2)}


@pytest.fixture(scope="module")
def unbroken(store, tmp_path_factory):
    @cache
    def on(ranks):
        out = tmp_path_factory.mktemp("unbroken") / "run"
        if ranks == 1:
            run([store], out, STEPS, SETTINGS)
        else:
            launch([store], out, STEPS, SETTINGS, ranks)
        return out

    return on


def damage_held_out(store, run_folder):
    (name,) = RunFolder(run_folder).read().stores[0].held_out
    shard = next(shard for shard in open_store(store).manifest.shards if shard.pieces[0].episode == name)
    tar = store / shard.path("pi3")
    tar.write_bytes(bytes(len(tar.read_bytes())))


@pytest.mark.parametrize(
    ("seed", "ranks"),
    [pytest.param(s, r, marks=[] if (s, r) in QUICK else pytest.mark.slow) for r in (1, 2) for s in range(30)],
)
@pytest.mark.integration
def test_a_seeded_accident_loses_no_finished_step(store, unbroken, tmp_path, seed, ranks):
    draw, kind, out = random.Random(seed), KINDS[seed % len(KINDS)], tmp_path / "run"
    own = shutil.copytree(store, tmp_path / "store")
    accident = {"KILL_AT": f"step:{draw.randint(2, 8)}"}
    if kind in SIGNALS:
        accident["SIGNAL"], code = str(int(SIGNALS[kind])), -9 if kind == "SIGKILL" else 128 + SIGNALS[kind]
    elif kind == "held-out shard":
        accident, code = {}, 0
        damage_held_out(own, unbroken(ranks))
    else:
        accident["ACCIDENT"], code = kind, int(kind != "blocked logs")
    on_first = kind == "blocked logs" or (kind != "SIGKILL" and draw.random() < 0.5)
    seen = launch([own], out, STEPS, SETTINGS, ranks, code, **({"first_rank": accident} if on_first else accident))

    if kind != "SIGKILL":
        assert not any("Traceback" in log.read_text() for log in tmp_path.glob("*.log"))
    if kind not in ("SIGKILL", "full disk"):
        assert {rank["finished"][-1] for rank in seen} == {RunFolder(out).saved_steps()[-1]}
    if kind == "held-out shard":
        assert "is damaged" in "".join(log.read_text() for log in tmp_path.glob("*.log"))
    if code and ranks == 1:
        run([store], out, STEPS, SETTINGS)
    elif code:
        launch([store], out, STEPS, SETTINGS, ranks)
    assert losses(metrics(out)) == losses(metrics(unbroken(ranks)))
    ours, theirs = saved_tensors(out, STEPS), saved_tensors(unbroken(ranks), STEPS)
    assert all(torch.equal(ours[key], theirs[key]) for key in theirs)


@pytest.mark.parametrize("fault", ["not finite", "out of memory"])
def test_a_step_that_fails_leaves_the_one_before_saved(store, unbroken, tmp_path, monkeypatch, fault):
    forward, calls = Objective.forward, []

    def failing(*arguments):
        calls.append(1)
        outcome = forward(*arguments)
        if len(calls) == 4 and fault == "out of memory":
            raise torch.OutOfMemoryError
        return outcome._replace(losses=outcome.losses * torch.nan) if len(calls) == 4 else outcome

    monkeypatch.setattr(Objective, "forward", failing)
    with pytest.raises(EvoSceneError, match=fault):
        run([store], tmp_path / "run", STEPS, SETTINGS)
    assert RunFolder(tmp_path / "run").saved_steps() == [3]
    assert losses(run([store], tmp_path / "run", STEPS, SETTINGS)) == losses(metrics(unbroken(1)))


def test_the_lock_is_held_while_weights_load_and_a_refusal_leaves_nothing(store, tmp_path, monkeypatch):
    def second_trainer(*_):
        run([store], tmp_path / "new/run", 1)

    monkeypatch.setattr("evoscene_trainer.train.initialise", second_trainer)
    with pytest.raises(EvoSceneError, match="Another process is training"):
        run([store], tmp_path / "new/run", 1)
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_of_another_run_is_refused(store, tmp_path):
    for name, steps in {"ours": 1, "theirs": 2}.items():
        run([store], tmp_path / name, steps)
    (tmp_path / "theirs/checkpoints/step-000002").rename(tmp_path / "ours/checkpoints/step-000002")
    with pytest.raises(EvoSceneError, match="belongs to another run"):
        run([store], tmp_path / "ours", 3)
    with pytest.raises(EvoSceneError, match="belongs to another run"):
        export_run(tmp_path / "ours", tmp_path / "policy")


def test_a_command_that_trains_nothing_changes_nothing(store, unbroken, tmp_path):
    out = shutil.copytree(unbroken(1), tmp_path / "run")
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    run([store], out, 3, SETTINGS | {"checkpoint.keep": 1})
    assert before == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


def test_whoever_may_read_the_run_may_read_its_weights(unbroken):
    assert len({path.stat().st_mode for path in (unbroken(1) / "checkpoints/step-000014").iterdir()}) == 1


def test_the_best_checkpoint_and_one_in_use_are_not_pruned(store, tmp_path, monkeypatch):
    validate, scores = TrainState.validate, iter([5, 1, 4, 3, 2, 6, 7, 8, 9])

    def scripted(*arguments):
        result = validate(*arguments)
        result.sums[0] = next(scores) * result.counts[0]
        return result

    monkeypatch.setattr(TrainState, "validate", scripted)
    out, settings = tmp_path / "run", {"validation.every": 1, "checkpoint.keep": 1}
    run([store], out, 4, settings)
    folder = RunFolder(out)
    assert folder.saved_steps() == [2, 4]
    folder.metrics.unlink()
    with held(folder.checkpoint(4)):
        run([store], out, 6, settings)
    assert folder.saved_steps() == [2, 4, 6]
    assert [export_run(out, tmp_path / str(step), step).step for step in ("best", "4", None)] == [2, 4, 6]
    assert json.loads(Path(tmp_path, "4/config.json").read_text())["planned_steps"] == 6
    assert "after 4 steps, of the 6 that were planned" in (tmp_path / "4/README.md").read_text()
    with pytest.raises(EvoSceneError, match=r"no checkpoint of step 3\. It has steps 2, 4, 6"):
        export_run(out, tmp_path / "gone", "3")
    run([store], out, 7, settings)
    assert folder.saved_steps() == [2, 7]
    run([store], out, 9, settings | {"validation.batches": 2})
    assert folder.saved_steps() == [2, 8, 9]
    assert export_run(out, tmp_path / "comparable", "best").step == 8


def test_a_validation_that_a_signal_prevented_is_made_up_for(store, unbroken, tmp_path):
    out = shutil.copytree(unbroken(1), tmp_path / "run")
    (out / "checkpoints/step-000014/score.json").unlink()
    run([store], out, STEPS + 1, SETTINGS)
    score = json.loads((out / "checkpoints/step-000014/score.json").read_text())
    assert score["loss"] == metrics(unbroken(1))[-1]["val/loss/act_fm"]


def test_a_checkpoint_is_taken_only_from_its_place_in_its_run(unbroken, tmp_path):
    out = shutil.copytree(unbroken(1), tmp_path / "run")
    for place in (out / "checkpoints/best", out / "keep/step-000014", tmp_path / "saved"):
        shutil.copytree(out / "checkpoints/step-000010", place)
        with pytest.raises(EvoSceneError, match="outside its place in a run"):
            export_run(place, tmp_path / "policy")
    (out / "checkpoints").rename(tmp_path / "disk")
    (out / "checkpoints").symlink_to(tmp_path / "disk")
    assert export_run(out / "checkpoints/step-000010", tmp_path / "policy").step == 10
    (out / "checkpoints/step-000099").symlink_to(tmp_path / "unmounted")
    with pytest.raises(EvoSceneError, match=r"step-000099/checkpoint\.json is damaged"):
        export_run(out, tmp_path / "newest")


def test_checkpoints_that_were_moved_or_renamed_stop_no_run(store, unbroken, tmp_path):
    out = shutil.copytree(unbroken(1), tmp_path / "run")
    (out / "checkpoints/step-000010").rename(tmp_path / "archive")
    (out / "checkpoints/step-000010").symlink_to(tmp_path / "archive")
    (out / "checkpoints/step-2").mkdir()
    (out / "checkpoints/step-000003").symlink_to(tmp_path / "unmounted")
    assert run([store], out, STEPS + 2, SETTINGS | {"checkpoint.every": 1})[-1]["step"] == STEPS + 2
    assert (tmp_path / "archive/rank-0000.safetensors").exists()


def test_a_first_step_that_fails_leaves_the_plan_as_it_was(store, unbroken, tmp_path, monkeypatch):
    out = shutil.copytree(unbroken(1), tmp_path / "run")
    monkeypatch.setattr(Objective, "forward", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(EvoSceneError, match="out of memory"):
        run([store], out, 5000, SETTINGS)
    assert (out / "run.json").read_bytes() == (unbroken(1) / "run.json").read_bytes()
