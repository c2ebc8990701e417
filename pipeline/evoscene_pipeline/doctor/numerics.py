"""Checks of what this machine computes: the teachers' features, and the gradients of the policy's attention."""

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

TRIAL_FRAMES, VIEWS, SIZE = 2, 3, 224
FEATURE_LIMIT = 0.05  # Sound 16-bit features are off by about 1%.
GRADIENT_LIMIT = 0.1
KV_HEADS, HEAD_SIZE = 2, 128
# Query rows and keys of the 4B policy. A key head's 8 query heads are rows of one attention.
ATTENTION_SHAPES = {
    "the prior": (128, 64),
    "the prefix with a 48-token prompt": (2304, 288),
    "the prefix with an 80-token prompt": (2560, 320),
    "the expert": (792, 403),
}
LOW_SCORE = -120  # Trained models have such rows, and faulty kernels fail below -88.7, where exp underflows.


def trial_frames(store: str | None) -> Frames:
    if store is None:
        return torch.stack(
            [torch.stack([_drawn_scene(frame, view) for view in range(VIEWS)]) for frame in range(TRIAL_FRAMES)]
        )
    opened = open_store(store, columns=[])
    episode = opened.episodes[0]
    return torch.stack([opened.sample(episode.name, frame).images for frame in (0, episode.length // 2)])


def weights(name: str, where: Mapping[str, str]) -> Finding:
    found = evoscene_teachers.describe(name, where).weights
    return Finding("ok", f"Read and checked {', '.join(found.values())}." if found else "It takes none.")


def features(name: str, where: Mapping[str, str], frames: Frames, device: torch.device, speed: Speed) -> Finding:
    """At `speed`, as a build would run the teacher, against plain fp32."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = evoscene_teachers.load(name, where, device, speed=Speed())(frames).cpu()
    if not (exact.isfinite().all() and exact.any()):
        return Finding(
            "problem", "Even in fp32 they are not finite, or all zero. Fetch the weights again, or try another GPU."
        )
    if speed == Speed():
        return Finding("ok", "They are finite. Here the teacher runs in plain fp32, so there is nothing to compare.")
    with compiler_errors(WITHOUT_COMPILER):
        fast = evoscene_teachers.load(name, where, device, speed=speed)(frames).cpu()
    error = _relative_error(fast, exact)
    how = " and ".join(["in 16 bits"] * speed.half_precision + ["compiled"] * bool(speed.compiler))
    text = f"Run {how}, they differ from fp32 by {error:.2%}."
    if error <= FEATURE_LIMIT:
        return Finding("ok", text)
    return Finding(
        "problem",
        f"{text} The limit is {FEATURE_LIMIT:.0%}. Do not build so: try --no-compile, or another GPU or driver.",
    )


def attention_gradients(device: torch.device) -> Finding:
    """With the kernels and the precision that training takes, against exact arithmetic on the CPU."""
    avoid_cudnn_attention()
    dtype, generator = torch.bfloat16 if has_bf16(device) else torch.float32, torch.Generator().manual_seed(0)
    for name, (rows, keys) in ATTENTION_SHAPES.items():
        q, k, v, upstream = (
            torch.randn(2, KV_HEADS, n, HEAD_SIZE, generator=generator) for n in (rows, keys, keys, rows)
        )
        q[..., 0], k[..., 0] = 32, LOW_SCORE * HEAD_SIZE**0.5 / 32
        inputs = [tensor.to(dtype) for tensor in (q, k, v, upstream)]
        found = _gradients(*(tensor.to(device) for tensor in inputs))
        exact = _gradients(*(tensor.double() for tensor in inputs))
        # The first channel only lowers the scores, and its gradient is a difference of large, rounded sums.
        error = max(_relative_error(ours[..., 1:], theirs[..., 1:]) for ours, theirs in zip(found, exact, strict=True))
        if not (all(gradient.isfinite().all() for gradient in found) and error <= GRADIENT_LIMIT):
            return Finding(
                "problem",
                f"They are wrong or not finite for {name} ({rows} rows, {keys} keys). Training would fail or learn "
                "nothing. Update PyTorch and the driver, or use another GPU.",
            )
    return Finding("ok", f"They are finite and right in all {len(ATTENTION_SHAPES)} shapes of the policy.")


def _gradients(q: Tensor, k: Tensor, v: Tensor, upstream: Tensor) -> list[Tensor]:
    """Of q, k and v, each [batch, head, token, head_size], under a mask that is aligned as the policy's are."""
    rows, keys = q.shape[2], k.shape[2]
    bias = q.new_zeros(len(q), 1, rows, keys + -keys % 16)[..., :keys]
    bias[..., -3:] = -torch.inf
    q, k, v = (tensor.detach().requires_grad_() for tensor in (q, k, v))
    gradients = torch.autograd.grad(F.scaled_dot_product_attention(q, k, v, bias), (q, k, v), upstream)
    return [gradient.cpu() for gradient in gradients]


def _relative_error(found: Float[Tensor, "*shape"], exact: Float[Tensor, "*shape"]) -> float:
    return ((found.double() - exact.double()).norm() / exact.double().norm()).item()


def _drawn_scene(frame: int, view: int) -> UInt8[Tensor, "3 size size"]:
    """Boxes on a table before a wall, shifted for each view."""
    generator, picture = np.random.default_rng(frame), Image.linear_gradient("L").resize((SIZE, SIZE)).convert("RGB")
    pen = ImageDraw.Draw(picture)
    pen.polygon([(30, 90), (SIZE - 30, 90), (SIZE, SIZE), (0, SIZE)], fill=(170, 130, 90))
    for top in range(80, 180, 20):
        left, side = int(generator.integers(20, 150)) + view * top // 16, top // 4
        pen.rectangle([left, top, left + side, top + side], tuple(generator.integers(0, 256, 3).tolist()), "black")
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)
