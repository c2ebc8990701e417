"""A stand-in for NVIDIA's driver, under which PyTorch's CUDA code runs and is counted, but computes nothing.

It needs gcc, nm and PyTorch's CUDA wheel. The card is an H100. For another, set NULL_GPU_ARCH and NULL_GPU_MIB, such
as to 89 and 22400 for an RTX 4090.
"""

import ctypes
import os
import re
import subprocess
import tempfile
import zlib
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

SOURCE, LIBRARY = Path(__file__).with_name("driver.c"), "libcuda.so.1"
COUNTERS = ("launches", "syncs", "pageable_copies", "replays", "captured")  # In the order of driver.c.
REPLACED = re.compile(r"(cuda|cu[A-Z]|cublas|cudnn(Backend|[GS]etStream))\w*")
KEPT = re.compile(r"cudaGetError|cuFile|cublasLtGetVersion")


def environment():
    """The variables that put a new process on the stand-in."""
    folder = _built()
    return {
        "LD_PRELOAD": str(folder / LIBRARY),
        "TRITON_LIBCUDA_PATH": str(folder),
        # What is tuned on this device must never reach a real one.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "CUDA_VISIBLE_DEVICES": "0",
    }


def is_loaded():
    return LIBRARY in os.environ.get("LD_PRELOAD", "")


@contextmanager
def counted():
    """Gives a dict that holds, afterwards, what the device was asked to do meanwhile."""
    live = (ctypes.c_long * len(COUNTERS)).in_dll(ctypes.CDLL(LIBRARY), "null_gpu_counts")
    before, found = list(live), {}
    yield found
    found |= {name: now - then for name, now, then in zip(COUNTERS, live, before, strict=True)}


def _built():
    torch, triton = (Path(find_spec(name).origin).parent for name in ("torch", "triton"))
    key = zlib.crc32(SOURCE.read_bytes() + (torch / "version.py").read_bytes())
    folder = Path(tempfile.gettempdir(), f"null-gpu-{os.getuid()}-{key:x}")
    folder.mkdir(mode=0o700, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / LIBRARY).exists():
            rest = folder / "rest.c"
            rest.write_text("".join(map(_succeeding, _called_functions(torch, triton))))
            flags = ["-shared", "-fPIC", "-O1", "-w", f"-Wl,-soname,{LIBRARY}", f"-I{triton}/backends/nvidia/include"]
            subprocess.run(["gcc", *flags, SOURCE, rest, "-o", folder / LIBRARY], check=True)
    return folder


def _called_functions(torch, triton):
    undefined = subprocess.check_output(["nm", "-Duj", *torch.glob("lib/lib*.so")], text=True)
    names = {line.partition("@")[0] for line in undefined.split()}
    names |= {"cuInit", *re.findall(r"\b(cu[A-Z]\w+)\(", (triton / "backends/nvidia/driver.c").read_text())}
    return sorted(name for name in names if REPLACED.fullmatch(name) and not KEPT.match(name))


def _succeeding(name):
    """Whatever driver.c does not define just reports success."""
    return f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n"
