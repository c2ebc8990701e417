import json
import re
import shutil
import sys
from unittest.mock import Mock

import pytest
import torch
from typer.testing import CliRunner

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.cli import app
from evoscene_trainer.config.overrides import override, parse_assignments, preset, read_file, without_recipe
from evoscene_trainer.config.presets import PRESETS, RECIPE
from evoscene_trainer.config.schema import Config, OptimizerConfig
from evoscene_trainer.runs.folder import RunFolder
from evoscene_trainer.training.optimizer import learning_rate
from testkit.paths import REPOSITORY
from testkit.training import metrics, run

YAML = (
    "# Mine\noptimizer:\n  learning_rate: 3e-5\nmodel.key_frames: [10, 20]\ndata:\n  state: 'on'\ninit.weights: null\n"
)
AS_JSON = {"optimizer": {"learning_rate": 3e-5}, "model": {"key_frames": [10, 20]}, "data.state": ["on"]}


def test_the_paper_preset_is_the_papers_recipe():
    paper = preset("paper")
    assert (paper.steps, paper.batch.chunks, paper.model.slots, paper.model.euler_steps) == (20_000, 256, 16, 10)
    assert [learning_rate(paper.optimizer, step, 20_000) for step in (1, 20_000)] == [1e-4, 1e-4]
    assert (paper.init.weights, paper.runtime.precision) == ("robbyant/lingbot-vla-4b", "bf16")


@pytest.mark.parametrize("name", PRESETS)
def test_our_sizes_have_the_recipe_and_the_papers_presets_have_not(name):
    config = preset(name)
    model = config.model
    if name in ("large", "lora", "small", "tiny"):
        assert model.future_scenes == "queried" and model.memory > 0 and config.loss.outlook > 0
    else:
        assert (model.future_scenes, model.memory, model.time_shift) == ("denoised", 0, 1)
        assert (config.loss.outlook, config.loss.scene_fm, config.data.wrong_priors) == (0, 0.01, 0)
        assert without_recipe(config, typed=()) == config


def test_the_default_is_the_papers_size_with_the_recipe(typed):
    assert typed() == preset("large") == override(preset("paper"), RECIPE)
    assert without_recipe(preset("large"), typed=()) == preset("paper")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"init.embedding_scale": 0.2}, "no longer takes init.embedding_scale"),
        ({"loss.times": "euler"}, "no longer takes loss.times"),
        ({"loss.pure_noise": 0.3}, "no longer takes loss.pure_noise"),
        ({"model.memory": 0.999}, "takes all 64 channels"),
    ],
)
def test_a_new_run_refuses_retired_settings_and_a_scene_that_is_all_memory(store, tmp_path, settings, message):
    with pytest.raises(EvoSceneError, match=message):
        run([store], tmp_path / "run", 1, settings)


def test_the_linear_schedule_warms_up_and_falls_evenly_without_reaching_zero():
    settings = OptimizerConfig(learning_rate=1, warmup=2, schedule="linear")
    assert [learning_rate(settings, step, 5) for step in range(1, 6)] == [0.5, 1, 0.75, 0.5, 0.25]
    assert learning_rate(settings, 2, 2) == 1


def test_the_lora_schedule_warms_up_and_decays():
    rates = [learning_rate(preset("lora").optimizer, step, 1100) for step in (1, 100, 600, 1100)]
    assert rates == pytest.approx([1e-6, 1e-4, 5.5e-5, 1e-5])


