"""What a CPU can show about the path that GPUs take."""

import ast
import math
import re
from collections import Counter

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from evoscene_trainer.monitoring.flops import FlopCounter
from evoscene_trainer.training.parallelize import speed_up
from testkit.full_size import blank_batch, full_size
from testkit.training import LOSSES, begun, run, tiny, wake


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.seen[operation] += 1
        return operation(*arguments, **(options or {}))


def waits_for_the_device(operation):
    # Indexing is tagged for the sake of boolean masks; ours is by integers.
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return bool(tags & set(operation.tags)) and operation != torch.ops.aten.index.Tensor


def test_neither_the_step_nor_the_sampler_reads_a_value_back_and_all_attention_is_fused(mixed, tmp_path):
    with begun(mixed, tmp_path / "run", {"runtime.precision": "bf16"}) as (trainer, batches):
        micro = next(batches)
        with Operations() as operations, sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            trainer.state.step(iter([micro]), 1e-3)
            trainer.state.model.replay(micro.batch, torch.zeros(4, 4, 64))
    assert not list(filter(waits_for_the_device, operations.seen))
    assert torch.ops.aten._fused_adamw_.default in operations.seen


def test_blocks_compile_whole_and_later_steps_reuse_their_graphs(store, tmp_path):
    graphs = []
    with begun([store], tmp_path / "run") as (trainer, batches):
        model, batch = wake(trainer.state.model), next(batches).batch
        expected = model(batch, torch.zeros(4, 4, 64)).losses
        speed_up(model, recompute=True, compile=True)
        with torch.compiler.set_stance(force_backend=lambda graph, _: (graphs.append(graph), graph.forward)[1]):
            assert_close(model(batch, torch.zeros(4, 4, 64)).losses, expected)
            compiled = len(graphs)
            for _ in range(3):
                trainer.state.step(batches, 1e-3)
    torch.compiler.reset()
    assert 7 <= compiled == len(graphs) <= 11


def test_bf16_stays_close_to_fp32(mixed, tmp_path):
    exact, rounded = (run(mixed, tmp_path / kind, 2, {"runtime.precision": kind})[-1] for kind in ("fp32", "bf16"))
    assert rounded["loss"] != exact["loss"]
    assert [rounded[key] for key in LOSSES] == pytest.approx([exact[key] for key in LOSSES], rel=0.01)


def test_the_optimiser_is_torchs_adamw_with_clipping(store, tmp_path):
    settings = {"optimizer.weight_decay": 0.1, "optimizer.clip": 0.5}
    with begun([store], tmp_path / "run", settings) as (trainer, _):
        weights = [weight for weight in trainer.state.model.parameters() if weight.requires_grad]
        copies = [weight.detach().clone().requires_grad_() for weight in weights]
        reference = torch.optim.AdamW(copies, 0.01, tiny().optimizer.betas, weight_decay=0.1)
        torch.manual_seed(0)
        for scale in (1, 1e-4, 1):
            for weight, copy in zip(weights, copies, strict=True):
                weight.grad = scale * torch.randn_like(weight)
                copy.grad = weight.grad.clone()
            norm = trainer.state.optimizer.step(0.01, torch.tensor(True))
            assert_close(norm, torch.nn.utils.clip_grad_norm_(copies, 0.5))
            reference.step()
    assert_close(weights, copies)


def test_the_flop_count_is_that_of_upstreams_model():
    """6,690 and 7,500 GFLOP were counted on LingBot-VLA's own code."""
    counter = FlopCounter(full_size("lingbot-vla")[0])
    assert [counter.per_chunk(words) for words in (24, 72)] == pytest.approx([6690e9, 7500e9], rel=0.02)


def test_a_sampled_chunk_takes_no_more_flops_than_its_tokens_need():
    """3,392 GFLOP were counted on LingBot-VLA's own layers, given this model's numbers of tokens."""
    network = full_size("paper", {"runtime.precision": "fp32"})[0].policy.to("meta")
    with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counted:
        batch = blank_batch(network.arch, chunks=1, words=24)
        prefix = network.observe(batch.images, batch.input_ids, batch.present)
        _, context = network.correct(prefix, batch.noise.scene[:, 0], batch.is_chain_start)
        network.sample(context, batch.state, batch.noise, batch.action_mask)
    print(f"{counted.get_total_flops() / 1e9:.0f} GFLOP")
    assert counted.get_total_flops() == pytest.approx(3392e9, rel=0.005)


@pytest.mark.slow
def test_the_compiled_loss_makes_no_float32_copy_of_its_targets():
    small = {"backbone.width": 64, "heads.decoder_width": 32, "heads.decoder_layers": 1}
    model = full_size("paper", small)[0]
    for weight in model.decoder.to_empty(device="cpu").parameters():
        torch.nn.init.normal_(weight)
    [targets] = blank_batch(model.arch, chunks=2, words=16, group=2).targets
    speed_up(model, recompute=False, compile=True)

    def forward_and_backward():
        with torch.autocast("cpu", torch.bfloat16):
            errors = model.scene_losses(torch.randn(2, 4, 16, 64, requires_grad=True), targets)
        errors.sum().backward()

    code = "".join(run_and_get_code(forward_and_backward)[1])
    buffers = re.findall(r"empty_strided_cpu\((\([\d, ]*\)), \([\d, ]*\), torch\.(\w+)\)", code)
    one_frame = 3 * 256 * 2048
    assert {dtype for shape, dtype in buffers if math.prod(ast.literal_eval(shape)) >= one_frame} == {"bfloat16"}


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["paper", "large", "lora"])
def test_the_full_size_model_runs_on_the_meta_device_with_the_flops_that_are_reported(preset):
    model = full_size(preset, {"runtime.precision": "fp32"})[0].to("meta")
    with torch.device("meta"), FlopCounterMode(display=False) as counted:
        model(blank_batch(model.arch, chunks=4, words=32), torch.zeros(1, 16, 2048)).losses.sum().backward()
    assert counted.get_total_flops() / 4 == pytest.approx(FlopCounter(model).per_chunk(32), rel=0.05)
