"""A machine whose GPUs or compiler do not work is refused by every command, with the remedy."""

import warnings

import pytest
import torch

from evoscene_schemas import devices
from evoscene_schemas.errors import EvoSceneError
from evoscene_teachers import load
from evoscene_trainer.serving.loading import open_policy
from testkit import sources
from testkit.commands import TOY, build_arguments, pipeline
from testkit.paths import REPOSITORY
from testkit.stores import random_episode, write_store
from testkit.training import KEY_FRAMES, run

POLICY = REPOSITORY / "tests/fixtures/policy-v1"
OLD_DRIVER = r"8 NVIDIA GPUs, but CUDA cannot start \(The driver is too old\).*driver 580 or later.*older CUDA"


@pytest.fixture
def old_driver(monkeypatch):
    def is_available():
        warnings.warn("The driver is too old (Triggered internally at a.cpp:1.)", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.version, "cuda", "13.2")


@pytest.mark.parametrize("flags", [[], ["--no-ray"]])
def test_an_old_driver_stops_a_build(old_driver, tmp_path, flags):
    source = sources.lerobot_v2(tmp_path / "data", [sources.take(4)])
    assert "driver 580 or later" in pipeline(*build_arguments(source, tmp_path / "store", *flags), fails=True)
    assert not list(tmp_path.rglob("*.tar"))


@pytest.mark.filterwarnings("ignore:The driver is too old")
def test_an_old_driver_stops_training_serving_and_a_teacher_unless_the_cpu_is_asked_for(old_driver, tmp_path):
    with pytest.raises(EvoSceneError, match=OLD_DRIVER):
        run([tmp_path / "store"], tmp_path / "run", 1, {"runtime.device": "cuda"})
    for device in (None, "cuda"):
        with pytest.raises(EvoSceneError, match=OLD_DRIVER):
            open_policy(POLICY, device)
    with pytest.raises(EvoSceneError, match=OLD_DRIVER):
        load(TOY, device="cuda")
    assert open_policy(POLICY, "cpu").engine.device.type == "cpu"


@pytest.mark.parametrize(("cuda", "remedy"), [(None, "Install a CUDA build"), ("12.6", "driver 525 or later")])
def test_a_gpu_that_pytorch_does_not_even_count_is_not_passed_over(tmp_path, monkeypatch, cuda, remedy):
    for name in ("nvidia0", "nvidiactl", "nvidia-uvm"):
        (tmp_path / name).touch()
    monkeypatch.setattr(devices, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(EvoSceneError, match=f"1 NVIDIA GPU, .*{remedy}"):
        devices.choose_device()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.choose_device() == torch.device("cpu")


def test_a_compiler_that_fails_stops_a_run_before_it_is_made(tmp_path):
    def broken(*_):
        raise RuntimeError("Python.h: No such file or directory")

    write_store(tmp_path / "store", [random_episode(14)], key_frames=KEY_FRAMES)
    remedy = r"Python\.h.*python3\.14-dev.*runtime\.compile=false"
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=broken), pytest.raises(EvoSceneError, match=remedy):
        run([tmp_path / "store"], tmp_path / "run", 1, {"runtime.compile": True})
    assert not (tmp_path / "run").exists()
