"""A model of an H100's time for the kernels that a call launches. It is an estimate, good to perhaps 30%."""

import sys
import time
from collections import Counter, defaultdict
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from benchmarks.null_gpu import counted

# Assumed: bytes and FLOPs a second, and seconds a kernel on the device and in the driver.
BYTES, PRODUCTS, FP32_PRODUCTS, ATTENTION = 2.6e12, 650e12, 45e12, 280e12
PER_KERNEL, PER_LAUNCH = 2.5e-6, 3.5e-6
THIN = 256


class Profile(NamedTuple):
    launches: int
    host_seconds: float  # Measured here, and with the driver's assumed share.
    device_seconds: float  # Modelled.


def profile(title, call, rounds=3):
    """Of a call that has run before. Prints where the modelled time goes."""
    host = []
    for _ in range(rounds):
        with counted() as asked:
            started = time.process_time()
            call()
            host.append(time.process_time() - started)
    run = CachingAutotuner.run

    def run_triton(kernel, *arguments, **options):
        model.add("triton", arguments, kernels=1)
        return run(kernel, *arguments, **options)

    with Roofline() as model, patch.object(CachingAutotuner, "run", run_triton):
        call()
    print(f"{title}, by the model:", file=sys.stderr)
    for name, row in sorted(model.rows.items(), key=lambda item: -item[1]["seconds"])[:12]:
        line = f"{1e3 * row['seconds']:8.1f} ms {row['kernels']:7} kernels {row['flops'] / 1e12:7.2f} TFLOP  {name}"
        print(line, file=sys.stderr)
    seconds = sum(row["seconds"] for row in model.rows.values())
    return Profile(asked["launches"], min(host) + asked["launches"] * PER_LAUNCH, seconds)


class Roofline(TorchDispatchMode):
    """Each operation takes its arithmetic or its memory traffic, whichever is longer, and a fixed time a kernel."""

    def __init__(self):
        super().__init__()
        self.rows = defaultdict(Counter)

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def add(self, name, tensors, kernels, flops=0, rate=PRODUCTS):
        on_device = [leaf for leaf in tree_leaves(tensors) if isinstance(leaf, torch.Tensor) and leaf.is_cuda]
        size = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in on_device)
        seconds = max(flops / rate, size / BYTES) + kernels * PER_KERNEL
        self.rows[name].update(seconds=seconds, kernels=kernels, flops=flops)

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        options = options or {}
        with counted() as asked:
            result = operation(*arguments, **options)
        if not asked["launches"]:
            return result
        name, formula = operation.overloadpacket.__name__, flop_registry.get(operation.overloadpacket)
        flops = formula(*arguments, **options, out_val=result) if formula else 0
        read, written, rate = arguments, None if "copy_" in name else result, PRODUCTS
        if "attention" in name:
            name, rate = "attention", ATTENTION
        elif name in ("mm", "addmm"):
            left, right = arguments[-2:]
            name = f"products with a side under {THIN}" if min(*left.shape, right.shape[1]) < THIN else "products"
            rate = FP32_PRODUCTS if right.dtype == torch.float32 else PRODUCTS
        elif name == "embedding":
            read = result
        self.add(name, (read, written), asked["launches"], flops, rate)
        return result
