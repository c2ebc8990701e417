import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from evoscene_schemas import EvoSceneError, open_store
from evoscene_schemas.format.manifest import Manifest
from testkit import sources
from testkit.commands import build, contents, flip_bit, pipeline, refused, stamps
from testkit.paths import FIXTURES
from testkit.sources import take

VERSION_1 = FIXTURES / "store-v1"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verify")
    source = sources.robotwin_classic(folder / "task" / "demo", [take(3), take(10, 100)])
    build(source, folder / "store", "--key-frames", "2,4", "--stride", 2, "--shard-size", 0.065)
    return source, folder / "store"


@pytest.fixture
def store(built, tmp_path):
    return shutil.copytree(built[1], tmp_path / "store")


def everything(store, episode, t):
    sample = store.sample(episode, t)
    return sample.images, sample.state, sample.actions, sample.targets, torch.tensor(list(sample.instruction.encode()))


@pytest.mark.integration
def test_200_random_faults_are_all_caught_and_none_gives_a_wrong_sample(store):
    clean = open_store(store)
    truth = {(e.name, t): everything(clean, e.name, t) for e in clean.episodes for t in range(e.length)}
    files, chance = sorted(contents(store)), random.Random(0)
    assert {Path(name).suffix for name in files} == {".json", ".parquet", ".tar"}
    for fault in range(200):
        path = store / files[fault % len(files)]
        whole = path.read_bytes()
        if chance.random() < 0.5:
            path.write_bytes(
                whole[: chance.choice([chance.randrange(len(whole)), len(whole) - 1, (len(whole) - 1) // 512 * 512])]
            )
        else:
            flip_bit(path, chance.randrange(len(whole)), chance.randrange(8))
        assert path.name in pipeline("verify", store, fails=True)
        with suppress(EvoSceneError):
            damaged = open_store(store)
            for key, expected in truth.items():
                with suppress(EvoSceneError):
                    torch.testing.assert_close(everything(damaged, *key), expected, rtol=0, atol=0)
        path.write_bytes(whole)
    assert "is whole" in pipeline("verify", store)


@pytest.mark.parametrize(
    ("pattern", "redone"),
    [
        ("toy/000/000001.tar", {"toy/000/000001.tar"}),
        ("frames/000/000002.tar", {"frames/000/000002.tar"}),
        ("index/toy/*", set()),
        ("index/frames/*", {f"frames/000/00000{number}.tar" for number in range(4)}),
    ],
)
def test_after_a_repair_the_next_build_redoes_just_the_damage(pattern, redone, built, store):
    written, path = stamps(store), next(store.glob(pattern))
    flip_bit(path, path.stat().st_size // 2)
    assert path.name in pipeline("verify", store, "--repair", fails=True)
    assert "is missing" in pipeline("verify", store, fails=True)
    build(built[0], store)
    assert contents(store) == contents(built[1])
    assert {name for name, _ in stamps(store).items() - written.items()} == redone


@pytest.mark.parametrize("name", ["manifest.json", "index/manifest.json"])
@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: flip_bit(path, 300)], ids=["lost", "flipped"])
def test_a_damaged_manifest_is_restored_from_its_copy(name, spoil, built, store):
    spoil(store / name)
    assert f"Restored {name}" in pipeline("verify", store, "--repair")
    assert contents(store) == contents(built[1])


def test_damaged_frames_never_reach_a_new_teacher(built, store):
    other = ("--teacher", "testkit.toy_teachers:Other")
    flip_bit(store / "frames/000/000001.tar", 1700)
    assert "frames/000/000001.tar" in refused(store, store, *other)
    assert not (store / "other/000/000001.tar").exists()
    pipeline("verify", store, "--repair", fails=True)
    assert "Give their source too" in refused(store, store, *other)
    build(built[0], store, *other)
    assert "is whole" in pipeline("verify", store)


@pytest.mark.parametrize(
    "forge",
    [
        lambda body: body["columns"].update({"../../outside": body["columns"].pop("toy")}),
        lambda body: body["index"][0].update(column="/etc"),
        lambda body: body["index"][0].update(sha256="../" * 21 + "x"),
        lambda body: body["shards"][0]["tars"]["toy"].update(sha256="../../../escaped"),
        lambda body: body["shards"][0].update(number=-1),
        lambda body: body["settings"].update(views=["../x"]),
        lambda body: body["shards"].pop(),
    ],
)
def test_a_manifest_with_a_valid_checksum_still_cannot_name_a_path(forge, store):
    body = open_store(store).manifest.model_dump(mode="json")
    forge(body)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Manifest, "model_dump", lambda *_, **__: body)
        (store / "manifest.json").write_bytes(Manifest.model_construct().to_bytes())
    with pytest.raises(EvoSceneError, match="is not an EvoScene manifest"):
        open_store(store)


def test_the_version_1_store_opens_whole():
    assert "is whole" in pipeline("verify", VERSION_1)
    store, one = open_store(VERSION_1), take(5, cameras=2)
    assert (store.views, store.settings.key_frames) == (("head", "left_wrist"), (2, 4))
    assert {name: column.codec for name, column in store.manifest.columns.items()} == {"toy": "int8", "other": "int4"}
    sample = store.sample("task/demo/episode0", 2)
    assert [sources.frame_number(image) for image in sample.images] == [2, 2]
    assert sample.instruction == "pick up the block"
    assert torch.equal(sample.actions, torch.from_numpy(one.joints[[3, 4, 5, 5]]))
    # The teachers' own outputs for frames 2 and 4, at view 1, token 7 and the first three channels.
    for column, expected, tolerance in (
        ("toy", [[-0.058, 0.106, -0.276], [-0.058, 0.106, -0.276]], 0.01),
        ("other", [[-0.711, -0.644, 0.625], [-0.711, -0.644, 0.625]], 0.12),
    ):
        torch.testing.assert_close(sample.targets[column][:2, 1, 7, :3], torch.tensor(expected), rtol=0, atol=tolerance)