@pytest.mark.parametrize("text", [YAML, json.dumps(AS_JSON | {"init.weights": None}, indent="\t")])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_files_as_people_save_them_equal_the_command_line(tmp_path, text, encoding, newline):
    (tmp_path / "settings").write_text(text, encoding=encoding, newline=newline)
    config = override(Config(), read_file(tmp_path / "settings"))
    assert (config.optimizer.learning_rate, config.model.key_frames, config.data.state) == (3e-5, (10, 20), ("on",))
    typed = ["optimizer.learning_rate=0.00003", "model.key_frames=10,20", "data.state=[on]", "init.weights=none"]
    assert config == override(Config(), parse_assignments(typed))


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("checkpoint.evry=5", "Did you mean checkpoint.every?"),
        ("horizon=5", "Did you mean model.horizon?"),
        ("batch.lanes=0", "batch.lanes cannot be '0'"),
        ("optimizer.learning_rate=inf", "finite"),
        ("data.layout=joined", "'flat', 'grouped' or 'arms'"),
        ("backbone.kv_heads=3", "multiple of kv_heads"),
        ("steps", "KEY=VALUE"),
    ],
)
def test_a_bad_setting_is_named(assignment, message):
    with pytest.raises(EvoSceneError, match=re.escape(message)):
        override(Config(), parse_assignments([assignment]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: [", "neither YAML nor JSON"),
        ("- 1", "no settings"),
        ("log: {every: 1}\nlog.every: 2", "twice"),
        ("init:\n  weights:  # /data/lingbot", "gives init.weights no value"),
        ("steps: 5\nepochs: 2", "both steps and epochs"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(EvoSceneError, match=f"bad.yaml .*{message}"):
        read_file(tmp_path / "bad.yaml")


def test_the_docs_list_every_setting_and_preset():
    page = (REPOSITORY / "docs/training.md").read_text()
    assert [name for name in [*Config().flat(), *PRESETS] if f"`{name}`" not in page] == []
    assert len({preset(name) for name in PRESETS}) == len(PRESETS)


def test_the_command_saves_its_settings_and_continues_from_them(store, tmp_path):
    (tmp_path / "mine.yaml").write_text("seed: 1\nlog.every: 2\nbatch.lanes: 3\nvalidation.batches: 1")
    start = [str(store), "--out", str(tmp_path / "run")]
    changes = ["--config", str(tmp_path / "mine.yaml"), "--set", "batch.lanes=2", "--seed", "7"]
    assert CliRunner().invoke(app, [*start, "--preset", "tiny", *changes, "--steps", "3"]).exit_code == 0
    assert CliRunner().invoke(app, [*start, "--steps", "4", "--set", "runtime.peak_tflops=1"]).exit_code == 0
    config = RunFolder(tmp_path / "run").read().config
    assert (config.seed, config.batch.lanes, config.steps, config.backbone.width) == (7, 2, 4, 64)
    lines = metrics(tmp_path / "run")
    assert [line["step"] for line in lines] == [2, 3, 4]
    watched = ["grad_norm", "samples_per_second", "flops_share", "data_wait_share", "peak_memory_gb", "val/loss/pred"]
    assert all(lines[-1][key] > 0 for key in [*watched, "val/action_error", "val/action_error/13_action[13]"])

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss/geo")] == pytest.approx([line["loss/geo"] for line in lines])
    assert b"    batch.lanes: 2\n" in board.Tensors("settings/text_summary")[-1].tensor_proto.string_val[0]


@pytest.fixture
def typed(store, tmp_path, monkeypatch):
    """The settings that a command line comes to."""

    def settings(*arguments):
        found = []
        with monkeypatch.context() as patch:
            patch.setattr("evoscene_trainer.train.train", lambda stores, out, config, typed: found.append(config))
            result = CliRunner().invoke(app, [str(store), "--out", str(tmp_path / "run"), *map(str, arguments)])
        assert result.exit_code == 0, result.output
        return found[0]

    return settings


def test_the_later_of_two_lengths_wins(typed, tmp_path):
    first, second = tmp_path / "first.yaml", tmp_path / "second.yaml"
    first.write_text("steps: 2e4\nseed: 3\noptimizer:\n  # learning_rate: 1e-5\n")
    second.write_text("epochs: 2")
    assert typed("--config", first).steps == 20_000
    both = typed("--config", first, "--config", second)
    assert (both.steps, both.epochs, both.seed) == (None, 2, 3)
    assert typed("--config", first, "--set", "epochs=1").steps is None
    assert typed("--config", second, "--steps", "1.5e3").steps == 1500


def test_a_preset_does_not_undo_what_a_continuing_run_was_told(typed, store, tmp_path):
    run([store], tmp_path / "run", 2, {"checkpoint.keep": 100, "checkpoint.every": 1})
    again = typed("--preset", "tiny")
    assert (again.checkpoint.keep, again.steps) == (100, 200)
    shutil.rmtree(tmp_path / "run/checkpoints/step-000002")
    assert typed("--preset", "tiny").steps == 2
    assert typed("--preset", "tiny", "--set", "checkpoint.keep=5").checkpoint.keep == 5


def test_a_run_keeps_its_layout_when_the_default_changes(store, tmp_path):
    run([store], tmp_path / "run", 1, {"data.layout": "grouped"})
    run([store], tmp_path / "run", 2)
    assert RunFolder(tmp_path / "run").read().config.data.layout == "grouped"


def test_the_console_gives_the_validation_and_a_summary(store, tmp_path, capsys):
    line = run([store], tmp_path / "run", 2, {"loss.pred": 0})[-1]
    said = capsys.readouterr().out
    assert "Starting from nothing" in said
    assert f"Validation at step 2: loss {line['val/loss']:.4g} (act_fm {line['val/loss/act_fm']:.4g}," in said
    assert re.search(r"Trained steps 1 to 2 in .*\nBest by val/loss/act_fm.*step-000002\nFinished", said)
    assert (tmp_path / "run/pictures/step-000002.png").exists()


@pytest.mark.parametrize("name", ["wandb", "trackio"])
def test_a_tracker_gets_the_figures_and_its_failure_stops_nothing(store, tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(EvoSceneError, match=f"pip install {name}"):
        run([store], tmp_path / "run", 3, {"log.tracker": name})
    library = Mock(__spec__="installed")
    library.log.side_effect = [None, ConnectionError("away"), None, None, None]
    monkeypatch.setitem(sys.modules, name, library)
    lines = run([store], tmp_path / "run", 3, {"log.tracker": name, "log.project": "bowls"})
    started = library.init.call_args.kwargs
    assert (started["project"], started["config"]["steps"], library.finish.call_count) == ("bowls", 3, 1)
    sent = [(call.kwargs["step"], call.args[0]["loss"]) for call in library.log.call_args_list[:3]]
    assert sent == [(line["step"], line["loss"]) for line in lines]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--preset", "tiyn"], "Did you mean tiny?"),
        (["--preset", "tiny", "--config", "absent.yaml"], "absent.yaml"),
        (["--preset", "tiny", "absent-store"], "absent-store is not a store"),
        pytest.param([], "use --preset tiny", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU")),
    ],
)
def test_a_mistake_is_one_plain_message(store, tmp_path, arguments, message):
    result = CliRunner().invoke(app, [str(store), "--out", str(tmp_path / "run"), *arguments])
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr
    assert not (tmp_path / "run").exists()
