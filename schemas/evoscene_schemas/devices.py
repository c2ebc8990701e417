"""Whether this machine's GPUs and compiler work. Building, training and serving all ask here before they start."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from evoscene_schemas.errors import EvoSceneError, first_line

DEVICE_FILES = Path("/dev")
OLDEST_DRIVER = {"12": 525, "13": 580}  # By CUDA's major version.
_OLDER_CUDA = (
    "install PyTorch's wheel for an older CUDA, as with `uv pip install --reinstall --torch-backend auto torch`"
)


def gpu_count() -> int:
    """Refuses GPUs that CUDA cannot reach: the work would otherwise go to the CPU, a hundred times more slowly."""
    with warnings.catch_warnings(record=True) as said:  # PyTorch gives CUDA's reason only as a warning.
        warnings.simplefilter("always")
        count = torch.cuda.device_count()  # It asks NVML, which answers even for a driver that is too old.
        if count and torch.cuda.is_available():
            return count
    if not (present := count or _unused_gpus()):
        return 0
    found = f"This machine has {present} NVIDIA GPU{'s' * (present > 1)}"
    way_round = "To use the CPU, set CUDA_VISIBLE_DEVICES to an empty text."
    if (cuda := torch.version.cuda) is None:
        raise EvoSceneError(f"{found}, but PyTorch {torch.__version__} has no CUDA. Install a CUDA build. {way_round}")
    oldest = OLDEST_DRIVER.get(cuda.partition(".")[0])
    reason = f" ({str(said[-1].message).partition(' (Triggered')[0]})" if said else ""
    raise EvoSceneError(
        f"{found}, but CUDA cannot start{reason}. PyTorch {torch.__version__} is built for CUDA {cuda}, which needs "
        f"{f'NVIDIA driver {oldest} or later' if oldest else 'a recent driver'}; `nvidia-smi` shows yours. Update the "
        f"driver, or {_OLDER_CUDA}. {way_round}"
    )


def _unused_gpus() -> int:
    """Those that this process may open, unless the user or a scheduler has hidden them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return 0
    return sum(os.access(path, os.R_OK | os.W_OK) for path in DEVICE_FILES.glob("nvidia[0-9]*"))


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """By default the GPU, if there is one. A GPU is returned only once it has run a kernel."""
    try:
        device = torch.device(name or ("cuda" if gpu_count() else "cpu"))
        if device.type == "cuda":
            _check_gpu(device)
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:  # A build without such a device asserts.
        raise EvoSceneError(
            f"The device {name} cannot be used ({first_line(error)}). Give another, such as cpu."
        ) from None


def _check_gpu(device: torch.device) -> None:
    if (device.index or 0) >= (count := gpu_count()):
        raise EvoSceneError(
            f"There is no GPU {device}: PyTorch finds {count} here. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, "
            "install a CUDA build of PyTorch, or use the device cpu."
        )
    try:
        torch.ones(1, device=device).cpu()
    except RuntimeError as error:
        raise EvoSceneError(
            f"The GPU {device} cannot run a kernel ({first_line(error)}). If `nvidia-smi` shows other processes on it, "
            f"stop them. If it is older than this PyTorch supports, {_OLDER_CUDA}."
        ) from None


def describe_device(device: torch.device) -> str:
    if device.type != "cuda":
        return f"the {device.type.upper()}"
    card = torch.cuda.get_device_properties(device)
    return f"{device} ({card.name}, {card.total_memory / 1e9:.0f} GB)"


def has_bf16(device: torch.device) -> bool:
    """Whether this is a GPU that multiplies in bf16 itself. Cards before Ampere emulate it, more slowly than fp32."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)


def avoid_cudnn_attention() -> None:
    """For any process that takes gradients of the policy.

    With a mask and 64 keys past a multiple of 128, which is the prior's pass, cuDNN can give NaN gradients
    (pytorch/pytorch#196678).
    """
    torch.backends.cuda.enable_cudnn_sdp(False)
    # The compiler's cache ignores that switch, and could hand back a graph that still calls cuDNN.
    torch.compiler.config.cache_key_tag = "no-cudnn-attention"


def check_compiler(device: torch.device, way_round: str) -> None:
    """Compiles a trivial function, so that a missing tool shows before any weights are loaded."""
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton's own default, which it warns about if unset.
    with compiler_errors(way_round):
        torch.compile(_trivial, fullgraph=True)(torch.ones(8, device=device))


def _trivial(x: torch.Tensor) -> torch.Tensor:
    return x.sin() + 1


@contextmanager
def compiler_errors(way_round: str) -> Iterator[None]:
    """Turns the compiler's pages of traceback into one message."""
    try:
        yield
    except RuntimeError as error:
        if not type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
            raise
        cause = getattr(error, "inner_exception", error)
        if isinstance(cause, torch.OutOfMemoryError):  # It tries kernels out on the device.
            raise cause from None
        summary = re.sub(r"\s+", " ", str(cause))[:300]
        raise EvoSceneError(
            f"torch.compile does not work here ({summary}). It needs a C++ compiler and Python's headers, as from "
            f"`apt install g++ python3.14-dev`. Install those, or {way_round}."
        ) from None
