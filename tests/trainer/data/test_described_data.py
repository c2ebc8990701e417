"""A run goes by what its stores say of their episodes and dimensions, and keeps to what they said when it began."""

import json

import numpy as np
import pytest
import torch

from evoscene_schemas import EvoSceneError
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.statistics import pair_with_state
from evoscene_trainer.serving.export import export_run
from testkit import sources
from testkit.commands import build, pipeline
from testkit.sources import data_file, described, edit_json, edit_parquet, smooth, with_values
from testkit.stores import FakeEpisode, random_episode, write_store
from testkit.training import KEY_FRAMES, begun, losses, run, tiny, zero_priors

SHORT = ("--key-frames", "2,4,6", "--image-size", 28)


def held_out(stores, settings=None):
    return [set(source.pin.held_out) for source in Corpus(list(map(str, stores)), tiny(settings)).sources]


def test_an_unknown_dimension_has_no_loss_past_the_end(tmp_path):
    write_store(tmp_path / "store", [random_episode(3)], key_frames=KEY_FRAMES, kinds={2: "unknown"})
    with begun([tmp_path / "store"], tmp_path / "run") as (trainer, batches):
        model, (step, lanes, batch), outputs = trainer.state.model, next(batches), []
        model.policy.expert.action_out_proj.register_forward_hook(lambda _, given, out: outputs.append(out))
        errors = model(batch, zero_priors(model, len(lanes))).losses
    (gradient,) = torch.autograd.grad(errors[0].sum(), outputs[-1])
    real_steps = 3 - step.indices.row[:, lanes].ravel()
    assert (gradient[:, :, 2] != 0).tolist() == (np.arange(6) < real_steps[:, None]).tolist()
    assert (gradient[:, :, 3] != 0).all()


@pytest.mark.parametrize("names", [True, False])
def test_relative_actions_pair_by_name_or_else_by_the_numbers(names, tmp_path):
    state = smooth(30, 4)
    source = with_values(tmp_path / "data", (state, np.c_[state[:, [2, 0]] + 5 * names, smooth(30, 1, seed=5) + 9]))
    if names:
        described(source, state=["a.pos", "b.pos", "c.pos", "d.pos"], action=["c.pos", "a.pos", "b"])
    build(source, tmp_path / "store", *SHORT)
    assert pair_with_state(Corpus([str(tmp_path / "store")], tiny()), relative=True) == (2, 0, None)


def test_deltas_named_like_the_state_are_never_made_relative(tmp_path):
    state, names = smooth(31, 3), ["x", "y", "z"]
    source = described(with_values(tmp_path / "data", (state[:-1], np.diff(state, axis=0))), state=names, action=names)
    build(source, tmp_path / "store", *SHORT)
    with pytest.raises(EvoSceneError, match="no dimension of the action is known to be one"):
        run([tmp_path / "store"], tmp_path / "run", 1, {"data.relative_actions": True})


def test_a_recording_is_never_on_both_sides_even_trimmed_or_in_another_store(tmp_path):
    episodes = [random_episode(20, seed=seed) for seed in range(6)]
    write_store(tmp_path / "a", episodes, key_frames=KEY_FRAMES)
    trimmed = [FakeEpisode(e.images[5:12], e.state[5:12], e.action[5:12]) for e in episodes[::-1]]
    write_store(tmp_path / "b", trimmed, key_frames=KEY_FRAMES)
    first, second = held_out([tmp_path / "a", tmp_path / "b"])
    assert 0 < len(first) <= 2 and second == {f"fake/episode{5 - int(name[-1])}" for name in first}


def test_a_sources_test_split_is_held_out(tmp_path):
    source = sources.lerobot_v2(tmp_path / "data", [sources.take(8, 10 * n, cameras=1) for n in range(4)])
    edit_json(source / "meta/info.json", lambda info: info.update(splits={"train": "0:2", "val": "2:3", "test": [3]}))
    build(source, tmp_path / "store", *SHORT)
    assert held_out([tmp_path / "store"]) == [{"data/episode2", "data/episode3"}]
    assert held_out([tmp_path / "store"], {"data.source_splits": False}) == [set()]


def test_a_run_continues_unchanged_on_a_store_that_grew_and_was_corrected(tmp_path):
    store, takes = tmp_path / "store", [sources.take(9, 10 * n, cameras=1) for n in range(3)]
    old = sources.lerobot_v2(tmp_path / "old", takes[:2])
    for number in range(2):
        edit_parquet(data_file(old, number), pose=smooth(9, 3, number), note=["wave"] * 9)
    build(old, store, *SHORT, "--instruction", "note")
    settings = {"data.state": "observation.state,pose"}
    expected = losses(run([store], tmp_path / "whole", 4, settings))
    run([store], tmp_path / "run", 2, settings)

    sources.write_lines(old / "meta/episodes.jsonl", [{"episode_index": 1}])
    flags = ("--removed-episodes", "drop", "--velocities", "0-5", "--instruction", "task", "--fps", 5)
    pipeline("build-teachers", store, "--out", store, "--fps", 5)
    build([old, sources.lerobot_v2(tmp_path / "new", takes[2:])], store, *SHORT, *flags)
    pipeline("build-teachers", store, "--out", store, "--action", "observation.state")
    assert losses(run([store], tmp_path / "run", 4, settings)) == expected
    assert list(Corpus([str(store)], tiny()).sources[0].spans) == ["old/episode1", "new/episode0"]

    export_run(tmp_path / "run", tmp_path / "policy")
    assert json.loads((tmp_path / "policy/config.json").read_text())["policy"]["fps"] == 30
    assert '"frames/s": 30' in (tmp_path / "policy/README.md").read_text()
