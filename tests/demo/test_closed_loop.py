import json
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest

from evoscene_client import Reply
from evoscene_demo.closed_loop import probes, tables
from evoscene_demo.closed_loop.recipe import Sizes, Trial, plan_trials
from evoscene_demo.closed_loop.work_folder import WorkFolder
from evoscene_demo.world.expert import demonstrate
from evoscene_demo.world.tasks import HideAndSeek
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.utils.intervals import auroc, mean, wilson


class Scripted:
    """Stands where the client does. It knows each layout's solution, and goes to place 0 once it has been reset."""

    def reset(self, seed=None):
        if seed is not None:
            self.seed, self.step = seed, 0
        self.forgot = seed is None

    def act(self, images, state, instruction):
        world = HideAndSeek(self.seed, 0 if self.forgot and self.step >= 12 else None)
        self.step += 4
        actions = np.array(list(islice(demonstrate(world, 5), self.step - 4, self.step)))
        return Reply(actions[:, 7:], None, scene_surprise=float(images["head"].mean()))


def test_a_roll_out_counts_what_the_world_decides():
    at_zero = [HideAndSeek(seed).place == 0 for seed in range(12)]
    assert any(at_zero) and not all(at_zero)
    assert probes.roll_out(Scripted(), HideAndSeek, range(12), True) == [True] * 12
    assert probes.roll_out(Scripted(), HideAndSeek, range(12), False) == at_zero


def test_the_experts_own_actions_do_not_drift_over_30_chunks():
    errors = probes.drift(Scripted(), range(1))
    assert errors["carried"] == [pytest.approx([0] * 30)]
    assert np.shape(errors["restarted"]) == np.shape(errors["reset"]) == (1, 6)


def test_a_push_changes_what_the_policy_sees_and_a_blind_one_fails():
    pushed = probes.disturbances(Scripted(), range(3))["pushed"]
    assert np.not_equal(pushed["calm"], pushed["disturbed"]).tolist() == [True] * 3
    assert pushed["success"] == [False] * 3


def test_a_wrong_prior_changes_only_the_picture_of_the_chunk_before():
    class Remembering(Scripted):
        def act(self, images, state, instruction):
            before, self.seen = getattr(self, "seen", None), images["head"].tobytes()
            return super().act(images, state, instruction)._replace(scene_surprise=(before, self.seen))

    wrong = probes.disturbances(Remembering(), range(3))["wrong prior"]
    for calm, disturbed in zip(wrong["calm"], wrong["disturbed"], strict=True):
        assert calm[0] != disturbed[0]
        assert calm[1] == disturbed[1]
    assert wrong["success"] == [True] * 3


def test_the_tables_give_each_seed_and_their_mean():
    def result(success, disturbed, error):
        return {
            "success": success,
            "training_seconds": 90,
            "anchors": {"rep": {"model": {"mean": error}, "position_mean": {"mean": 2}}},
            "disturbances": {"pushed": {"calm": [0.1, 0.95], "disturbed": disturbed, "success": success}},
        }

    results = {
        Trial("memory", "full", 0): result([True, True], [0.995, 0.96], 1),
        Trial("memory", "full", 1): result([True, False], [0.5, 0.6], 1.5),
    }
    last_rows = [table.splitlines()[-1].strip("|").split("|") for table in tables.all_tables(results).values()]
    assert [[cell.strip() for cell in row[2:]] for row in last_rows] == [
        ["100, 50", "75.0", "1.5"],
        ["position_mean", "37.5 (25.0 to 50.0)"],
        ["75.0 (50.0 to 100.0)", "0.750 (0.500 to 1.000)", "50.0 and 50.0", "0.0 and 25.0"],
    ]


def test_intervals_against_known_values():
    assert wilson(81, 263) == pytest.approx((81 / 263, 0.2553, 0.3662), abs=1e-4)  # Newcombe (1998).
    assert wilson(0, 20) == pytest.approx((0, 0, 0.1611), abs=1e-4)
    assert mean([1, 3]) == pytest.approx((2, 0.04, 3.96), abs=1e-3)
    assert auroc([0.1, 0.4], [0.35, 0.8]).value == 0.75
    assert auroc([1, 1], [1, 1]) == (0.5, 0.5, 0.5)


def test_every_default_trial_has_a_full_one_to_be_compared_with():
    trials = plan_trials("", "", "")
    assert trials
    assert {trial._replace(variant="full") for trial in trials} <= set(trials)


def test_chosen_trials_and_mistyped_ones():
    assert plan_trials("4,5", "visible", "int4") == [("visible", "int4", 4), ("visible", "int4", 5)]
    assert [trial.variant for trial in plan_trials("0", "metaworld/reach-v3", "")] == ["full", "base"]
    for arguments, message in [(("a", "", ""), "seeds"), (("", "x", ""), "no task"), (("", "", "x"), "no variant")]:
        with pytest.raises(EvoSceneError, match=message):
            plan_trials(*arguments)


def test_finished_work_is_kept_and_interrupted_work_is_done_again(tmp_path):
    folder = WorkFolder(tmp_path, Sizes(1, 1, 2))
    with pytest.raises(ZeroDivisionError):
        folder.run_once("a/b", lambda _: 1 / 0)
    assert [folder.run_once("a/b", lambda _, value=value: value) for value in (1, 2)] == [1, 1]
    assert WorkFolder(tmp_path, Sizes(1, 5, 2)).run_once("a/b", lambda _: 3) == 3


@pytest.mark.slow
def test_the_whole_benchmark_in_miniature(tmp_path):
    options = "--seeds 3 --tasks memory --variants base,full --episodes 20 --steps 3 --layouts 2 --out"
    command = [sys.executable, "-m", "evoscene_demo.closed_loop", *options.split(), tmp_path / "results.json"]
    output = subprocess.check_output(command, text=True)
    assert json.loads((tmp_path / "results.json").read_text()) == [
        {"task": "memory", "variant": variant, "seed": 3, "success": 0} for variant in ("base", "full")
    ]
    assert "AUROC" in output


@pytest.mark.slow
def test_the_benchmark_in_miniature_on_any_task_of_meta_world(tmp_path):
    options = "--seeds 0 --tasks metaworld/reach-v3 --variants full --episodes 2 --steps 3 --layouts 2 --out"
    command = [sys.executable, "-m", "evoscene_demo.closed_loop", *options.split(), tmp_path / "results.json"]
    subprocess.run(command, check=True)
    (report,) = tmp_path.glob("results/*/*/metaworld/reach-v3/rollouts/full-0/report.json")
    (row,) = json.loads((tmp_path / "results.json").read_text())
    assert row["success"] == json.loads(report.read_text())["success_rate"]
