"""Opens a policy from an exported folder, the Hub or a run.

An export needs none of the training code, so that code is imported only to read a run.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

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
from evoscene_trainer.runs.calibration_file import read_calibration
from evoscene_trainer.runs.choosing import is_run_or_checkpoint
from evoscene_trainer.runs.export_format import (
    CALIBRATION,
    FILES,
    TOKENIZER,
    WEIGHTS,
    Training,
    check_file,
    misfit,
    read_export,
)
from evoscene_trainer.runs.fetching import fetch

if TYPE_CHECKING:
    from evoscene_trainer.training.model import Trained

Location = str | os.PathLike[str]


class LoadedPolicy(NamedTuple):
    """A policy, and what is known of its training."""

    policy: Policy
    training: Training
    run: "Trained | None"  # The whole model, with its training heads. None for an export.


def open_policy(where: Location, device: str | None = None, compile: bool = True) -> Policy:
    """Loads a policy that is ready to act.

    `where` is an exported folder, a run, one of its checkpoints, or OWNER/NAME[@REVISION] on the Hub.
    Only an export has the calibration that `scene_surprise` needs.
    By default the policy takes the GPU, if there is one. `compile` matters only there.
    """
    return load_policy(where, device, compile).policy


def load_policy(where: Location, device: str | None, compile: bool, step: str | None = None) -> LoadedPolicy:
    """Does what `open_policy` does, and also returns how the policy was trained.

    `step` chooses among the checkpoints of a run.
    """
    torch_device = choose_device(device)
    folder = _locate(where)
    if step and not is_run_or_checkpoint(folder):
        raise EvoSceneError(f"{where} is not a run, so it has no steps to choose from. Leave out --step.")
    if compile and torch_device.type == "cuda":
        check_compiler(torch_device, WITHOUT_COMPILER)
    try:
        if is_run_or_checkpoint(folder):
            return _load_from_run(folder, step, torch_device, compile)
        return _load_from_export(folder, torch_device, compile)
    except torch.OutOfMemoryError:
        raise out_of_memory(torch_device) from None


def prepare_engine(network: PolicyNetwork, half_precision: bool, compile: bool) -> Engine:
    """Makes the fastest engine for the network's device.

    The network must have no adapters, and can afterwards serve only for inference.
    """
    if half_precision:
        cast_to_bf16(network)
    if network.norm.weight.is_cuda:
        return GraphEngine(network, half_precision, compile)
    return FusedEngine(network, half_precision)


def read_run(path: Path, step: str | None = None) -> "Trained":
    """Loads a run's checkpoint onto the CPU, and merges LoRA's adapters into the policy."""
    from evoscene_trainer.training.model import load_trained
    from evoscene_trainer.weights.lora import merge_adapters

    run = load_trained(path, step)
    merge_adapters(run.model.policy)
    return run


def cast_to_bf16(network: PolicyNetwork) -> None:
    """Casts, once, the weights that autocast would cast at every call.

    Norms and `PreciseLinear` layers stay in fp32.
    """
    for layer in network.modules():
        if type(layer) is nn.Linear:
            layer.bfloat16()


def uses_half_precision(training: Training, device: torch.device) -> bool:
    """Says whether a policy runs in bf16 on this device."""
    return training.precision == "bf16" and has_bf16(device)


def _load_from_run(folder: Path, step: str | None, device: torch.device, compile: bool) -> LoadedPolicy:
    run = read_run(folder, step)
    training = Training.of(run.record)
    half_precision = uses_half_precision(training, device)
    if half_precision:
        # Cast before moving, since the fp32 weights would take twice the GPU's memory.
        cast_to_bf16(run.model.policy)
    run.model.to(device)
    engine = prepare_engine(run.model.policy, half_precision, compile)
    policy = Policy(engine, run.record.policy, run.tokenizer, gives_mismatch=training.gives_mismatch)
    return LoadedPolicy(policy, training, run)


def _load_from_export(folder: Path, device: torch.device, compile: bool) -> LoadedPolicy:
    exported, spec = read_export(folder)
    calibration = None
    if exported.calibration:
        check_file(folder / CALIBRATION, exported)
        calibration = read_calibration(folder / CALIBRATION)
    half_precision = uses_half_precision(exported.training, device)
    try:
        with torch.device("meta"):
            network = PolicyNetwork(spec.architecture)
        if half_precision:
            cast_to_bf16(network)
        _load_weights(network, folder / WEIGHTS, device)
    except torch.OutOfMemoryError:  # It is a RuntimeError too, and no fault of the files.
        raise
    except (ValueError, RuntimeError, SafetensorError) as error:
        raise misfit(folder, error) from None
    network.requires_grad_(False).to(device)
    tokenizer = parse_tokenizer((folder / TOKENIZER).read_text(encoding="utf-8"))
    engine = prepare_engine(network, half_precision, compile)
    policy = Policy(engine, spec, tokenizer, calibration=calibration, gives_mismatch=exported.training.gives_mismatch)
    return LoadedPolicy(policy, exported.training, run=None)


def _load_weights(network: PolicyNetwork, path: Path, device: torch.device) -> None:
    """Gives a network on the meta device its weights, in the dtypes that it has."""
    dtypes = {name: weight.dtype for name, weight in network.named_parameters()}
    weights = {}
    for name, stored in load_file(path).items():
        # A copy, since a mapped file that is replaced under a running server would change the policy.
        weights[name] = stored.to(device, dtypes.get(name), copy=True)
    network.load_state_dict(weights, assign=True)


def _locate(where: Location) -> Path:
    """Returns the policy's folder, which for a Hub id is downloaded first."""
    if not isinstance(where, str):
        where = str(Path(where).expanduser().absolute())  # A Path is never a Hub id.
    return fetch(where, (*FILES, CALIBRATION), "Give the OUT of `evoscene-policy export`, or OWNER/NAME on the Hub")
