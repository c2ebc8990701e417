"""Checks of what this machine computes: the teachers' features, and the gradients of the policy's attention."""

import math
from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from PIL import Image, ImageDraw
from torch import Tensor

import evoscene_teachers
from evoscene_pipeline.doctor.finding import Finding
from evoscene_schemas.devices import avoid_cudnn_attention, compiler_errors, has_bf16
from evoscene_schemas.reader.store import open_store
from evoscene_teachers import Speed
from evoscene_teachers.speed import WITHOUT_COMPILER

Frames = UInt8[Tensor, "frame view 3 size size"]
Heads = Float[Tensor, "batch head token head_size"]

TRIAL_FRAMES = 2
VIEWS = 3
SIZE = 224
FEATURE_LIMIT = 0.05  # Sound 16-bit features are off by about 1%.
GRADIENT_LIMIT = 0.1
BATCH = 2
KV_HEADS = 2
HEAD_SIZE = 128
# Query rows and keys of the 4B policy. A key head's 8 query heads are rows of one attention.
ATTENTION_SHAPES = {
    "the prior": (128, 64),
    "the prefix with a 48-token prompt": (2304, 288),
    "the prefix with an 80-token prompt": (2560, 320),
    "the expert": (792, 403),
}
LOW_SCORE = -120  # Trained models have such rows, and faulty kernels fail below -88.7, where exp underflows.


def trial_frames(store: str | None) -> Frames:
    """Returns two frames to try the teachers on, from a store's first episode or else from a drawn scene."""
    if store is None:
        return torch.stack([_drawn_frame(frame) for frame in range(TRIAL_FRAMES)])
    opened = open_store(store, columns=[])
    episode = opened.episodes[0]
    first = opened.sample(episode.name, 0)
    middle = opened.sample(episode.name, episode.length // 2)
    return torch.stack([first.images, middle.images])


def weights(name: str, locations: Mapping[str, str]) -> Finding:
    """Checks that a teacher's weights can be fetched and read."""
    paths = evoscene_teachers.describe(name, locations).weights
    if not paths:
        return Finding("ok", "It takes none.")
    return Finding("ok", f"Read and checked {', '.join(paths.values())}.")


def features(name: str, locations: Mapping[str, str], frames: Frames, device: torch.device, speed: Speed) -> Finding:
    """Checks a teacher's features at `speed`, as a build would run it, against those in plain fp32."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = evoscene_teachers.load(name, locations, device, speed=Speed())(frames).cpu()
    if not (exact.isfinite().all() and exact.any()):
        return Finding(
            "problem", "Even in fp32 they are not finite, or all zero. Fetch the weights again, or try another GPU."
        )
    if speed == Speed():
        return Finding("ok", "They are finite. Here the teacher runs in plain fp32, so there is nothing to compare.")
    with compiler_errors(WITHOUT_COMPILER):
        fast = evoscene_teachers.load(name, locations, device, speed=speed)(frames).cpu()
    error = _relative_error(fast, exact)
    modes = []
    if speed.half_precision:
        modes.append("in 16 bits")
    if speed.compiler:
        modes.append("compiled")
    text = f"Run {' and '.join(modes)}, they differ from fp32 by {error:.2%}."
    if error <= FEATURE_LIMIT:
        return Finding("ok", text)
    return Finding(
        "problem",
        f"{text} The limit is {FEATURE_LIMIT:.0%}. Do not build so: try --no-compile, or another GPU or driver.",
    )


def attention_gradients(device: torch.device) -> Finding:
    """Checks attention's gradients, with the kernels and the precision of training, against fp64 on the CPU."""
    avoid_cudnn_attention()
    dtype = torch.bfloat16 if has_bf16(device) else torch.float32
    generator = torch.Generator().manual_seed(0)
    for name, (rows, keys) in ATTENTION_SHAPES.items():
        inputs = [tensor.to(dtype) for tensor in _attention_inputs(rows, keys, generator)]
        on_device = [tensor.to(device) for tensor in inputs]
        in_fp64 = [tensor.double() for tensor in inputs]
        if not _gradients_agree(_gradients(*on_device), _gradients(*in_fp64)):
            return Finding(
                "problem",
                f"They are wrong or not finite for {name} ({rows} rows, {keys} keys). Training would fail or learn "
                "nothing. Update PyTorch and the driver, or use another GPU.",
            )
    return Finding("ok", f"They are finite and right in all {len(ATTENTION_SHAPES)} shapes of the policy.")


def _attention_inputs(rows: int, keys: int, generator: torch.Generator) -> list[Heads]:
    """Draws q, k, v and the output's gradient. The first channel shifts every score by LOW_SCORE."""
    q = torch.randn(BATCH, KV_HEADS, rows, HEAD_SIZE, generator=generator)
    k = torch.randn(BATCH, KV_HEADS, keys, HEAD_SIZE, generator=generator)
    v = torch.randn(BATCH, KV_HEADS, keys, HEAD_SIZE, generator=generator)
    output_gradient = torch.randn(BATCH, KV_HEADS, rows, HEAD_SIZE, generator=generator)
    q[..., 0] = 32
    k[..., 0] = LOW_SCORE * HEAD_SIZE**0.5 / 32
    return [q, k, v, output_gradient]


def _gradients(q: Heads, k: Heads, v: Heads, output_gradient: Heads) -> list[Heads]:
    """Returns the gradients of q, k and v, under a mask that is aligned in memory as the policy's masks are."""
    rows = q.shape[2]
    keys = k.shape[2]
    aligned_keys = math.ceil(keys / 16) * 16
    bias = q.new_zeros(len(q), 1, rows, aligned_keys)[..., :keys]
    bias[..., -3:] = -torch.inf
    q = q.detach().requires_grad_()
    k = k.detach().requires_grad_()
    v = v.detach().requires_grad_()
    output = F.scaled_dot_product_attention(q, k, v, bias)
    gradients = torch.autograd.grad(output, (q, k, v), output_gradient)
    return [gradient.cpu() for gradient in gradients]


def _gradients_agree(computed: list[Heads], exact: list[Heads]) -> bool:
    errors = []
    for gradient, exact_gradient in zip(computed, exact, strict=True):
        if not gradient.isfinite().all():
            return False
        # The first channel only lowers the scores, and its gradient is a difference of large, rounded sums.
        errors.append(_relative_error(gradient[..., 1:], exact_gradient[..., 1:]))
    return max(errors) <= GRADIENT_LIMIT


def _relative_error(computed: Float[Tensor, "*shape"], exact: Float[Tensor, "*shape"]) -> float:
    difference = computed.double() - exact.double()
    return (difference.norm() / exact.double().norm()).item()


def _drawn_frame(frame: int) -> UInt8[Tensor, "view 3 size size"]:
    return torch.stack([_drawn_view(frame, view) for view in range(VIEWS)])


def _drawn_view(frame: int, view: int) -> UInt8[Tensor, "3 size size"]:
    """Draws boxes on a table before a wall, shifted for each view."""
    generator = np.random.default_rng(frame)
    picture = Image.linear_gradient("L").resize((SIZE, SIZE)).convert("RGB")
    pen = ImageDraw.Draw(picture)
    pen.polygon([(30, 90), (SIZE - 30, 90), (SIZE, SIZE), (0, SIZE)], fill=(170, 130, 90))
    for top in range(80, 180, 20):
        left = int(generator.integers(20, 150)) + view * top // 16
        side = top // 4
        colour = tuple(generator.integers(0, 256, 3).tolist())
        pen.rectangle([left, top, left + side, top + side], fill=colour, outline="black")
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)
