"""`doctor` on a CPU, and its checks on faults that are planted here. tests/null_gpu has its GPU side."""

import re

import pytest
import torch
import torch.nn.functional as F

from evoscene_pipeline.doctor import machine, numerics
from evoscene_pipeline.stages import gpu_timer
from evoscene_teachers import Speed
from evoscene_teachers.builtin.pi3 import Pi3Teacher
from testkit.commands import pipeline, weight_flags
from testkit.stores import random_episode, write_store
from testkit.teachers import write_checkpoints

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_checkpoints(tmp_path_factory.mktemp("weights"))


def verdicts(said):
    return {name: verdict for verdict, name in re.findall(r"^(ok|warning|problem|skipped) +(\S.*?)  ", said, re.M)}


def test_a_sound_machine_passes(weights, tmp_path):
    write_store(tmp_path / "store", [random_episode(4)])
    said = pipeline("doctor", "--no-compile", "--frames-from", tmp_path / "store", *weight_flags(weights))
    checks = ("pi3 weights", "pi3 features", "lingbot-depth weights", "lingbot-depth features", "attention gradients")
    assert [verdicts(said)[name] for name in checks] == ["ok"] * len(checks)
    assert "0 problems" in said


def test_weights_that_cannot_be_had_are_a_problem_and_the_other_checks_still_run(weights, hub):
    said = pipeline("doctor", "--no-compile", *weight_flags(weights | {"moge": "someone/absent"}), fails=True)
    found = verdicts(said)
    assert (found["lingbot-depth weights"], found["lingbot-depth features"]) == ("problem", "skipped")
    assert found["pi3 features"] == found["attention gradients"] == "ok"
    assert "--weights moge=FOLDER" in " ".join(said.split())


@pytest.mark.parametrize(("factor", "verdict"), [(1, "ok"), (1.1, "problem"), (torch.nan, "problem")])
def test_features_that_are_off_in_16_bits_are_found(weights, monkeypatch, factor, verdict):
    def encode(teacher, images, encode=Pi3Teacher.encode):
        is_half = any(weight.dtype == torch.bfloat16 for weight in (*teacher.parameters(), *teacher.buffers()))
        return encode(teacher, images) * (factor if is_half else 1)

    monkeypatch.setattr(Pi3Teacher, "encode", encode)
    frames = numerics.trial_frames(None)[:1, :1]
    assert numerics.features("pi3", weights, frames, CPU, Speed(half_precision=True)).verdict == verdict


def test_sound_attention_in_bf16_passes(monkeypatch):
    monkeypatch.setattr(numerics, "has_bf16", lambda _: True)
    assert numerics.attention_gradients(CPU).verdict == "ok"


def test_attention_whose_exponentials_underflow_is_found(monkeypatch):
    def faulty(q, k, v, bias):
        scores = (q @ k.mT / q.shape[-1] ** 0.5 + bias).exp()  # No maximum is taken off, which fp64 survives.
        return scores / scores.sum(dim=-1, keepdim=True) @ v

    monkeypatch.setattr(F, "scaled_dot_product_attention", faulty)
    assert numerics.attention_gradients(CPU).verdict == "problem"


def test_a_containers_limits_count_and_not_the_hosts(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr(machine, "cpu_count", lambda: 96)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert machine.cores(gpus=8, stride=5).verdict == "ok"
    (tmp_path / "cpu.max").write_text("2400000 100000\n")
    (tmp_path / "memory.max").write_text("2000000000\n")
    assert "There are 3.0" in machine.cores(gpus=8, stride=1).text
    assert "Ask for 28 cores" in machine.cores(gpus=8, stride=1).text
    assert "may use 2 GB, and" in machine.host_memory(gpus=1).text


def test_the_share_of_waiting_leaves_out_the_start(monkeypatch):
    timer = gpu_timer.GpuTimer()
    for now, busy in [(100, 90), (104, 1), (108, 3)]:
        monkeypatch.setattr(gpu_timer.time, "monotonic", lambda now=now: now)
        timer.add_batch(busy)
    assert timer.take().waiting_share == 0.5
    assert timer.take().total == 0
