"""The `paper` preset's step as one of its eight GPUs sees it, less the communication.

Both sides are sharded over a group whose other seven ranks do not exist, so memory and arithmetic are a real rank's.
"""

from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.rig import teacher_input
from benchmarks.rows import Row, alternate, device_clock, fastest
from benchmarks.upstream.policy import UpstreamPolicy, their_precision
from benchmarks.upstream.teachers import upstream_teachers
from evoscene_trainer.distributed import DistContext
from evoscene_trainer.monitoring.flops import FlopCounter, peak_flops
from evoscene_trainer.monitoring.metrics import peak_memory
from testkit.training import begun_with

GPUS = 8
MEMORY_GB, FLOPS_SHARE, WAITING_SHARE = 80, 0.4, 0.02


def rows(rig):
    dist.init_process_group("fake", rank=0, world_size=GPUS, store=FakeStore())
    config = rig.config("paper", rig.by_size({}, {"batch.lanes": GPUS}))
    chunks, ranks, reports = config.batch.chunks // GPUS, DistContext(rig.device, 0, GPUS), []
    with begun_with(config, rig.training_stores(), rig.scratch / "step", ranks) as (trainer, batches):

        def ours():
            started = device_clock()
            report = trainer.state.step(batches, config.optimizer.learning_rate)
            assert report.gradient_norm.isfinite(), "a step that is not finite skips the optimiser"
            reports.append((report.step, report.data_wait / (device_clock() - started)))

        for _ in range(2):  # Compiling, and then memory as it stays.
            ours()
        yield Row.of_check("memory-paper", peak_memory(rig.device) / 1e9, MEMORY_GB, "GB", "one rank of eight")

        step, arch = reports[0][0], trainer.record.policy.architecture
        note, theirs = _their_step(rig, arch, step, chunks) if rig.upstream else ("", None)
        reports.clear()
        seconds, their_seconds = alternate(ours, theirs, rounds=rig.by_size(5, 1))
    yield Row.of_rates("step-gpu", chunks / seconds, their_seconds and chunks / their_seconds, "samples/s", note)
    flops = FlopCounter(trainer.state.model).per_chunk(step.input_ids.shape[-1]) * chunks / seconds
    if peak := peak_flops(rig.device, rig.by_size(None, 1)):
        yield Row.of_rates("step-flops", flops / peak, FLOPS_SHARE, "share of peak", "beside the aim")
    waiting = sum(share for _, share in reports) / len(reports)
    yield Row.of_costs("step-waiting", waiting, WAITING_SHARE, "share of the step", "for data, beside the aim")


def _their_step(rig, arch, step, chunks):
    """Its recipe's sharding and optimiser, with the expert in bf16 and no loader or feature losses to pay for."""
    teachers, upstream = upstream_teachers(rig), UpstreamPolicy(rig, arch)
    upstream.compile()
    model, mesh = upstream.model, init_device_mesh(rig.device.type, (GPUS,))
    precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for unit in (*upstream.towers.qwen_expert.model.layers, model):
        fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, (0.9, 0.95), weight_decay=0, foreach=True)
    frames = teacher_input(chunks)
    prompt = (torch.from_numpy(array[0, :1]).expand(chunks, -1) for array in (step.input_ids, step.token_mask))
    seen = upstream.observation(frames, *prompt, torch.zeros(chunks, 75), torch.bfloat16)
    actions = torch.randn(chunks, arch.horizon, 75, device=rig.device)

    @their_precision()
    def their_step(attention, passes):
        upstream.attend(attention)
        teachers(frames, half=True, pi3_passes=1 + len(arch.key_frames))
        optimizer.zero_grad()
        for inputs in zip(*(tensor.chunk(passes) for tensor in (*seen, actions)), strict=True):
            loss = model(*inputs, expert_imgs=None)[0].mean()
            loss.item()  # Its policy logs this at every pass.
            (loss / passes).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()

    # Its recipe has one pass of 32, which needs a GPU to itself. Flex attention has no backward pass on a CPU.
    kinds, splits = rig.by_size((("flex", "eager"), (2, 4)), (("eager",), (1,)))
    for passes in splits:
        attention, call = fastest({kind: partial(their_step, kind, passes) for kind in kinds})
        if call:
            return f"upstream with {attention} attention, in {passes} passes", call
    return "upstream did not run", None
