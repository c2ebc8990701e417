import base64
import json
from dataclasses import replace

import numpy as np
import pytest
import xxhash
from PIL import Image

from evoscene_schemas import open_store
from evoscene_schemas.reader.store import Store
from evoscene_trainer.data.replay import ReplayData
from evoscene_trainer.data.split import Episodes
from evoscene_trainer.runs.folder import RunFolder
from testkit.serving import CAMERAS, policy_command
from testkit.stores import TEACHERS, card, random_episode, stand_in_features, write_store
from testkit.training import KEY_FRAMES, run


def evaluate(policy, store, out, *options):
    said = policy_command("evaluate", policy, store, "--out", out, "--device", "cpu", *options)
    return json.loads((out / "report.json").read_text()), said


@pytest.fixture
def held_out(trained):
    return sorted(RunFolder(trained).read().stores[0].held_out)


def test_the_report_is_that_of_a_replay_by_hand(exported, policy, root, truth, held_out, tmp_path):
    report, said = evaluate(exported, root / "store", tmp_path)
    assert (report["episodes"], report["chunks"], report["trained_on"], report["anchors"]) == (held_out, 8, 0, None)
    errors, borders, recorded_borders = [], [], []
    for episode in (truth[name] for name in held_out):
        policy.reset()
        views = [dict(zip(CAMERAS, images, strict=True)) for images in episode.images]
        chunks = [policy.infer(views[t], episode.state[t], episode.instruction) for t in (0, 4, 8, 12)]
        actions = np.concatenate([chunk.actions for chunk in chunks])[:14]
        errors += list(np.abs(actions - episode.action))
        borders += list(np.abs(np.diff(actions, axis=0))[3::4])
        recorded_borders += list(np.abs(np.diff(episode.action, axis=0))[3::4])
    assert report["action_error"]["carried"] == pytest.approx(np.mean(errors, axis=0), rel=1e-5)
    assert report["action_error"]["fresh"] != report["action_error"]["carried"]
    assert report["step_across_borders"]["carried"] == pytest.approx(np.mean(borders, axis=0), rel=1e-5)
    assert report["step_across_borders"]["recorded"] == pytest.approx(np.mean(recorded_borders, axis=0), rel=1e-5)
    assert report["scene_surprise"] is report["scene_mismatch"] is None
    assert "scene_surprise: none" in said
    by_place = report["by_place_in_chain"]
    assert (by_place["carried"][0], by_place["surprise"][0]) == (by_place["fresh"][0], None)
    assert "all held out" in said
    for name in ("summary.png", "episode.png"):
        assert np.asarray(Image.open(tmp_path / name)).std() > 10


def test_a_run_is_also_judged_on_the_teachers_features(trained, root, truth, held_out, tmp_path):
    anchors = evaluate(trained, root / "store", tmp_path)[0]["anchors"]
    both = {"model", "position_mean"}
    assert {term: set(found) for term, found in anchors.items()} == {
        "rep": both,
        "geo": both,
        "pred": both | {"current_scene"},
    }
    for term, offsets in (("rep", [0]), ("pred", KEY_FRAMES)):
        frames = np.minimum(np.add.outer([0, 4, 8, 12], offsets), 13)
        true = np.array(
            [
                [stand_in_features(TEACHERS[0], truth[n].images[t]).numpy() for t in at]
                for n in held_out
                for at in frames
            ]
        )
        assert anchors[term]["position_mean"]["mean"] == pytest.approx(np.abs(true - true.mean(0)).mean(), rel=0.01)


def test_training_episodes_stay_out_even_when_the_store_was_built_again(exported, truth, held_out, tmp_path):
    write_store(tmp_path / "again", list(truth.values()), key_frames=KEY_FRAMES, piece_frames=8)
    assert evaluate(exported, tmp_path / "again", tmp_path / "out")[0]["episodes"] == held_out
    report, said = evaluate(exported, tmp_path / "again", tmp_path / "out", "--trained-too")
    assert (len(report["episodes"]), report["trained_on"]) == (5, 3)
    assert "3 of them TRAINED ON" in said


