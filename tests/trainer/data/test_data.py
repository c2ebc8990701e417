import shutil
from itertools import islice

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from evoscene_schemas.codec import decode
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.members import PHRASING_SEPARATOR
from evoscene_schemas.format.robot import Dimension
from evoscene_trainer.data.augment import jitter_colours
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.steps import draw_times, plan_steps
from evoscene_trainer.policy.normalisation import places
from evoscene_trainer.policy.prompt import byte_tokenizer
from evoscene_trainer.training.new_run import plan_run, total_steps
from testkit.stores import TEACHERS, card, random_episode, stand_in_features, write_store
from testkit.training import KEY_FRAMES, OURS, PAPER, begun, run, tiny


def planned(stores, settings=None):
    config = tiny(settings)
    corpus = Corpus([str(store) for store in stores], config)
    return corpus, plan_run(corpus, config, None, byte_tokenizer())


def locate(truth, row):
    for episode in truth.values():
        if row < len(episode.state):
            return episode, row
        row -= len(episode.state)
    raise AssertionError


@pytest.mark.parametrize(
    ("settings", "key_frames", "horizon"),
    [({}, KEY_FRAMES, 6), ({"model.key_frames": "4,12", "data.relative_actions": True}, (4, 12), 12)],
)
def test_batches_hold_what_was_recorded(mixed, tmp_path, settings, key_frames, horizon):
    """Over enough steps to reuse every buffer, with episode ends, cut episodes, two codecs and a missing view."""
    with begun(mixed, tmp_path / "run", settings | {"data.weights": "1,1"}) as (trainer, batches):
        for step, _, batch in islice(batches, 8):
            targets = {
                chunk: (
                    group.views.tolist(),
                    {r: decode(p[member], group.packings[r]) for r, p in group.packed.items()},
                )
                for group in batch.targets
                for member, chunk in enumerate(group.chunks.tolist())
                if group.weight[member]
            }
            for chunk, (source, row) in enumerate(zip(step.indices.source.flat, step.indices.row.flat, strict=True)):
                episode, t = locate(list(mixed.values())[source], row)
                last, views = len(episode.state) - 1, [[0, 1, 2], [0, 2]][source]
                assert batch.present.views[chunk].nonzero().flatten().tolist() == views
                np.testing.assert_array_equal(batch.images[chunk, views].movedim(1, -1), episode.images[t])
                actions = trainer.record.policy.unpack_actions(batch.actions[chunk].numpy(), episode.state[t])
                np.testing.assert_allclose(actions, episode.action[np.minimum(t + np.arange(horizon), last)], atol=1e-5)
                assert batch.present.token_mask[chunk].sum() == len(f"<bos>{episode.instruction}\n")
                assert (chunk in targets) == (t % 2 == 0 or t == last)
                if chunk in targets:
                    assert targets[chunk][0] == views
                    for teacher, frames in zip(TEACHERS, [(0, *key_frames), (0,)], strict=True):
                        expected = [stand_in_features(teacher, episode.images[min(t + k, last)]) for k in frames]
                        assert_close(targets[chunk][1][teacher.role], torch.stack(expected), atol=0.1, rtol=0)


def test_noise_and_time_differ_by_lane_step_and_seed(store, tmp_path):
    drawn = []
    for seed in (0, 1):
        with begun([store], tmp_path / str(seed), PAPER | {"seed": seed}) as (_, batches):
            for _, _, batch in islice(batches, 5):
                drawn += [*batch.time.tolist(), *batch.noise.actions[:, 0, 0].tolist()]
                drawn += batch.noise.scene[:, 0, 0, 0].tolist()
    assert len(set(drawn)) == 2 * 5 * 8 * 3


def test_time_follows_upstreams_distribution():
    times = draw_times(np.random.default_rng(0), 200_000)
    assert (times.mean(), (times > 0.9).mean()) == pytest.approx((0.559, 0.067), abs=0.003)
    assert (draw_times(np.random.default_rng(0), 200_000, pure_noise=0.3) == 1).mean() == pytest.approx(0.3, abs=0.003)


