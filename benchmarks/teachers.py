"""The full-size teachers with seeded weights: their speed, and the size and error of their stored features."""

import torch
from safetensors.torch import load_file

import evoscene_teachers
from benchmarks.rows import Row, alternate, relative_error
from benchmarks.upstream import upstream_teachers
from evoscene_schemas import codec
from evoscene_schemas.packing import Packing
from tests.support.teachers import GOLDEN, write_checkpoints

TAR_OVERHEAD = 1024  # A header, and padding at most.


def real_frame():
    return torch.stack([load_file(GOLDEN / f"inputs.view{view}.safetensors")["image"] for view in range(3)])[None]


def rows(scratch, upstream):
    weights, frame, found = write_checkpoints(scratch, "full"), real_frame(), {}
    teachers = {name: evoscene_teachers.load(name, weights) for name in ("pi3", "lingbot-depth")}
    sides = {"ours": lambda frames: {name: teacher(frames)[0] for name, teacher in teachers.items()}}
    if upstream:
        sides["theirs"] = upstream_teachers(upstream, weights)
    calls = (lambda name=name: found.update({name: sides[name](frame)}) for name in sides)
    ours, *theirs = alternate(*calls, rounds=3)
    difference = max(relative_error(found["ours"][name], found[[*sides][-1]][name]) for name in teachers)
    assert difference < 1e-3, f"the two sides differ by {difference}"
    note = f"features differ by {difference:.0e}" if theirs else ""
    yield Row.of_rates("teachers-cpu", 1 / ours, 1 / theirs[0] if theirs else None, "frames/s", note)

    features = found["ours"] | {"real dinov2-small": evoscene_teachers.load("dinov2")(frame)[0]}
    self_contained = 2 * (4 * features["pi3"].numel() + features["lingbot-depth"].numel())
    for name in ("int8", "int4"):
        packings = {teacher: Packing(name, *values.shape) for teacher, values in features.items()}
        size = sum(packings[teacher].member_bytes + TAR_OVERHEAD for teacher in teachers)
        errors = ", ".join(f"{teacher} {_error(features[teacher], packings[teacher]):.2%}" for teacher in features)
        yield Row.of_costs(f"size-{name}", size / 2**20, self_contained / 2**20, "MiB/sample", f"error: {errors}")


def _error(features, packing):
    error, norm = codec.squared_error(features, codec.decode(codec.encode(features, packing), packing))
    return (error / norm).sqrt().item()