def test_training_episodes_are_known_renamed_trimmed_and_through_later_training(exported, truth, held_out, tmp_path):
    seen = [episode for name, episode in truth.items() if name not in held_out]
    trimmed = replace(seen[1], images=seen[1].images[:-2], state=seen[1].state[:-2], action=seen[1].action[:-2])
    others = [random_episode(14, seed=60), seen[2], truth[held_out[0]], trimmed, random_episode(14, seed=61)]
    names = list(write_store(tmp_path / "other", others, key_frames=KEY_FRAMES))
    assert evaluate(exported, tmp_path / "other", tmp_path / "out")[0]["episodes"] == names[::2]

    write_store(tmp_path / "more", others[:1], key_frames=KEY_FRAMES)
    run([tmp_path / "more"], tmp_path / "next", 1, {"init.weights": str(exported), "data.state": "action"})
    report, _ = evaluate(tmp_path / "next", tmp_path / "other", tmp_path / "out", "--step", "1")
    assert (report["episodes"], report["step"]) == (names[2::2], 1)


def test_the_marks_that_policies_keep_stay_the_same():
    state, action = np.float32([[1], [2]]), np.float32([[0], [0]])
    factor, bits = xxhash.xxh3_64_intdigest(b"0") | 1, 3 * 0x3F800000 + 0x40000000
    expected = (factor * bits % 2**64).to_bytes(8, "little") * 8
    assert base64.b64decode(Episodes({"only": slice(0, 2)}, (), state, action).marks(())) == expected


def test_only_the_replayed_frames_are_decoded(trained, root, tmp_path, monkeypatch):
    read_images, rows = Store.read_images, []
    monkeypatch.setattr(Store, "read_images", lambda s, row, out: (rows.append(row), read_images(s, row, out)))
    report, said = evaluate(trained, root / "store", tmp_path, "--episodes", "1")
    assert len(rows) == report["chunks"] == 4
    assert "rep is no better than each position's mean" in said  # After three steps of training.


def test_another_teachers_features_are_not_taken_as_targets(trained, tmp_path):
    teachers = [card("pi3", "3d", width=48, weights="1"), TEACHERS[1]]
    write_store(tmp_path / "store", [random_episode(9, seed=50)], key_frames=KEY_FRAMES, teachers=teachers)
    report, said = evaluate(trained, tmp_path / "store", tmp_path / "out", "--trained-too")
    assert set(report["anchors"]) == {"geo"}
    assert "lacks the run's own column: pi3" in said


def test_a_chain_breaks_at_an_unusable_stretch(policy, tmp_path):
    write_store(tmp_path, [random_episode(24, usable=np.arange(24) != 11)], key_frames=KEY_FRAMES)
    store = open_store(tmp_path)
    chunks = ReplayData(store, policy.spec, None).chunks(store.episodes[0])
    starts = [(chunk.frame, chunk.place_in_chain) for chunk in chunks]
    assert starts == [(0, 0), (4, 1), (12, 0), (16, 1), (20, 2)]


def test_a_model_without_slots_and_with_nothing_held_out(tmp_path):
    write_store(tmp_path / "store", [random_episode(9)], key_frames=KEY_FRAMES)
    run([tmp_path / "store"], tmp_path / "run", 1, {"model.slots": 0})
    arguments = (tmp_path / "run", tmp_path / "store")
    assert "--trained-too" in policy_command("evaluate", *arguments, "--out", tmp_path / "out", fails=True)
    report, said = evaluate(*arguments, tmp_path / "out", "--trained-too")
    assert report["action_error"]["carried"] == report["action_error"]["fresh"]
    assert "no prior was carried" in said


@pytest.mark.parametrize(("change", "named"), [({"size": 56}, "image size"), ({"action_width": 7}, "the action")])
def test_a_store_of_another_kind_is_refused(exported, tmp_path, change, named):
    write_store(tmp_path / "store", [random_episode(9, **change)], key_frames=KEY_FRAMES)
    assert named in policy_command("evaluate", exported, tmp_path / "store", "--out", tmp_path / "out", fails=True)
    assert "something other" in policy_command("evaluate", exported, tmp_path / "store", "--out", tmp_path, fails=True)
