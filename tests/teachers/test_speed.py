"""The path that runs on a GPU: checked on the CPU as far as a CPU can, and on a GPU where there is one."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

from evoscene_teachers import Speed, load
from testkit.teachers import hollow_checkpoint
from tests.teachers.goldens import DEPTH, EXACT, IMAGES, THROUGH_THE_SOLVE, WITH_MIRROR, golden_error, relative_error

HALF = Speed(half_precision=True)
# Twice the error of upstream's own autocast on these weights.
PI3_LIMIT, LINGBOT_LIMIT, MOGE_LIMIT = 2 * 3.9e-3, 2 * 6.2e-3, 2 * 5.8e-4

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
GPU_PATHS = [
    pytest.param("cpu", HALF, id="cpu"),
    pytest.param("cpu", Speed(half_precision=True, compiler="inductor"), id="cpu-compiled", marks=pytest.mark.slow),
    pytest.param("cuda", None, id="gpu", marks=needs_gpu),
]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(("device", "speed"), GPU_PATHS)
def test_pi3_in_half_precision(tiny, device, speed):
    features = load("pi3", tiny, device, speed=speed)(IMAGES[:, :2])
    assert features.dtype == torch.float32
    assert 1e-4 < golden_error(features, "pi3", "features_two_views") < PI3_LIMIT


@pytest.mark.parametrize(("device", "speed"), GPU_PATHS)
def test_lingbot_depth_and_moge_in_half_precision(tiny, device, speed):
    teacher, depths = load("lingbot-depth", tiny, device, speed=speed), []
    teacher.moge.register_forward_hook(lambda module, inputs, depth: depths.append(depth))
    assert 1e-4 < golden_error(teacher(IMAGES)[0], "lingbot-depth", "features_chained") < LINGBOT_LIMIT
    assert 1e-5 < golden_error(depths[0], "moge", "depth") < MOGE_LIMIT
    assert golden_error(teacher(IMAGES, depth=DEPTH)[0], "lingbot-depth", "features_masked") < LINGBOT_LIMIT


@pytest.mark.parametrize(("device", "speed"), GPU_PATHS)
def test_dinov2_in_half_precision(tiny, device, speed):
    features = load("dinov2", tiny, device, speed=speed)(IMAGES).cpu()
    assert 1e-4 < relative_error(features, load("dinov2", tiny)(IMAGES)) < LINGBOT_LIMIT


@needs_gpu
def test_float32_on_a_gpu(tiny):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert golden_error(load("pi3", tiny, "cuda", speed=Speed())(WITH_MIRROR), "pi3", "features") < EXACT
        features = load("lingbot-depth", tiny, "cuda", speed=Speed())(IMAGES)[0]
        assert golden_error(features, "lingbot-depth", "features_chained") < THROUGH_THE_SOLVE


@needs_gpu
@pytest.mark.parametrize("name", ["pi3", "lingbot-depth"])
def test_the_host_never_waits_for_a_gpu(tiny, name):
    teacher, images = load(name, tiny, "cuda"), WITH_MIRROR.cuda()
    first = teacher(images)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = teacher(images)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert relative_error(second, first) < EXACT


@pytest.mark.parametrize(("name", "depth"), [("pi3", None), ("lingbot-depth", None), ("lingbot-depth", DEPTH)])
def test_no_value_is_read_back(tiny, name, depth):
    """Meta tensors have no values, so reading one on the host, or a shape that depends on one, would raise."""
    teacher = load(name, tiny, "meta", speed=HALF)
    assert teacher(IMAGES, depth=depth).shape == (1, 3, 256, teacher.width)


@pytest.mark.integration
def test_a_smaller_batch_compiles_no_new_graph(tiny):
    """All three teachers in one process, as in a build. A graph break raises, since parts compile with fullgraph."""
    counter = CompileCounterWithBackend("eager")
    names = ["pi3", "lingbot-depth", "dinov2"]
    teachers = [load(name, tiny, speed=Speed(compiler=counter)) for name in names]
    frames = torch.cat([IMAGES, IMAGES.flip(-1), IMAGES.flip(-2)])[:, :2]
    for teacher in teachers:
        teacher(frames)
    graphs = counter.frame_count
    assert graphs > 0
    for name, teacher in zip(names, teachers, strict=True):
        assert relative_error(teacher(frames[:2]), load(name, tiny)(frames[:2])) < EXACT
    assert counter.frame_count == graphs
    for teacher in teachers:
        teacher(frames[:1])  # PyTorch compiles a size of 1 apart, which Pi3 has across views.
    with_holes = teachers[1](IMAGES, depth=DEPTH)[0]  # Takes the block past the 8 graphs that PyTorch allows.
    assert golden_error(with_holes, "lingbot-depth", "features_masked") < EXACT


def test_no_more_flops_than_the_features_need(tmp_path):
    weights = {network: hollow_checkpoint(tmp_path, network) for network in ("pi3", "lingbot-depth", "moge")}

    def gigaflops(name, depth=None):
        teacher = load(name, weights, "meta", speed=HALF)
        with FlopCounterMode(display=False) as counter:
            teacher(IMAGES, depth=depth)
        return round(counter.get_total_flops() / 1e9, 1)

    pi3, lingbot = gigaflops("pi3"), gigaflops("lingbot-depth", DEPTH)
    moge = gigaflops("lingbot-depth") - lingbot
    print(f"GFLOP per frame: pi3 {pi3}, moge {moge:.1f}, lingbot-depth {lingbot}")
    # Upstream's counts without its unused heads. The lower bounds show that attention was counted.
    assert 1260 < pi3 <= 1263.6
    assert 245 < moge <= 274.9
    assert 985 < lingbot <= 1010.0
