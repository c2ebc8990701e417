"""A training step at full size: its launches, reductions, memory and compiled graphs."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

from benchmarks.null_gpu.roofline import profile
from benchmarks.rows import Row
from evoscene_trainer.config.overrides import override, preset
from evoscene_trainer.data.steps import plan_steps
from evoscene_trainer.distributed import DistContext
from evoscene_trainer.monitoring.flops import FlopCounter, peak_flops
from evoscene_trainer.training import new_run, startup
from testkit import stores
from testkit.full_size import TEACHERS
from testkit.training import begun_with

GPU, GPUS, RATE = torch.device("cuda", 0), 8, 1e-4
RTX_4090 = {"NULL_GPU_ARCH": "89", "NULL_GPU_MIB": "22400"}
FLOPS_SHARE = 0.35
# With a token a byte, 16, 32 and 48 tokens once padded. The longer ones are rare, so that they come up late.
EPISODES = [("go", 8)] * 24 + [("pick up the red block", 1), ("pick up the red block and put it down", 1)]


def paper_rows(rig):
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group as fsdp

    with begun(rig.scratch, "paper", GPUS) as (run, batches):
        chunks, policy = run.record.config.batch.chunks // GPUS, run.state.model.policy
        late = _late_graphs(run, batches, steps=2)
        with patch.object(fsdp, "foreach_reduce", wraps=fsdp.foreach_reduce) as reduce:
            run.state.step(batches, RATE)
        units, reductions = len(policy.vision.blocks) + len(policy.layers) + 2, reduce.call_count
        reduce.reset_mock()  # It holds on to the gradients.
        memory = torch.cuda.max_memory_reserved() / 1e9
        step = _profile_step("paper", run, batches)
    yield Row.of_check("step-launches", step.launches, 25_000, "launches", f"one rank of {GPUS}; {_chosen(run)}")
    yield Row.of_check("step-reductions", reductions / units, 1, "of each gradient")
    yield Row.of_check("step-memory", memory, 70, "GB", "reserved")
    yield Row.of_check("late-graphs-paper", late, 0, "graphs")
    flops = chunks * FlopCounter(run.state.model).per_chunk(run.prompt_length)
    share = flops / max(step.host_seconds, step.device_seconds) / peak_flops(GPU, None)
    yield Row.of_rates("step-flops-model", share, FLOPS_SHARE, "share of peak", _model_note(step))


def lora_rows(rig):
    os.environ.update(RTX_4090)
    with begun(rig.scratch, "lora", gpus=1) as (run, batches):
        late = _late_graphs(run, batches, steps=8)
        memory = torch.cuda.max_memory_reserved() / 2**20
        step = _profile_step("lora", run, batches)
    yield Row.of_check("lora-launches", step.launches, 60_000, "launches", f"{_chosen(run)}; {_model_note(step)}")
    yield Row.of_check("lora-memory", memory, int(RTX_4090["NULL_GPU_MIB"]), "MiB", "reserved")
    yield Row.of_check("late-graphs", late, 0, "graphs", "over three prompt lengths, validation and the picture")


@contextmanager
def begun(scratch, name, gpus, settings=None, episodes=EPISODES):
    """The trainer's own start, but for the values of the weights."""
    torch._inductor.config.triton.autotune_pointwise = False  # There is nothing to time.
    store = scratch / "null-gpu-store"
    if not store.exists():
        made = (
            stores.random_episode(frames, seed=seed, size=224, instruction=text)
            for seed, (text, frames) in enumerate(episodes)
        )
        stores.write_store(store, list(made), teachers=TEACHERS.values())
    config = override(preset(name), {"init.weights": None, "validation.batches": 1} | (settings or {}))
    if gpus > 1:
        dist.init_process_group("fake", rank=0, world_size=gpus)

    def plan(corpus, config, *others):  # The trainer would refuse LoRA on a random VLM.
        record = new_run.plan_run(corpus, config.replace(lora=config.lora.replace(rank=0)), *others)
        return record.replace(config=config)

    with (
        patch("evoscene_trainer.train.initialise"),
        patch.object(startup, "plan_run", plan),
        begun_with(config, [store], scratch / f"null-gpu-{name}", DistContext(GPU, 0, gpus)) as found,
    ):
        yield found


def _late_graphs(run, batches, steps):
    run.state.step(batches, RATE)
    first = counters["stats"]["unique_graphs"]
    for look in (run.state.validate, run.state.preview):
        look(plan_steps(run.corpus, run.record.config, run.tokenizer, held_out=True))
    for _ in range(steps):
        run.state.step(batches, RATE)
    return counters["stats"]["unique_graphs"] - first


def _profile_step(name, run, batches):
    """On one micro-batch, so that the loader's threads are idle."""
    micro = next(batches)
    return profile(f"A step of {name}", lambda: run.state.step(iter([micro] * run.loader.passes), RATE))


def _chosen(run):
    return f"{run.loader.passes} x {run.loader.width} lanes, recompute={run.state.recompute}"


def _model_note(step):
    return f"a model of an H100: device {step.device_seconds:.2f} s, host {step.host_seconds:.2f} s"
