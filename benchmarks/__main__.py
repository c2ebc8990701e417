"""Each stage beside its rival.

`tiny` takes the GPU set through small networks on a CPU, to show that it runs. `null-gpu` counts the kernels and the
memory of the GPU path, at full size, on a stand-in driver.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import null_gpu
from benchmarks.parts import CPU, GPU, NULL_GPU, SETS, run_part
from benchmarks.rig import Rig
from evoscene_schemas.text import table

RESULTS = Path(__file__).parent / "results"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=SETS)
    parser.add_argument("--upstream", default="", help="The rivals' code, at full size. See docs/performance.md.")
    parser.add_argument("--only", choices=sorted(CPU | GPU | NULL_GPU), action="append", help="One part of the set.")
    parser.add_argument("--compiler", default="inductor", help="A backend of torch.compile.")
    parser.add_argument("--out", type=Path, help="Default: benchmarks/results/SET.json.")
    options = parser.parse_args()
    parts, out = SETS[options.set], options.out or RESULTS / f"{options.set}.json"
    if not set(options.only or ()) <= parts.keys():
        parser.error(f"The parts of this set are {', '.join(parts)}.")
    if options.set == "gpu" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU. The set `tiny` runs the same code on a CPU.")
    if options.upstream and not Path(options.upstream).is_dir():
        parser.error(f"There is no folder {options.upstream}.")

    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # As the commands do.
    if options.set == "null-gpu":
        os.environ.update(null_gpu.environment())  # For the parts, which are new processes.
    out.parent.mkdir(parents=True, exist_ok=True)
    rows, failed = [], []
    with tempfile.TemporaryDirectory() as scratch:
        upstream = Path(options.upstream).resolve() if options.upstream else None
        device, size = "cuda" if options.set.endswith("gpu") else "cpu", "tiny" if options.set == "tiny" else "full"
        rig = Rig(Path(scratch), upstream, torch.device(device), size)
        for name in options.only or parts:
            started = time.perf_counter()
            found, finished = run_part(f"benchmarks.{parts[name]}", rig, options.compiler)
            rows += found
            failed += [row.name for row in found if not row.passes] + ([] if finished else [name])
            out.write_text(json.dumps([row._asdict() for row in rows], indent=2))
            print(f"{name} took {time.perf_counter() - started:.0f} s", file=sys.stderr)
    print("\n".join(table([("name", "ours", "baseline", "ratio", "unit", ""), *(row.cells() for row in rows)])))
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
