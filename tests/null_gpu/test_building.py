import os
import re
import subprocess

import pytest
import torch

from benchmarks.null_gpu import counted
from evoscene_schemas import codec as codecs
from evoscene_teachers import Speed, load
from testkit import sources
from testkit.commands import command, pipeline, weight_flags
from testkit.teachers import write_checkpoints, write_dinov2


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_checkpoints(tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return sources.robotwin_classic(tmp_path_factory.mktemp("episodes") / "source", [sources.take(19)])


@pytest.mark.parametrize(("codec", "free_mib"), [("int8", 10_000), ("int4", 120)])
def test_a_build_halves_its_batch_when_memory_is_short(
    source, weights, tmp_path, monkeypatch, leave_free, codec, free_mib
):
    leave_free(free_mib)
    sizes, encode = [], codecs.encode
    monkeypatch.setattr(codecs, "encode", lambda x, packing: (sizes.append(len(x)), encode(x, packing))[1])
    flags = ["--no-ray", "--no-compile", "--codec", codec, *weight_flags(weights)]
    said = pipeline("build-teachers", source, "--out", tmp_path / "store", *flags)
    assert sum(sizes) == 2 * 19
    assert (sizes.count(16) == 2) == (free_mib > 1000)
    assert "each GPU needs about 3.5 CPU cores" in said
    assert re.search(r"The GPUs waited for \d+% of their time", said)


@pytest.mark.parametrize("name", ["pi3", "lingbot-depth", "dinov2"])
def test_a_teacher_never_waits_for_the_device(weights, tmp_path, name):
    weights = {"dinov2": write_dinov2(tmp_path)} if name == "dinov2" else weights
    teacher = load(name, weights, "cuda", speed=Speed(half_precision=True))
    images = torch.zeros(2, 3, 3, 240, 320, dtype=torch.uint8, pin_memory=True)
    teacher(images)
    with counted() as call:
        teacher(images)
    assert call["syncs"] == call["pageable_copies"] == 0


@pytest.mark.parametrize(("architecture", "half"), [("75", False), ("80", True)])
def test_only_a_card_with_bf16_arithmetic_runs_the_teachers_in_16_bits(architecture, half):
    code = "import torch, evoscene_teachers as t; print(t.Speed.best_for(torch.device('cuda')).half_precision)"
    said = subprocess.check_output([command("python"), "-c", code], env=os.environ | {"NULL_GPU_ARCH": architecture})
    assert said.decode().strip() == str(half)


def test_with_no_c_compiler_a_build_on_ray_says_so_in_one_line_and_its_remedy_works(source, weights, tmp_path):
    caches = {name: str(tmp_path / name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
    arguments = [
        command("evoscene-pipeline"),
        "build-teachers",
        source,
        "--out",
        tmp_path / "store",
        *weight_flags(weights),
    ]
    options = {"env": os.environ | caches | {"CC": "/bin/false"}, "capture_output": True, "text": True}
    failed = subprocess.run(arguments, **options)
    assert failed.returncode == 1
    assert "Traceback" not in failed.stderr
    assert re.fullmatch(r"error: torch.compile does not work.*headers.*--no-compile.*", failed.stderr.splitlines()[-1])
    built = subprocess.run([*arguments, "--no-compile"], **options)
    assert built.returncode == 0, built.stderr
    assert "and 1 GPUs" in built.stderr


def test_the_doctor_finds_that_this_gpu_computes_nothing(weights, leave_free):
    leave_free(12_000)
    said = " ".join(pipeline("doctor", "--no-compile", "--stride", 50, *weight_flags(weights), fails=True).split())
    assert re.search(r"ok driver CUDA \S+ runs on cuda:0 \(Null H100", said)
    assert re.search(r"warning memory of GPU 0 .*? too little for the lora preset", said)
    assert re.search(r"warning cores for each GPU .*? about 77.0. Ask for 77 cores", said)
    assert "problem pi3 features Even in fp32 they are not finite, or all zero" in said
    assert "problem attention gradients They are wrong or not finite for the prior" in said
