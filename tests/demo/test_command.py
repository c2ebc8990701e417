import json

import pytest
from PIL import Image
from typer.testing import CliRunner

from evoscene_demo.cli import app
from evoscene_demo.commands import run_command
from evoscene_demo.tour.steps import prepare_folder
from evoscene_demo.tour.summary import summarise, verdict
from evoscene_schemas.errors import EvoSceneError


def test_the_summary_gives_both_ends_and_skips_steps_without_a_target(tmp_path):
    steps = [
        {"step": step, "loss/act_fm": 40 - step, "loss/geo": None, "loss/rep": {3: 2, 30: 3}.get(step)}
        | {"loss/pred": 0, "loss/scene_fm": 1 if step == 0 else None}
        for step in range(40)
    ]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(step) + "\n" for step in steps))
    rows = [line.split() for line in summarise(tmp_path / "metrics.jsonl").splitlines()[1:]]
    assert [row[:4] for row in rows] == [
        ["act_fm", "40.0000", "1.0000", "-98%"],
        ["geo", "too", "few", "steps"],
        ["rep", "2.0000", "3.0000", "+50%"],
        ["pred", "0.0000", "0.0000", "3D"],
        ["scene_fm", "too", "few", "steps"],
        ["outlook", "too", "few", "steps"],
    ]


def test_the_summary_owns_up_to_a_policy_that_fails():
    assert "1 of 4" in verdict([True, False, False, False])
    assert "has not learned" in verdict([True, False, False, False])
    assert "has not learned" not in verdict([True, True, True, False])


def test_running_again_replaces_only_the_demos_own_folders(tmp_path):
    for part in prepare_folder(tmp_path):
        (part / "old").mkdir(parents=True)
    (tmp_path / "notes.txt").write_text("mine")
    assert not any(part.exists() for part in prepare_folder(tmp_path))
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("out", [".", "store/data.txt"])
def test_what_is_not_the_demos_is_left_alone(tmp_path, out):
    (tmp_path / "store").mkdir()
    (tmp_path / "store" / "data.txt").write_text("mine")
    result = CliRunner().invoke(app, ["--out", str(tmp_path / out)])
    assert result.exit_code == 1
    assert "was not made by the demo" in result.stderr
    assert (tmp_path / "store" / "data.txt").read_text() == "mine"


def test_record_writes_a_whole_folder_and_never_overwrites_one(tmp_path):
    arguments = ["record", "memory", "--out", str(tmp_path / "episodes"), "--episodes", "2"]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    written = sorted(path.name for path in tmp_path.rglob("episode?.*"))
    assert written == ["episode0.hdf5", "episode0.json", "episode1.hdf5", "episode1.json"]
    assert [path.name for path in tmp_path.iterdir()] == ["episodes"]
    assert "already holds something" in CliRunner().invoke(app, arguments).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("record push", "no task 'push'"), ("--episodes 3 record memory", "--episodes comes before `record`")],
)
def test_a_mistaken_recording_writes_nothing(tmp_path, arguments, message):
    result = CliRunner().invoke(app, [*arguments.split(), "--out", str(tmp_path / "episodes")])
    assert result.exit_code == 1
    assert message in result.stderr
    assert not any(tmp_path.iterdir())


def test_a_command_that_fails_stops_the_demo():
    with pytest.raises(EvoSceneError, match="python stopped with status 3"):
        run_command("python", "-c", "raise SystemExit(3)")


@pytest.mark.slow
def test_the_whole_demo(tmp_path):
    result = CliRunner().invoke(app, ["--out", str(tmp_path), "--episodes", "1", "--steps", "12"])
    assert result.exit_code == 0, result.output
    assert json.loads((tmp_path / "run" / "metrics.jsonl").read_text())["step"] == 12
    assert "stood in for both teachers" in result.output
    assert "unseen layouts" in result.output
    assert Image.open(tmp_path / "rollout.gif").n_frames > 4
    assert "dinov2" in (tmp_path / "store.html").read_text()
