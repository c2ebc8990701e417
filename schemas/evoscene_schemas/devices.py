"""Checks that this machine's GPUs and compiler work. Building, training and serving all ask here first."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from evoscene_schemas._torch_compat import compiler_error_cause, is_compiler_error
from evoscene_schemas.errors import EvoSceneError, first_line

DEVICE_FILES = Path("/dev")
OLDEST_DRIVER = {"12": 525, "13": 580}  # By CUDA's major version.
_INSTALL_OLDER_CUDA = (
    "install PyTorch's wheel for an older CUDA, as with `uv pip install --reinstall --torch-backend auto torch`"
)


def gpu_count() -> int:
    """Counts the GPUs that CUDA can use.

    GPUs that CUDA cannot reach are an error: the work would otherwise go to the CPU, a hundred times more slowly.
    """
    # PyTorch gives CUDA's reason only as a warning.
    with warnings.catch_warnings(record=True) as cuda_warnings:
        warnings.simplefilter("always")
        # This asks NVML, which answers even for a driver that is too old.
        count = torch.cuda.device_count()
        if count and torch.cuda.is_available():
            return count
    unreachable = count or _count_device_files()
    if unreachable:
        raise EvoSceneError(_explain_unreachable_gpus(unreachable, cuda_warnings))
    return 0


def _count_device_files() -> int:
    """Counts the GPUs that this process may open, unless the user or a scheduler has hidden them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return 0
    return sum(os.access(path, os.R_OK | os.W_OK) for path in DEVICE_FILES.glob("nvidia[0-9]*"))


def _explain_unreachable_gpus(count: int, cuda_warnings: Sequence[warnings.WarningMessage]) -> str:
    noun = "GPUs" if count > 1 else "GPU"
    machine = f"This machine has {count} NVIDIA {noun}"
    use_cpu = "To use the CPU, set CUDA_VISIBLE_DEVICES to an empty text."
    cuda = torch.version.cuda
    if cuda is None:
        return f"{machine}, but PyTorch {torch.__version__} has no CUDA. Install a CUDA build. {use_cpu}"

    reason = ""
    if cuda_warnings:
        last_warning = str(cuda_warnings[-1].message).partition(" (Triggered")[0]
        reason = f" ({last_warning})"
    oldest = OLDEST_DRIVER.get(cuda.partition(".")[0])
    driver = f"NVIDIA driver {oldest} or later" if oldest else "a recent driver"
    return (
        f"{machine}, but CUDA cannot start{reason}. PyTorch {torch.__version__} is built for CUDA {cuda}, "
        f"which needs {driver}; `nvidia-smi` shows yours. Update the driver, or {_INSTALL_OLDER_CUDA}. "
        f"{use_cpu}"
    )


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """Returns the named device, or by default the GPU if there is one.

    A GPU is returned only once it has run a kernel.
    """
    try:
        device = torch.device(name or _default_device_name())
        if device.type == "cuda":
            _check_gpu(device)
        return torch.empty(0, device=device).device  # Turns `cuda` into `cuda:0`.
    except (RuntimeError, AssertionError) as error:  # A build without such a device asserts.
        raise EvoSceneError(
            f"The device {name} cannot be used ({first_line(error)}). Give another, such as cpu."
        ) from None


def _default_device_name() -> str:
    return "cuda" if gpu_count() else "cpu"


def _check_gpu(device: torch.device) -> None:
    count = gpu_count()
    if (device.index or 0) >= count:
        raise EvoSceneError(
            f"There is no GPU {device}: PyTorch finds {count} here. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, "
            "install a CUDA build of PyTorch, or use the device cpu."
        )
    try:
        torch.ones(1, device=device).cpu()
    except RuntimeError as error:
        raise EvoSceneError(
            f"The GPU {device} cannot run a kernel ({first_line(error)}). If `nvidia-smi` shows other processes on it, "
            f"stop them. If it is older than this PyTorch supports, {_INSTALL_OLDER_CUDA}."
        ) from None


def describe_device(device: torch.device) -> str:
    """Names a device for a message, with a GPU's model and memory."""
    if device.type != "cuda":
        return f"the {device.type.upper()}"
    properties = torch.cuda.get_device_properties(device)
    return f"{device} ({properties.name}, {properties.total_memory / 1e9:.0f} GB)"


def has_bf16(device: torch.device) -> bool:
    """Says whether this is a GPU that multiplies in bf16 itself.

    Cards before Ampere emulate bf16, which is slower than fp32.
    """
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)


def avoid_cudnn_attention() -> None:
    """Turns cuDNN's attention off. Any process that takes gradients of the policy must call this.

    With a mask and 64 keys past a multiple of 128, which is the prior's pass, cuDNN can give NaN gradients
    (pytorch/pytorch#196678).
    """
    torch.backends.cuda.enable_cudnn_sdp(False)
    # The compiler's cache ignores that switch, and could hand back a graph that still calls cuDNN.
    torch.compiler.config.cache_key_tag = "no-cudnn-attention"


def check_compiler(device: torch.device, way_round: str) -> None:
    """Compiles a trivial function, so that a missing tool shows before any weights are loaded.

    `way_round` tells the user how to run without the compiler.
    """
    # This is Triton's own default, which it warns about if unset.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    with compiler_errors(way_round):
        compiled = torch.compile(_trivial, fullgraph=True)
        compiled(torch.ones(8, device=device))


def _trivial(x: torch.Tensor) -> torch.Tensor:
    return x.sin() + 1


@contextmanager
def compiler_errors(way_round: str) -> Iterator[None]:
    """Turns the compiler's pages of traceback into one message, which ends with `way_round`."""
    try:
        yield
    except RuntimeError as error:
        if not is_compiler_error(error):
            raise
        cause = compiler_error_cause(error)
        if isinstance(cause, torch.OutOfMemoryError):  # The compiler tries kernels out on the device.
            raise cause from None
        summary = re.sub(r"\s+", " ", str(cause))[:300]
        raise EvoSceneError(
            f"torch.compile does not work here ({summary}). It needs a C++ compiler and Python's headers, as from "
            f"`apt install g++ python3.14-dev`. Install those, or {way_round}."
        ) from None
