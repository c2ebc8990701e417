import json
import os
import shutil
import signal

import numpy as np
import pytest
import torch

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.objective.objective import Objective
from evoscene_trainer.runs import checkpoint, files
from evoscene_trainer.runs.folder import RunFolder
from testkit.stores import TEACHERS, card, random_episode, write_store
from testkit.training import KEY_FRAMES, begun, losses, metrics, run, saved_tensors
from tests.trainer.processes import launch

STEPS = 9
SETTINGS = {"checkpoint.every": 2, "checkpoint.keep": 2, "data.colour_jitter": 0.1, "data.weights": "2,1"}


@pytest.fixture(scope="module")
def unbroken(mixed, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken") / "run"
    torch.set_num_threads(1)
    run(mixed, out, STEPS, SETTINGS)
    return out


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")


def assert_identical(out, unbroken):
    assert losses(metrics(out)) == losses(metrics(unbroken))
    ours, theirs = saved_tensors(out, STEPS), saved_tensors(unbroken, STEPS)
    assert all(torch.equal(ours[key], theirs[key]) for key in theirs)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("moment", "left"),
    [
        ("step:8", "step-000004"),
        ("write:3", "step-000006.partial"),
        pytest.param("commit:4", "step-000002.partial", marks=pytest.mark.slow),
        pytest.param("write:1", "step-000002.partial", marks=pytest.mark.slow),
    ],
)
@pytest.mark.integration
def test_a_run_killed_with_signal_9_continues_bit_for_bit(mixed, unbroken, tmp_path, moment, left):
    out = tmp_path / "run"
    launch(mixed, out, STEPS, SETTINGS, expect=-signal.SIGKILL, KILL_AT=moment)
    assert (out / "checkpoints" / left).exists()
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "lo')
    run(mixed, out, STEPS, SETTINGS)
    assert_identical(out, unbroken)
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == ["step-000008", "step-000009"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_the_step_under_way(mixed, unbroken, tmp_path, monkeypatch, number):
    forward, calls = Objective.forward, []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 3:
            signal.raise_signal(number)
        return forward(*arguments)

    monkeypatch.setattr(Objective, "forward", interrupted)
    with pytest.raises(SystemExit) as stop:
        run(mixed, tmp_path / "run", STEPS, SETTINGS)
    assert (stop.value.code, RunFolder(tmp_path / "run").saved_steps()) == (128 + number, [2, 3])
    run(mixed, tmp_path / "run", STEPS, SETTINGS)
    assert_identical(tmp_path / "run", unbroken)


def test_a_finished_run_continues_with_more_steps_and_otherwise_stays(mixed, unbroken, tmp_path, capsys):
    out = tmp_path / "run"
    run(mixed, out, 5, SETTINGS)
    run(mixed, out, STEPS, SETTINGS | {"runtime.readers": 3, "validation.every": 2})
    assert_identical(out, unbroken)
    before = contents(out / "checkpoints"), metrics(out)
    assert before == (contents(out / "checkpoints"), run(mixed, out, 4, SETTINGS))
    assert "has already reached step 9" in capsys.readouterr().out


@pytest.mark.parametrize(
    "file",
    [
        "checkpoints/step-000009/rank-0000.safetensors",
        "checkpoints/step-000009/checkpoint.json",
        "run.json",
        "tokenizer.json",
    ],
)
def test_damage_is_reported_and_nothing_is_changed(mixed, copy, file):
    path, generator = copy / file, np.random.default_rng(0)
    whole = path.read_bytes()
    flipped = [bytearray(whole) for _ in range(12)]
    for data in flipped:
        data[generator.integers(len(data))] ^= 1 << generator.integers(8)
    for data in [*flipped, whole[: len(whole) // 2], b""]:
        path.write_bytes(data)
        before = contents(copy)
        with pytest.raises(EvoSceneError, match=f"{path.name} is .*damaged"):
            run(mixed, copy, STEPS + 1, SETTINGS)
        assert contents(copy) == before


def test_the_way_past_a_damaged_checkpoint_works(mixed, unbroken, copy):
    (copy / "checkpoints/step-000009/rank-0000.safetensors").unlink()
    with pytest.raises(EvoSceneError, match="step-000009 away to go on from step 8"):
        run(mixed, copy, STEPS, SETTINGS)
    shutil.rmtree(copy / "checkpoints/step-000009")
    run(mixed, copy, STEPS, SETTINGS)
    assert_identical(copy, unbroken)


def test_lost_checkpoints_never_mean_a_restart(mixed, copy):
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(EvoSceneError, match="holds no checkpoint"):
        run(mixed, copy, STEPS, SETTINGS)


def test_a_newer_format_is_refused(mixed, copy, monkeypatch):
    folder = RunFolder(copy)
    record = folder.read()
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT_VERSION", 99)
        folder.write(record)
    with pytest.raises(EvoSceneError, match=r"format version 99.*Upgrade"):
        run(mixed, copy, STEPS, SETTINGS)


@pytest.mark.parametrize("change", [{"seed": 1}, {"batch.lanes": 8}, {"optimizer.learning_rate": 0.1}])
def test_other_settings_are_refused_by_name(mixed, copy, change):
    with pytest.raises(EvoSceneError, match=f"changes {next(iter(change))} from"):
        run(mixed, copy, STEPS + 1, SETTINGS | change)


def test_a_store_may_move_and_grow_but_not_change(tmp_path, capsys):
    episodes = [random_episode(14, seed=seed, signals={"effort": np.full((14, 2), seed)}) for seed in range(3)]
    settings = {"data.state": "observation.state,effort"}
    write_store(tmp_path / "first", episodes[:2], key_frames=KEY_FRAMES)
    expected = run([tmp_path / "first"], tmp_path / "unbroken", 4, settings)
    run([tmp_path / "first"], tmp_path / "run", 2, settings)

    write_store(tmp_path / "swapped", [episodes[0], episodes[2]], key_frames=KEY_FRAMES)
    with pytest.raises(EvoSceneError, match=r"frames/000/000001\.tar of .*swapped is not the one"):
        run([tmp_path / "swapped"], tmp_path / "run", 4, settings)
    with pytest.raises(EvoSceneError, match="Give the same stores"):
        run([tmp_path / "first", tmp_path / "swapped"], tmp_path / "run", 4, settings)

    write_store(tmp_path / "grown", episodes, key_frames=KEY_FRAMES, teachers=(*TEACHERS, card("pi3x", "3d")))
    assert losses(run([tmp_path / "grown"], tmp_path / "run", 4, settings)) == losses(expected)
    assert "has gained 14 frames" in capsys.readouterr().out

    episodes[1].signals["effort"][3] = 7
    write_store(tmp_path / "edited", episodes[:2], key_frames=KEY_FRAMES)
    with pytest.raises(EvoSceneError, match=r"states, actions or instructions of .* have changed"):
        run([tmp_path / "edited"], tmp_path / "run", 5, settings)


def test_a_damaged_shard_stops_the_run(tmp_path):
    write_store(tmp_path / "store", [random_episode(3)], key_frames=KEY_FRAMES)
    with (tmp_path / "store/pi3/000/000000.tar").open("r+b") as tar:
        tar.seek(2000)
        tar.write(b"damage")
    with pytest.raises(EvoSceneError, match=r"pi3/000/000000\.tar is damaged at episode 'fake/episode0', frame 0"):
        run([tmp_path / "store"], tmp_path / "run", 2)


@pytest.mark.parametrize("what", ["loss", "gradient"])
def test_a_non_finite_step_changes_nothing_and_names_its_samples(store, tmp_path, monkeypatch, what):
    forward = Objective.forward

    def broken(self, batch, carried):
        outcome = forward(self, batch, carried)
        if what == "gradient":
            outcome.losses.register_hook(lambda gradient: gradient * torch.inf)
            return outcome
        return outcome._replace(losses=outcome.losses + torch.where(torch.arange(8) == 5, torch.nan, 0))

    with begun([store], tmp_path / "stepped") as (trainer, batches):
        trainer.state.step(batches, 0.1)
        before = {key: rows.values.clone() for key, rows in trainer.state.tensors().items() if key != "priors"}
        monkeypatch.setattr(Objective, "forward", broken)
        trainer.state.step(batches, 0.1)
        assert all(torch.equal(trainer.state.tensors()[key].values, values) for key, values in before.items())
    with begun([store], tmp_path / "planned") as (trainer, batches):
        culprit = trainer.corpus.sources[0].store.index.locate(next(batches).step.indices.row[1, 1])
    with pytest.raises(EvoSceneError, match=f"The {what} of step 1 is not finite") as error:
        run([store], tmp_path / "run", 2, {"checkpoint.every": 1})
    assert f"{culprit}\n" in str(error.value)
    assert str(error.value).count("fake/episode") == (1 if what == "loss" else 8)
    assert not RunFolder(tmp_path / "run").saved_steps()


def test_a_full_disk_is_reported_and_costs_no_checkpoint(mixed, copy, monkeypatch):
    def full(*_):
        raise OSError(28, os.strerror(28))

    before = contents(copy / "checkpoints")
    monkeypatch.setattr(checkpoint, "save_file", full)
    with pytest.raises(EvoSceneError, match=r"Step 10 could not be saved.*No space left"):
        run(mixed, copy, 20, SETTINGS)
    assert contents(copy / "checkpoints") == before


def test_a_folder_that_is_not_a_run_is_never_written_to(store, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out in (tmp_path, tmp_path / "notes.txt", store):
        with pytest.raises(EvoSceneError, match="is not a run"):
            run([store], out, 1)
    (tmp_path / "run.json").write_text(json.dumps({"name": "another tool's"}))
    with pytest.raises(EvoSceneError, match="is not EvoScene's"):
        run([store], tmp_path, 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes.txt", "run.json"]


def test_two_processes_cannot_share_a_run(store, tmp_path):
    with RunFolder(tmp_path / "run").locked(), pytest.raises(EvoSceneError, match="Another process is training"):
        run([store], tmp_path / "run", 1)