def test_unusable_frames_are_never_trained_on(tmp_path):
    usable = ~np.isin(np.arange(30), [12, 13])
    episode = random_episode(30, usable=usable)
    episode.action[~usable] = 1000
    write_store(tmp_path / "store", [episode], key_frames=KEY_FRAMES)
    corpus, record = planned([tmp_path / "store"])
    steps = list(islice(plan_steps(corpus, tiny(), byte_tokenizer()), 10))
    assert {row for step in steps for row in step.indices.row.flat} == {*range(7), *range(14, 30)}
    assert max(record.policy.action.spread) < 5


def test_held_out_episodes_are_in_neither_training_nor_statistics(tmp_path):
    episodes = [random_episode(100, seed=seed) for seed in range(10)]
    write_store(tmp_path / "store", episodes, teachers=(), key_frames=KEY_FRAMES)
    settings = {"data.held_out": 0.3, "model.slots": 0, "batch.lanes": 64}
    corpus, record = planned([tmp_path / "store"], settings)
    held = {int(name.removeprefix("fake/episode")) for name in record.stores[0].held_out}
    assert len(held) == 3
    assert planned([tmp_path / "store"], settings | {"seed": 5})[1].stores == record.stores
    for held_out, expected in ((True, held), (False, set(range(10)) - held)):
        steps = islice(plan_steps(corpus, tiny(settings), byte_tokenizer(), held_out=held_out), 20)
        assert {row // 100 for step in steps for row in step.indices.row.flat} == expected
    for name in ("state", "action"):
        values = np.concatenate([getattr(e, name) for i, e in enumerate(episodes) if i not in held])
        low, high = np.quantile(values, [0.01, 0.99], axis=0)
        expected = 2 * (values - low) / (high - low + 1e-6) - 1
        np.testing.assert_allclose(getattr(record.policy, name).pack(values, 14), expected, atol=1e-5)


@pytest.mark.parametrize("method", ["bounds_99", "meanstd", "minmax"])
@pytest.mark.parametrize("relative", [False, True])
def test_constant_and_rarely_used_dimensions_stay_moderate(tmp_path, monkeypatch, method, relative):
    monkeypatch.setattr("evoscene_trainer.data.statistics.RELATIVE_SAMPLE", 50)  # Misses the rare frames.
    episode = random_episode(400, state_width=5, action_width=5)
    for values in (episode.state, episode.action):
        values[:, 0], values[:, 1], values[:, 2], values[:, 3] = 100, 0, 0.3, 1
    episode.action[207, 1], episode.action[301:303, 3] = 80, 0
    write_store(tmp_path / "store", [episode], teachers=(), key_frames=KEY_FRAMES, kinds={2: "velocity", 3: "gripper"})
    settings = {"data.normalisation": method, "data.relative_actions": relative, "model.slots": 0}
    corpus, record = planned([tmp_path / "store"], settings)
    spec, actions = record.policy, corpus.sources[0].actions(np.arange(400))
    packed = spec.pack_actions(actions, episode.state)
    assert np.abs(packed).max() <= 5.0001
    assert actions[-1, :, 2].tolist() == pytest.approx([0.3, 0, 0, 0, 0, 0])
    np.testing.assert_allclose(spec.unpack_actions(packed, episode.state), actions, atol=1e-4)
    assert (spec.unpack_actions(packed + 1, episode.state)[..., 0] == 100).all()
    assert spec.relative_to == ((0, 1, None, None, 4) if relative else (None,) * 5)
    assert np.abs(spec.pack_state(episode.state + 1000)).max() == 5


def test_the_grouped_layout_has_room_for_any_robot():
    kinds = ["position"] * 16 + ["gripper", "velocity", "gripper", "gripper"]
    found = places([Dimension(name="joint", kind=kind) for kind in kinds], "grouped")
    assert found == (*range(14), 16, 17, 14, 18, 15, 19)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("j j j j j j grip j j j j j j grip", (*range(6), 14, *range(7, 13), 15)),
        ("right_j right_j left_j left_j left_grip right_grip torso speed", (7, 8, 0, 1, 14, 15, 30, 31)),
        ("j j j j j j j grip", (*range(7), 14)),
        ("j j j j j j j j grip grip", (*range(8), 14, 15)),
        ("j j j j j j j j grip j grip", (*range(7), 30, 14, 7, 15)),
    ],
)
def test_each_arm_has_its_own_seven_places(names, expected):
    kinds = {"grip": "gripper", "speed": "velocity"}
    dimensions = [Dimension(name=name, kind=kinds.get(name.split("_")[-1], "position")) for name in names.split()]
    assert places(dimensions, "arms") == expected


