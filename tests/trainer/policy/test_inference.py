"""The engine that serves on a GPU. Where there is none, a stand-in for CUDA graphs keeps their rules on the CPU."""

from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.policy import inference
from evoscene_trainer.policy._torch_compat import tree_leaves
from evoscene_trainer.policy.inference import Engine, FusedEngine, GraphEngine, Inputs
from evoscene_trainer.policy.policy import Policy
from evoscene_trainer.serving.loading import open_policy
from evoscene_trainer.training.model import load_trained
from testkit.serving import observation
from testkit.stores import random_episode, write_store
from testkit.training import FORMS, KEY_FRAMES, begun, run
from tests.trainer.training.test_gpu_path import Operations, waits_for_the_device

TEXTS = ["go", "stack the bowls " * 6, "stack the bowls " * 2, "go"]  # A token a byte, so the second passes 64.


class Tape(TorchDispatchMode):
    """Like a CUDA graph, a replay runs none of the Python code, and reads and writes the memory of the recording."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert not waits_for_the_device(operation), operation
        assert operation != torch.ops.aten.lift_fresh.default, "a tensor from the host cannot be recorded"
        result = operation(*arguments, **(options or {}))
        if not operation.is_view:
            self.calls.append((operation, arguments, options or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operation, arguments, options, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operation(*arguments, **options)), strict=True):
                old.copy_(new)


@pytest.fixture
def tapes(monkeypatch):
    made = []

    @contextmanager
    def record(tape, **_):
        made.append(tape)
        with tape:
            yield

    stand_ins = {"CUDAGraph": Tape, "graph": record, "Stream": object, "device": nullcontext}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    yield made
    torch.compiler.reset()


def graphed(exported, compile=False):
    plain = open_policy(exported, "cpu")
    return Policy(GraphEngine(plain.engine.network, half_precision=False, compile=compile), plain.spec, plain.tokenizer)


def two_robots(policy):
    """They take turns, so each one's prior must outlast the other's chunk."""
    robots = [policy.twin(seed) for seed in (1, 2)]
    chunks = [
        robot.infer(*observation(10 * number + turn)[:2], text)
        for turn, text in enumerate(TEXTS)
        for number, robot in enumerate(robots)
    ]
    return np.concatenate([[*chunk.actions.flat, *chunk.scene.cpu().flatten()] for chunk in chunks])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model.euler_steps": 1},
        {"backbone.heads": 6, "backbone.kv_heads": 2, "backbone.head_size": 8},
        {"model.slots": 0},
        {"model.recurrent": False, "model.action_head": "clean"},
    ],
)
@pytest.mark.parametrize("form", FORMS)
def test_the_fused_network_gives_the_values_of_the_trained_one(tmp_path, form, settings):
    """On a batch whose samples differ in their cameras and prompts, with no weight left at zero."""
    write_store(tmp_path / "a", [random_episode(14)], key_frames=KEY_FRAMES)
    write_store(tmp_path / "b", [random_episode(14, views=2, instruction="go")], key_frames=KEY_FRAMES)
    with begun([tmp_path / "a", tmp_path / "b"], tmp_path / "run", FORMS[form] | settings) as (trainer, batches):
        network, batch = trainer.state.model.policy.requires_grad_(False), next(batches).batch
        torch.manual_seed(0)
        for weight in network.parameters():
            weight += 0.05 * torch.randn_like(weight)
        assert not batch.present.views.all() and not batch.is_chain_start.all()
        seen = batch.images.movedim(2, -1), batch.input_ids, batch.present, batch.state
        carried = torch.randn(len(batch.state), *network.arch.scene_size)
        inputs = Inputs(*seen, batch.action_mask, batch.is_chain_start, carried, batch.noise)
        expected = Engine(network)(inputs)
        torch.testing.assert_close(FusedEngine(network, half_precision=False)(inputs), expected, atol=2e-5, rtol=0)


def test_replays_give_what_the_plain_engine_gives(policy, exported, tapes):
    assert two_robots(graphed(exported)) == pytest.approx(two_robots(policy), abs=1e-4)
    assert len(tapes) == 2


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("form", "expert_forms"), [("paper", 1), ("ours", 2)])
def test_the_blocks_compile_whole_and_a_long_prompt_does_not_wait_for_the_compiler(
    store, tmp_path, monkeypatch, form, expert_forms, backend
):
    """With queried scenes, the expert runs both with and without their tokens."""
    run([store], tmp_path, 2, FORMS[form])
    policy = open_policy(tmp_path, "cpu")

    def unrecorded(function, example):  # Dynamo stands aside under a tape.
        function(example)
        return torch.compiler.set_stance("eager_on_recompile")(function)

    counter, compile = CompileCounterWithBackend(backend), torch.compile
    monkeypatch.setattr(inference, "CudaGraph", unrecorded)
    monkeypatch.setattr(torch, "compile", lambda *given, **options: compile(*given, backend=counter, **options))
    torch.compiler.reset()
    served, (images, state, _) = graphed(tmp_path, compile=True), observation(0)
    for text in (*TEXTS[:2], TEXTS[1] * 2):
        assert served.twin().act(images, state, text) == pytest.approx(policy.twin().act(images, state, text), abs=1e-4)
        # The vision block and the expert's two ends; and for each of two lengths, the VLM's layer and the expert's.
        assert counter.frame_count == 1 + 2 * expert_forms + 2 * (1 + expert_forms)


def test_a_compiler_that_fails_is_named_with_the_way_round_it(exported, tapes):
    def broken(*_):
        raise RuntimeError("no C compiler")

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=broken), pytest.raises(EvoSceneError, match="--no-compile"):
        graphed(exported, compile=True).act(*observation(0))


def count_matrix_products(policy):
    with Operations() as operations:
        policy.act(*observation(0))
    aten = torch.ops.aten
    return sum(operations.seen[product] for product in (aten.mm.default, aten.addmm.default, aten.bmm.default))


def test_fused_layers_need_fewer_matrix_products(trained):
    model, record, tokenizer, _ = load_trained(trained)
    plain = count_matrix_products(Policy(Engine(model.policy), record.policy, tokenizer))
    fused_engine = FusedEngine(model.policy, half_precision=False)
    assert count_matrix_products(Policy(fused_engine, record.policy, tokenizer)) < plain


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("compile", [False, True])
def test_real_graphs_give_what_the_cpu_gives(policy, exported, compile):
    assert two_robots(open_policy(exported, "cuda", compile)) == pytest.approx(two_robots(policy), abs=2e-3)
