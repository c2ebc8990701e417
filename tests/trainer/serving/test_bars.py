"""The network gets frames with the black bars that its training frames had, whatever the client does."""

import numpy as np
import pytest
from openpi_client.image_tools import resize_with_pad

from evoscene_trainer.policy.bars import Bars
from evoscene_trainer.policy.policy import Policy
from evoscene_trainer.serving.export import export_run
from evoscene_trainer.serving.loading import open_policy
from evoscene_trainer.serving.padding import Padding
from testkit.paths import FIXTURES
from testkit.serving import observation
from testkit.stores import random_episode, write_store
from testkit.training import KEY_FRAMES, begun, run
from tests.trainer.serving.clients import connection

IMAGES, STATE, TEXT = observation(0)
CAMERA = IMAGES["head"]  # 48 x 64, with no black pixel.


def recording(rows=0, columns=0, frames=slice(None), seed=0):
    """Only the head camera has bars, and they hold a codec's noise."""
    episode = random_episode(24, seed=seed)
    for head in episode.images[frames, 0]:
        for bar in (head[:rows], head[28 - rows :], head[:, :columns], head[:, 28 - columns :]):
            bar[:] = np.random.default_rng(seed).integers(0, 4, bar.shape)
    return episode


def measured(folder, *episodes):
    """Each episode is a store of its own."""
    stores = [folder / f"store{number}" for number in range(len(episodes))]
    for store, episode in zip(stores, episodes, strict=True):
        write_store(store, [episode], key_frames=KEY_FRAMES)
    with begun(stores, folder / "run", {"data.held_out": 0}) as (trainer, _):
        return {view: (bars.narrowest, bars.widest) for view, bars in trainer.record.policy.bars.items()}


@pytest.mark.parametrize(
    ("episodes", "expected"),
    [
        ([recording()], None),
        ([recording(rows=5)], ((5, 0), (5, 0))),
        ([recording(columns=3)], ((0, 3), (0, 3))),
        ([recording(rows=5, frames=[7])], None),
        ([recording(rows=14, frames=slice(12))], None),
        ([recording(rows=3), recording(rows=6, seed=1)], ((3, 0), (6, 0))),
        ([recording(), recording(rows=6, seed=1)], ((0, 0), (6, 0))),
    ],
    ids=["none", "rows", "columns", "one dark frame", "lights off", "two widths", "one store of two"],
)
def test_a_run_measures_each_views_bars(tmp_path, episodes, expected):
    assert measured(tmp_path, *episodes) == ({"head": expected} if expected else {})


def test_a_resumed_run_and_its_export_keep_them(tmp_path, capsys):
    write_store(tmp_path / "store", [recording(rows=5)], key_frames=KEY_FRAMES)
    for steps in (1, 2):
        run([tmp_path / "store"], tmp_path / "run", steps)
    assert "frames of head have black bars" in capsys.readouterr().out
    export_run(tmp_path / "run", tmp_path / "policy")
    assert open_policy(tmp_path / "policy", "cpu").spec.bars == {"head": Bars(narrowest=(5, 0), widest=(5, 0))}


def trained_with(policy, rows=0, columns=0):
    bars = {"head": Bars(narrowest=(rows, columns), widest=(rows, columns))}
    return Policy(policy.engine, policy.spec.replace(bars=bars), policy.tokenizer)


def served(policy, head, **fields):
    images = {view: image.transpose(2, 0, 1) for view, image in (IMAGES | {"head": head}).items()}
    return connection(policy)({"images": images, "state": STATE, "prompt": TEXT, "episode_step": 0} | fields)["actions"]


def direct(policy, head):
    return policy.twin().act({view: IMAGES[view] for view in policy.spec.views} | {"head": head}, STATE, TEXT)


@pytest.mark.parametrize("camera", [CAMERA, CAMERA[:47], CAMERA.transpose(1, 0, 2)], ids=["wide", "odd", "tall"])
def test_padding_is_cut_off_where_training_had_none(policy, camera):
    assert np.array_equal(served(policy, resize_with_pad(camera, 64, 64)), direct(policy, camera))


def test_padding_stays_where_training_had_it(policy):
    padded = resize_with_pad(CAMERA, 64, 64)
    assert np.array_equal(served(trained_with(policy, rows=3), padded), direct(policy, padded))
    assert np.array_equal(Padding(policy.spec.replace(resize="pad")).remove("head", padded), padded)


def test_a_policy_of_format_1_has_no_measurement_so_the_client_says():
    policy, padded = (
        open_policy(FIXTURES / "policy-v1", "cpu"),
        resize_with_pad(CAMERA, 64, 64),
    )
    assert np.array_equal(served(policy, padded), direct(policy, CAMERA))
    assert np.array_equal(served(policy, padded, keep_bars=True), direct(policy, padded))


def test_a_bare_frame_gets_the_bars_of_training(policy):
    camera = CAMERA[:32]
    assert np.array_equal(direct(trained_with(policy, rows=7), camera), direct(policy, resize_with_pad(camera, 28, 28)))


def test_padding_around_a_cameras_own_bars_is_cut_off(policy):
    camera = np.pad(CAMERA[:, 8:-8], ((0, 0), (8, 8), (0, 0)))
    assert np.array_equal(
        served(trained_with(policy, columns=3), resize_with_pad(camera, 64, 64)), direct(policy, camera)
    )
    camera = np.pad(np.full((16, 64, 3), 200, np.uint8), ((8, 8), (0, 0), (0, 0)))  # Each bar is a quarter.
    as_stored = np.pad(np.full((14, 28, 3), 200, np.uint8), ((7, 7), (0, 0), (0, 0)))
    assert np.array_equal(
        served(trained_with(policy, rows=7), resize_with_pad(camera, 64, 64)), direct(policy, as_stored)
    )


def test_an_arm_that_reaches_into_a_black_background_changes_nothing_else(policy):
    frame = np.pad(CAMERA[:14, :28], ((7, 7), (0, 0), (0, 0)))
    frame[:7, 10:16] = frame[-7:, 10:16] = 200
    assert np.array_equal(trained_with(policy, rows=7).spec.fit_image("head", frame), frame)


def test_black_in_the_scene_is_not_taken_for_padding(policy):
    dark_sky, dark_ends = CAMERA.copy(), CAMERA.copy()
    dark_sky[:10] = dark_ends[:10] = dark_ends[-10:] = 0
    padding = Padding(policy.spec)
    for camera in (dark_sky, CAMERA, dark_ends):
        assert np.array_equal(padding.remove("head", resize_with_pad(camera, 64, 64)), camera)
    for square in (dark_sky[:, :48], CAMERA[:, :48], dark_ends[:, :48], np.zeros((48, 48, 3), np.uint8)):
        assert np.array_equal(padding.remove("head", square), square)
