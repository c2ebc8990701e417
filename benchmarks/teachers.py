"""Both teachers with seeded weights: their speed and precision, and the size and error of their stored features."""

from functools import partial

import torch

import evoscene_teachers
from benchmarks.rig import real_frame, teacher_input
from benchmarks.rows import Row, alternate, fastest, relative_error
from benchmarks.upstream.teachers import upstream_teachers
from evoscene_schemas import codec
from evoscene_schemas.format.packing import Packing
from evoscene_teachers import Speed

TEACHERS = ("pi3", "lingbot-depth")
TAR_OVERHEAD = 1024  # A header, and padding at most.
# How far upstream's own autocast moves its features on these weights, for when upstream is not there to be asked.
AUTOCAST_ERRORS = {"pi3": 6.0e-3, "lingbot-depth": 6.8e-3}


def our_teachers(rig, speed):
    weights = rig.teacher_weights()
    teachers = {name: evoscene_teachers.load(name, weights, rig.device, speed=speed) for name in TEACHERS}
    return lambda frames: {name: teacher(frames) for name, teacher in teachers.items()}


def agreement(ours, theirs):
    difference = max(relative_error(ours[name], theirs[name]) for name in ours)
    return Row.of_check("teachers-agree", difference, 1e-3, "relative error", "with upstream, both in fp32")


def cpu_rows(rig):
    frame, features, their_features = real_frame(), {}, {}
    teachers, upstream = our_teachers(rig, Speed()), rig.upstream and upstream_teachers(rig)
    their_call = upstream and (lambda: their_features.update(upstream(frame)))
    ours, theirs = alternate(lambda: features.update(teachers(frame)), their_call, rounds=3)
    yield Row.of_rates("teachers-cpu", 1 / ours, theirs and 1 / theirs, "frames/s")
    if upstream:
        yield agreement(features, their_features)
    yield from size_rows(features | {"real dinov2-small": evoscene_teachers.load("dinov2")(frame)})


def size_rows(features):
    self_contained = 2 * (4 * features["pi3"].numel() + features["lingbot-depth"].numel())
    for name in ("int8", "int4"):
        packings = {teacher: Packing(name, *values.shape[1:]) for teacher, values in features.items()}
        size = sum(packings[teacher].member_bytes + TAR_OVERHEAD for teacher in TEACHERS)
        errors = ", ".join(f"{teacher} {_error(features[teacher][0], packings[teacher]):.2%}" for teacher in features)
        yield Row.of_costs(f"size-{name}", size / 2**20, self_contained / 2**20, "MiB/sample", f"error: {errors}")


def gpu_rows(rig):
    """Each side takes the same frames from the host, in the batches that suit it best."""
    batches = rig.by_size((8, 16, 32), (1,))
    frames = teacher_input(batches[-1])
    frames = frames.pin_memory() if rig.device.type == "cuda" else frames
    few, upstream = frames[: batches[0]], rig.upstream and upstream_teachers(rig)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact, their_exact = our_teachers(rig, Speed())(few), upstream and upstream(few)
    sides, errors = [our_teachers(rig, Speed(half_precision=True, compiler="inductor"))], AUTOCAST_ERRORS
    if upstream:
        yield agreement(exact, their_exact)
        sides.append(partial(upstream, half=True))
        errors = {name: relative_error(values, their_exact[name]) for name, values in sides[1](few).items()}
    for name, values in sides[0](few).items():
        error = relative_error(values, exact[name])
        yield Row.of_check(f"error-{name}", error, 2 * errors[name], "relative error", "half precision, compiled")

    def in_batches(run, size):
        for batch in frames.split(size):
            run(batch)

    sizes, calls = zip(*(fastest({n: partial(in_batches, run, n) for n in batches}) for run in sides), strict=True)
    ours, *theirs = (seconds and len(frames) / seconds for seconds in alternate(*calls, rounds=rig.by_size(7, 1)))
    note = f"batches of {' and '.join(map(str, sizes))}"
    yield Row.of_rates("teachers-gpu", ours, theirs[0] if theirs else None, "frames/s", note)


def _error(features, packing):
    error, norm = codec.squared_error(features, codec.decode(codec.encode(features, packing), packing))
    return (error / norm).sqrt().item()
