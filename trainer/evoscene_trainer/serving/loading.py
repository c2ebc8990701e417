"""Opens a policy from an exported folder, the Hub or a run."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.assembly import Trained, load_trained
from evoscene_trainer.policy.agent import Policy
from evoscene_trainer.policy.engine import Engine, GraphEngine
from evoscene_trainer.policy.layers import Branching
from evoscene_trainer.policy.network import PolicyNetwork
from evoscene_trainer.policy.prompt import parse_tokenizer
from evoscene_trainer.policy.spec import PolicySpec
from evoscene_trainer.run import RECORD, RunFolder
from evoscene_trainer.sealed import file_checksum, read_sealed
from evoscene_trainer.serving.format import (
    CHECKED,
    CONFIG,
    FILES,
    STATISTICS,
    TOKENIZER,
    WEIGHTS,
    Exported,
    Statistics,
    Training,
)

REMEDY = "Export or download the policy again."
Where = str | os.PathLike[str]


class Opened(NamedTuple):
    policy: Policy
    training: Training
    run: Trained | None  # With the training-only heads, which an export lacks.


def open_policy(where: Where, device: str | None = None, compile: bool = True) -> Policy:
    """`where` is an exported folder, a run, or OWNER/NAME[@REVISION] on the Hub.

    It takes the GPU, if there is one. `compile` matters only there.
    """
    return open_with_origin(where, device, compile).policy


def open_with_origin(where: Where, device: str | None, compile: bool) -> Opened:
    target, folder = _device(device), _locate(where)
    if (folder / RECORD).exists():
        run = read_run(folder, target)
        network, spec, tokenizer, training = run.model.policy, run.record.policy, run.tokenizer, Training.of(run.record)
    else:
        run, (network, spec, training) = None, _read_export(folder, target)
        tokenizer = parse_tokenizer((folder / TOKENIZER).read_text(encoding="utf-8"))
    engine = prepare_engine(network, _runs_in_half(training, target), compile)
    return Opened(Policy(engine, spec, tokenizer), training, run)


def prepare_engine(network: PolicyNetwork, half_precision: bool, compile: bool) -> Engine:
    """After this, the network serves only for inference."""
    merge_adapters(network)
    if half_precision:
        halve(network)
    for layer in network.modules():
        if isinstance(layer, Branching):
            layer.join()
    if network.norm.weight.is_cuda:
        return GraphEngine(network, half_precision, compile)
    return Engine(network, half_precision)


def read_run(path: Path, device: torch.device | str = "cpu") -> Trained:
    folder = RunFolder(path)
    if not (folder.path / RECORD).exists():
        raise EvoSceneError(f"{path} is not a run: it has no {RECORD}. Give the --out of `evoscene-train`.")
    if not folder.saved_steps():
        raise EvoSceneError(f"{path} has no checkpoint yet. Let `evoscene-train` reach its first.")
    return load_trained(folder, device)


def merge_adapters(network: PolicyNetwork) -> None:
    """Adds LoRA's adapters into their layers, in place."""
    for layer in network.modules():
        if merge := getattr(layer, "merge", None):
            merge()


def _runs_in_half(training: Training, device: torch.device) -> bool:
    return training.precision == "bf16" and device.type == "cuda"


def halve(network: PolicyNetwork) -> None:
    """Casts once the weights that autocast would cast at every call. Norms and `PreciseLinear` stay in fp32."""
    for layer in network.modules():
        if type(layer) is nn.Linear:
            layer.bfloat16()


def _read_export(folder: Path, device: torch.device) -> tuple[PolicyNetwork, PolicySpec, Training]:
    if not (folder / CONFIG).is_file():
        raise EvoSceneError(f"{folder} is neither a policy nor a run. Give the OUT of `evoscene-policy export`.")
    exported = read_sealed(folder / CONFIG, Exported, REMEDY)
    for name in CHECKED:
        if not (folder / name).is_file() or file_checksum(folder / name) != exported.checksums.get(name):
            raise EvoSceneError(f"{folder / name} is missing or damaged. {REMEDY}")
    try:
        statistics = Statistics.model_validate_json((folder / STATISTICS).read_bytes())
        spec = PolicySpec.model_validate(exported.policy | dict(statistics))
        with torch.device("meta"):
            network = PolicyNetwork(spec.architecture)
        if _runs_in_half(exported.training, device):
            halve(network)
        dtypes = {name: weight.dtype for name, weight in network.named_parameters()}
        # Copies, since a mapped file that is replaced under a running server would change the policy.
        weights = {k: v.to(device, dtypes.get(k), copy=True) for k, v in load_file(folder / WEIGHTS).items()}
        network.load_state_dict(weights, assign=True)
    except (ValueError, RuntimeError, SafetensorError) as error:
        raise EvoSceneError(f"The files of {folder} do not fit together ({error}). {REMEDY}") from None
    return network.requires_grad_(False).to(device), spec, exported.training


def _locate(where: Where) -> Path:
    if (path := Path(where).expanduser()).exists():
        return path
    remedy = "Give the OUT of `evoscene-policy export`, or OWNER/NAME on the Hub"
    if not isinstance(where, str) or not (named := re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?", where)):
        raise EvoSceneError(f"There is no folder {where}. {remedy}.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import httpx

    try:
        return Path(snapshot_download(named[1], revision=named[2], allow_patterns=list(FILES)))
    except (httpx.HTTPError, OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise EvoSceneError(
            f"There is no folder {where}, and the Hub gave no such model ({cause}). {remedy}; a private one needs "
            "`hf auth login`."
        ) from None


def _device(name: str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:  # A build without CUDA asserts.
        raise EvoSceneError(f"The device {name} cannot be used ({error}). Give another, such as cpu.") from None