def test_instructions_are_drawn_from_the_episodes_list(tmp_path):
    episode = random_episode(9, instruction=PHRASING_SEPARATOR.join(["a", "bb", "ccc"]))
    write_store(tmp_path / "store", [episode], key_frames=KEY_FRAMES)
    steps = islice(plan_steps(planned([tmp_path / "store"])[0], tiny(), byte_tokenizer()), 100)
    lengths = np.concatenate([step.token_mask.sum(axis=-1).ravel() for step in steps]) - len("<bos>\n")
    assert np.bincount(lengths) / len(lengths) == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3], abs=0.05)


def test_colour_jitter_changes_colours_and_moves_no_pixel(store, tmp_path):
    images = torch.randint(256, (2, 3, 8, 8), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    factors = torch.tensor([[1.2, 0.7, 1.1], [1, 1, 1]])
    order = torch.randperm(8, generator=torch.Generator().manual_seed(0))
    jittered = jitter_colours(images, factors)
    assert_close(jitter_colours(images[..., order], factors), jittered[..., order])
    assert_close(jittered[1], images[1].float())
    batches = []
    for amount in (0, 0.3):
        with begun([store], tmp_path / str(amount), {"data.colour_jitter": amount}) as (_, stream):
            batches.append(next(stream).batch)
    assert 1 < (batches[0].images - batches[1].images).abs().mean() < 50
    assert torch.equal(batches[0].targets[0].packed["3d"], batches[1].targets[0].packed["3d"])


@pytest.mark.parametrize(
    ("episode", "options", "message"),
    [
        ({}, {"robot": "galaxea"}, "the robot: test-robot against galaxea"),
        ({"action_width": 16}, {}, "the width of the robot's action"),
        ({"size": 56}, {}, "image size"),
        ({}, {"key_frames": (3, 6)}, "key frames"),
        ({}, {"teachers": (card("pi3x", "3d"), TEACHERS[1])}, "the 3d teacher: pi3 against pi3x"),
        ({}, {"teachers": (card("pi3", "3d", width=48, weights="1"), TEACHERS[1])}, "pi3's weights"),
        ({}, {"teachers": (TEACHERS[0], card("lingbot-depth", "depth", grid=(2, 8)))}, "lingbot-depth's grid"),
    ],
)
def test_stores_that_disagree_are_refused_by_name(store, tmp_path, episode, options, message):
    write_store(tmp_path / "other", [random_episode(3, **episode)], **{"key_frames": KEY_FRAMES} | options)
    with pytest.raises(EvoSceneError, match=f"plain and .*other disagree on {message}"):
        planned([store, tmp_path / "other"])


@pytest.mark.parametrize(
    ("columns", "settings", "expected"),
    [
        ({"a": "3d", "b": "depth", "c": None}, {}, ("a", "b")),
        ({"a": "3d", "c": None}, {}, ("a", "c")),
        ({"c": None}, {}, ("c", "c")),
        ({"b": "depth"}, {}, ("b", "b")),
        ({"a": "3d", "b": "depth", "c": None}, {"data.teacher_3d": "c"}, ("c", "b")),
        ({"a": "3d", "x": "3d", "b": "depth"}, {}, "Choose from a, x with --set data.teacher_3d=COLUMN"),
        ({"a": "3d", "c": None, "d": None}, {}, "Choose from c, d with --set data.teacher_depth=COLUMN"),
        ({"a": "3d"}, {"data.teacher_depth": "z"}, "has no column 'z'"),
        ({}, {}, "has no teacher column"),
    ],
)
def test_teacher_roles(tmp_path, columns, settings, expected):
    write_store(tmp_path / "store", [random_episode(2)], teachers=[card(*column) for column in columns.items()])
    if isinstance(expected, str):
        with pytest.raises(EvoSceneError, match=expected):
            planned([tmp_path / "store"], settings)
    else:
        teachers = planned([tmp_path / "store"], settings)[1].teachers
        assert (teachers["3d"].name, teachers["depth"].name) == expected


@pytest.mark.parametrize(
    ("settings", "removed", "terms"),
    [
        ({"model.slots": 0}, ["pi3", "lingbot-depth"], {"act_fm"}),
        ({"loss.geo": 0, "model.recurrent": False}, ["lingbot-depth"], {"act_fm", "rep", "pred", "scene_fm"}),
        ({"loss.rep": 0, "loss.pred": 0}, ["pi3"], {"act_fm", "geo", "scene_fm"}),
        ({"loss.pred": 0}, [], {"act_fm", "geo", "rep", "scene_fm"}),
        (OURS | {"model.slots": 0}, ["pi3", "lingbot-depth"], {"act_fm"}),
        (OURS | {"model.recurrent": False}, [], {"act_fm", "geo", "rep", "pred", "scene_fm", "outlook"}),
    ],
)
def test_a_run_reads_only_the_columns_that_it_needs(store, tmp_path, settings, removed, terms):
    partial = shutil.copytree(store, tmp_path / "store", ignore=shutil.ignore_patterns(*removed))
    line = run([partial], tmp_path / "run", 1, PAPER | settings)[0]
    assert {key.removeprefix("loss/") for key, value in line.items() if key.startswith("loss/") and value} == terms


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.key_frames": "3,6"}, "model.key_frames to multiples of 2"),
        ({"model.horizon": 7}, "model.horizon to multiples of 2"),
        ({"model.horizon": 4, "model.key_frames": "2,6"}, "must not pass the horizon"),
        ({"model.spacing": 5}, "must be one of the key frames"),
        ({"data.weights": "1"}, "one per store"),
        ({"data.action": "torque"}, "no signal 'torque'"),
        ({"data.instruction": "caption"}, "no text column 'caption'"),
        ({"loss.scene_fm": 0}, "Only scene_fm trains the scene"),
        ({"lora.rank": 4}, "freeze a random VLM"),
        ({"backbone.vocabulary": 100}, "tokenizer has 256 tokens"),
    ],
)
def test_choices_that_cannot_work_are_refused(mixed, settings, message):
    with pytest.raises(EvoSceneError, match=message):
        planned(mixed, settings)


def test_a_schedule_can_be_sized_to_the_data(store):
    corpus, _ = planned([store], {"data.held_out": 0})
    steps = [total_steps(tiny({"epochs": epochs}), corpus) for epochs in (1, 80, 10**6)]
    assert steps == [200, 80 * (20 + 23 + 26 + 29 + 32) // 8, 20_000]


def test_validation_has_every_term_even_at_a_long_stride(tmp_path):
    write_store(tmp_path / "store", [random_episode(60, seed=seed) for seed in range(5)], stride=25)
    corpus, _ = planned([tmp_path / "store"])
    assert corpus.chunks(held_out=True) == 3
    assert next(plan_steps(corpus, tiny(), byte_tokenizer(), held_out=True)).has_targets.all()
