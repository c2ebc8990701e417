"""Checks of the machine itself: its driver, compiler, memory and cores."""

import math
import os
import shutil
from pathlib import Path

import torch

from evoscene_pipeline.doctor.finding import Finding
from evoscene_pipeline.plan.estimate import cores_per_gpu
from evoscene_pipeline.utils.parallel import cpu_count
from evoscene_schemas.devices import check_compiler, choose_device, describe_device, gpu_count, has_bf16
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.text import readable_size

# The least GPU memory for each use: the peaks in docs/performance.md, with room for the CUDA context.
GPU_NEEDS = {"building": 5e9, "serving": 11e9, "the lora preset": 21e9, "the paper preset on 8 GPUs": 36e9}
HOST_BYTES_PER_WORKER = 8e9  # Pi3's checkpoint is 4 GB, and is converted as it is read.
SHARED_BYTES = 1e9
CGROUP = Path("/sys/fs/cgroup")
SHARED_MEMORY = Path("/dev/shm")


def driver() -> Finding:
    """Checks that CUDA runs on every GPU, and that each has bf16 arithmetic."""
    count = gpu_count()
    if not count:
        return Finding(
            "warning",
            "PyTorch finds no GPU. The default teachers take seconds a frame on a CPU: build with --teacher dinov2, "
            "and train with --preset tiny. If there is a GPU, check `nvidia-smi` and CUDA_VISIBLE_DEVICES.",
        )
    devices = [choose_device(f"cuda:{index}") for index in range(count)]
    text = f"CUDA {torch.version.cuda} runs on {', '.join(map(describe_device, devices))}."
    if all(map(has_bf16, devices)):
        return Finding("ok", text)
    return Finding(
        "warning",
        f"{text} With no bf16 arithmetic, the teachers and the server use fp32, and training needs "
        "--set runtime.precision=fp32.",
    )


def compiler(device: torch.device) -> Finding:
    """Checks that torch.compile works for a device."""
    try:
        check_compiler(device, "build and serve with --no-compile, and train with --set runtime.compile=false")
    except EvoSceneError as error:
        # On a CPU, nothing compiles unless a run asks for it.
        return Finding("problem" if device.type == "cuda" else "warning", str(error))
    return Finding("ok", f"torch.compile works for {describe_device(device)}.")


def gpu_memory(index: int) -> Finding:
    """Checks which uses fit in the free memory of one GPU."""
    free, total = torch.cuda.mem_get_info(index)
    text = f"{readable_size(free)} of {readable_size(total)} is free."
    too_large = []
    for use, needed in GPU_NEEDS.items():
        if free < needed:
            too_large.append(f"{use} ({readable_size(needed)})")
    if not too_large:
        return Finding("ok", text)

    remedy = "Stop other processes that use it" if free < 0.9 * total else "Use a larger card for that"
    text = f"{text} That is too little for {', '.join(too_large)}. {remedy}."
    nothing_fits = len(too_large) == len(GPU_NEEDS)
    return Finding("problem" if nothing_fits else "warning", text)


def host_memory(gpus: int) -> Finding:
    """Checks that this process may use enough memory to load the default teachers once for each GPU."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    allowed = min(physical, _cgroup_limit("memory.max"))
    needed = HOST_BYTES_PER_WORKER * max(gpus, 1)
    if allowed >= needed:
        return Finding("ok", f"This process may use {readable_size(allowed)}.")
    return Finding(
        "warning",
        f"This process may use {readable_size(allowed)}, and loading the default teachers can take "
        f"{readable_size(needed)}. Ask for more memory, or name fewer GPUs in CUDA_VISIBLE_DEVICES.",
    )


def shared_memory(gpus: int) -> Finding:
    """Checks that there is enough shared memory for several GPUs to train together."""
    if gpus < 2:
        return Finding("skipped", "Only training on several GPUs needs it.")
    free = shutil.disk_usage(SHARED_MEMORY).free
    if free >= SHARED_BYTES:
        return Finding("ok", f"{SHARED_MEMORY} has {readable_size(free)} free.")
    return Finding(
        "problem",
        f"{SHARED_MEMORY} has only {readable_size(free)} free, and NCCL needs it to train on several GPUs. "
        "With Docker, pass --ipc=host.",
    )


def cores(gpus: int, stride: int) -> Finding:
    """Checks that there are enough cores to keep every GPU busy in a build with this stride."""
    if not gpus:
        return Finding("skipped", "There is no GPU to keep busy.")
    available = min(cpu_count(), _cgroup_limit("cpu.max")) / gpus
    needed = cores_per_gpu(stride)
    text = f"There are {available:.1f}, and at stride {stride} a build keeps an H100 busy with about {needed:.1f}."
    if available >= needed:
        return Finding("ok", text)
    return Finding("warning", f"{text} Ask for {math.ceil(needed * gpus)} cores, or build on fewer GPUs.")


def _cgroup_limit(name: str) -> float:
    """Reads a container's limit, in bytes or in cores. It is infinite if there is none."""
    path = CGROUP / name
    if not path.exists():
        return math.inf
    numbers = path.read_text().split()
    if numbers[0] == "max":
        return math.inf
    if len(numbers) == 1:
        return int(numbers[0])
    quota, period = numbers  # For cores: the CPU time that the container may use in each period.
    return int(quota) / int(period)
