"""Opens a policy from an exported folder, the Hub or a run."""

import os
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from evoscene_schemas.devices import check_compiler, choose_device, has_bf16
from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.policy.inference import WITHOUT_COMPILER, Engine, FusedEngine, GraphEngine, out_of_memory
from evoscene_trainer.policy.network import PolicyNetwork
from evoscene_trainer.policy.policy import Policy
from evoscene_trainer.policy.prompt import parse_tokenizer
from evoscene_trainer.policy.spec import PolicySpec
from evoscene_trainer.runs.export_format import FILES, TOKENIZER, WEIGHTS, Training, misfit, read_export
from evoscene_trainer.runs.fetching import fetch
from evoscene_trainer.runs.history import is_run_or_checkpoint
from evoscene_trainer.training.model import Trained, load_trained
from evoscene_trainer.weights.lora import merge_adapters

Where = str | os.PathLike[str]


class Opened(NamedTuple):
    policy: Policy
    training: Training
    run: Trained | None  # With the training-only heads, which an export lacks.


def open_policy(where: Where, device: str | None = None, compile: bool = True) -> Policy:
    """`where` is an exported folder, a run, one of its checkpoints, or OWNER/NAME[@REVISION] on the Hub.

    It takes the GPU, if there is one. `compile` matters only there.
    """
    return open_with_origin(where, device, compile).policy


def open_with_origin(where: Where, device: str | None, compile: bool, step: str | None = None) -> Opened:
    target, folder = choose_device(device), _locate(where)
    if step and not is_run_or_checkpoint(folder):
        raise EvoSceneError(f"{where} is not a run, so it has no steps to choose from. Leave out --step.")
    if compile and target.type == "cuda":
        check_compiler(target, WITHOUT_COMPILER)
    try:
        if is_run_or_checkpoint(folder):
            run = _read_run_onto(folder, step, target)
            network, spec, tokenizer = run.model.policy, run.record.policy, run.tokenizer
            training = Training.of(run.record)
        else:
            run, (network, spec, training) = None, _read_export(folder, target)
            tokenizer = parse_tokenizer((folder / TOKENIZER).read_text(encoding="utf-8"))
        engine = prepare_engine(network, _runs_in_half(training, target), compile)
    except torch.OutOfMemoryError:
        raise out_of_memory(target) from None
    return Opened(Policy(engine, spec, tokenizer), training, run)


def prepare_engine(network: PolicyNetwork, half_precision: bool, compile: bool) -> Engine:
    """For a network without adapters. After this, it serves only for inference."""
    if half_precision:
        cast_to_bf16(network)
    if network.norm.weight.is_cuda:
        return GraphEngine(network, half_precision, compile)
    return FusedEngine(network, half_precision)


def read_run(path: Path, step: str | None = None) -> Trained:
    """On the CPU, with LoRA's adapters merged."""
    run = load_trained(path, step)
    merge_adapters(run.model.policy)
    return run


def _read_run_onto(path: Path, step: str | None, device: torch.device) -> Trained:
    run = read_run(path, step)
    if _runs_in_half(Training.of(run.record), device):
        cast_to_bf16(run.model.policy)  # First, since the fp32 weights would take twice the GPU's memory.
    run.model.to(device)
    return run


def _runs_in_half(training: Training, device: torch.device) -> bool:
    return training.precision == "bf16" and has_bf16(device)


def cast_to_bf16(network: PolicyNetwork) -> None:
    """Casts once the weights that autocast would cast at every call. Norms and `PreciseLinear` stay in fp32."""
    for layer in network.modules():
        if type(layer) is nn.Linear:
            layer.bfloat16()


def _read_export(folder: Path, device: torch.device) -> tuple[PolicyNetwork, PolicySpec, Training]:
    exported, spec = read_export(folder)
    try:
        with torch.device("meta"):
            network = PolicyNetwork(spec.architecture)
        if _runs_in_half(exported.training, device):
            cast_to_bf16(network)
        dtypes = {name: weight.dtype for name, weight in network.named_parameters()}
        # Copies, since a mapped file that is replaced under a running server would change the policy.
        weights = {k: v.to(device, dtypes.get(k), copy=True) for k, v in load_file(folder / WEIGHTS).items()}
        network.load_state_dict(weights, assign=True)
    except torch.OutOfMemoryError:  # A RuntimeError too, and no fault of the files.
        raise
    except (ValueError, RuntimeError, SafetensorError) as error:
        raise misfit(folder, error) from None
    return network.requires_grad_(False).to(device), spec, exported.training


def _locate(where: Where) -> Path:
    text = where if isinstance(where, str) else str(Path(where).expanduser().absolute())  # A Path is never a Hub id.
    return fetch(text, FILES, "Give the OUT of `evoscene-policy export`, or OWNER/NAME on the Hub")
