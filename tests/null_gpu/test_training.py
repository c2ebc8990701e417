from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from benchmarks.null_gpu import counted
from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.distributed import DistContext
from evoscene_trainer.evaluation.evaluate import evaluate_policy
from evoscene_trainer.runs.folder import RunFolder
from evoscene_trainer.serving import loading
from evoscene_trainer.serving.export import export_run
from evoscene_trainer.training.state import TrainState
from testkit.stores import VIEWS, random_episode, write_store
from testkit.training import KEY_FRAMES, PAPER, begun_with, run, seeded_checkpoint, tiny
from tests.trainer.training.test_gpu_path import Operations

GPU = DistContext(torch.device("cuda", 0))
ON_GPU = {"runtime.device": "cuda", "runtime.precision": "bf16", "data.held_out": 0.4, "data.colour_jitter": 0.1}
VARIANTS = {
    "full": {},
    "paper": PAPER,
    "lora": {"lora.rank": 2, "runtime.recompute": "batched"},
    "no-slots": {"model.slots": 0},
    "fp32-muon": {"runtime.precision": "fp32", "optimizer.muon": True, "model.action_head": "clean"},
}
OBSERVATION = dict.fromkeys(VIEWS, np.zeros((28, 28, 3), np.uint8)), np.zeros(14)


@pytest.mark.parametrize("variant", VARIANTS)
def test_train_resume_evaluate_export_and_serve(store, tmp_path, variant):
    start = seeded_checkpoint(tmp_path / "start") if variant == "lora" else {}
    for steps in (1, 2):
        run([store], tmp_path / "run", steps, ON_GPU | VARIANTS[variant] | start)
    options = {"max_episodes": 1, "trained_too": True, "device": "cuda", "compile": False, "seed": 0}
    evaluate_policy(str(tmp_path / "run"), str(store), tmp_path / "report", **options)
    export_run(tmp_path / "run", tmp_path / "policy")
    policy = loading.open_policy(tmp_path / "policy", compile=False)
    policy.act(*OBSERVATION, "stack")
    for text in ("stack", "a token a byte " * 7):
        with counted() as chunk:
            policy.act(*OBSERVATION, text)
        assert (chunk["replays"], chunk["captured"]) == (1, 0)
        assert chunk["launches"] < 60


def test_a_step_never_waits_for_the_device_and_takes_no_attention_from_cudnn(store, tmp_path):
    torch.backends.cuda.enable_cudnn_sdp(True)
    query = torch.zeros(2, 1, 64, 32, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with Operations() as by_default:
        torch.nn.functional.scaled_dot_product_attention(query, query, query, query.new_zeros(2, 1, 64, 64))
    assert any("cudnn" in str(operation) for operation in by_default.seen)

    with begun_with(tiny(ON_GPU), [store], tmp_path / "run", GPU) as (trainer, batches):
        with Operations() as operations:
            trainer.state.step(batches, 1e-3)
        with counted() as step:
            trainer.state.step(batches, 1e-3)
    assert step["syncs"] == 0
    kinds = {str(operation) for operation in operations.seen if "attention" in str(operation)}
    assert any("efficient" in kind for kind in kinds)
    assert not any("cudnn" in kind for kind in kinds)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_nothing_is_compiled_after_the_first_step(tmp_path, monkeypatch, backend):
    """Not for validation, a longer prompt, or a store with other cameras and another codec that comes up late."""
    episodes = [random_episode(14, seed=seed, instruction="go on " * (1 + 3 * seed)) for seed in range(5)]
    write_store(tmp_path / "a", episodes, key_frames=KEY_FRAMES)
    write_store(tmp_path / "b", [random_episode(14, views=2)], key_frames=KEY_FRAMES, codec="int4")
    settings = ON_GPU | {"runtime.compile": True, "batch.lanes": 1, "validation.every": 6, "data.held_out": 0.2}
    graphs, seen = [], set()

    def step(learner, batches, rate, step=TrainState.step):
        report = step(learner, batches, rate)
        graphs.append(counters["stats"]["unique_graphs"])
        seen.add((report.step.indices.source[0, 0], report.step.token_mask[0, 0].sum()))
        return report

    monkeypatch.setattr(TrainState, "step", step)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    torch.compiler.reset()
    before = counters["stats"]["unique_graphs"]
    run([tmp_path / "a", tmp_path / "b"], tmp_path / "run", 12, settings | {"data.weights": "2,1"})
    assert {source for source, _ in seen} == {0, 1}
    assert len({-(-length // 16) for _, length in seen}) > 1
    assert before < graphs[0] == counters["stats"]["unique_graphs"]


def test_what_is_chosen_for_the_card_is_said_and_not_saved(store, tmp_path, capsys):
    run([store], tmp_path / "run", 1, ON_GPU | {"batch.micro_lanes": None})
    assert (
        "Training on cuda:0 (Null H100, 84 GB), with batch.micro_lanes=4 and runtime.recompute=false"
        in capsys.readouterr().out
    )
    saved = RunFolder(tmp_path / "run").read().config
    assert (saved.batch.micro_lanes, saved.runtime.recompute) == (None, None)


def test_a_card_without_bf16_is_refused_for_training_in_it_and_serves_in_fp32(store, tmp_path, monkeypatch):
    run([store], tmp_path / "run", 1, ON_GPU)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    with pytest.raises(EvoSceneError, match=r"no bf16 arithmetic.*runtime\.precision=fp32"):
        run([store], tmp_path / "run", 2, ON_GPU)
    network = loading.open_policy(tmp_path / "run", compile=False).engine.network
    assert {weight.dtype for weight in network.parameters()} == {torch.float32}


@pytest.fixture(scope="module")
def wide(store, tmp_path_factory):
    """A run and its export, with 100 MB of fp32 matrices in the VLM."""
    root = tmp_path_factory.mktemp("wide")
    run([store], root / "run", 1, ON_GPU | {"backbone.mlp": 2**16})
    export_run(root / "run", root / "policy")
    return root


@pytest.mark.parametrize("name", ["run", "policy"])
def test_a_full_gpu_is_not_called_a_damaged_policy(wide, leave_free, name):
    leave_free(20)
    with pytest.raises(EvoSceneError, match=r"does not fit in the free memory of cuda:0.*Stop other processes"):
        loading.open_policy(wide / name, compile=False)


def test_a_run_is_halved_before_it_reaches_the_gpu(wide, monkeypatch):
    monkeypatch.setattr(loading, "prepare_engine", lambda *_: None)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loading.open_policy(wide / "run", compile=False)
    assert 50e6 < torch.cuda.max_memory_allocated() - before < 60e6
