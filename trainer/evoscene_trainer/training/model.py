"""Builds the model with no memory behind it, shards it, and only then fills each rank's rows."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from tokenizers import Tokenizer
from torch import Tensor, nn

from evoscene_trainer.config.schema import Recompute
from evoscene_trainer.distributed import DistContext
from evoscene_trainer.objective.objective import Objective, recomputed
from evoscene_trainer.policy.compiling import compiled, wrap_blocks
from evoscene_trainer.policy.layers import AttentionInputs, KeysValues
from evoscene_trainer.runs.checkpoint import TensorShard, read_rows
from evoscene_trainer.runs.folder import RunRecord
from evoscene_trainer.runs.history import chosen_checkpoint
from evoscene_trainer.weights.lora import add_adapters, speed_up_adapters
from evoscene_trainer.weights.origin import Origin
from evoscene_trainer.weights.pretrained import Match

# Each starts as zeros so that what it adds to a pretrained path is at first nothing.
ZERO_AT_FIRST = (".bias", ".gamma.weight", ".beta.weight", ".lora_B.default.weight", ".view_offset")


def build_on_meta(record: RunRecord) -> Objective:
    """On the meta device."""
    config = record.config
    with torch.device("meta"):
        model = Objective(record.policy.architecture, config, record.teachers)
    if config.lora.rank:
        add_adapters(model, config)
    return model


def build(record: RunRecord, ranks: DistContext) -> Objective:
    """On its device, with weights that have no values yet."""
    model, runtime = build_on_meta(record), record.config.runtime
    if ranks.world_size > 1:
        _shard(model, ranks, torch.bfloat16 if runtime.precision == "bf16" else torch.float32)
    tables = dict(model.named_buffers())
    model.to_empty(device=ranks.device)
    for name, table in tables.items():
        model.get_buffer(name).copy_(table)
    return model


def speed_up(model: Objective, recompute: Recompute, compile: bool) -> None:
    """For training."""
    speed_up_adapters(model)
    if compile:
        wrap_blocks(model, compiled)
        model.scene_errors = compiled(model.scene_errors)  # type: ignore[method-assign]
        model.depth_errors = compiled(model.depth_errors)  # type: ignore[method-assign]
    policy = model.policy
    if recompute is True:
        wrap_blocks(model, _always_recomputed)
    elif recompute:
        wrap_blocks(policy.vision, _always_recomputed)
    if recompute == "batched":
        wrap_blocks(policy.layers, _recomputed_but_for_the_prior)
        wrap_blocks(policy.expert, _always_recomputed)


def _always_recomputed(forward: Callable) -> Callable:
    return partial(recomputed, forward)


def _recomputed_but_for_the_prior(forward: Callable) -> Callable:
    """The prior's pass keeps its activations: they are small, and its time goes on launching kernels."""

    def call(x: Tensor, pattern: AttentionInputs, past: KeysValues | None = None) -> tuple[Tensor, KeysValues]:
        return recomputed(forward, x, pattern) if past is None else forward(x, pattern, past)

    return call


def keep_gathered(model: Objective, more_to_come: bool) -> None:
    """Under FSDP, a step's micro-batches then share one gathering of the weights. The last must let them go."""
    if set_resharding := getattr(model, "set_reshard_after_backward", None):
        set_resharding(not more_to_come)


def named_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """A weight keeps its name when LoRA wraps its layer."""
    return {name.replace(".base_layer.", "."): weight for name, weight in model.named_parameters()}


def local(tensor: Tensor) -> Tensor:
    """This rank's rows, sharing their memory."""
    with torch.no_grad():
        return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()


def local_rows(weights: dict[str, nn.Parameter], ranks: DistContext) -> dict[str, TensorShard]:
    found = {}
    for name, weight in weights.items():
        share, is_sharded = ranks.local_range(len(weight)), hasattr(weight, "to_local")
        found[name] = (
            TensorShard(local(weight), share.start)
            if is_sharded
            else TensorShard(local(weight), 0, slice(share.start, share.stop))
        )
    return found


def initialise(model: Objective, origin: Origin | None, seed: int, ranks: DistContext, token_scale: float = 1) -> Match:
    weights = named_weights(model)
    shapes = {name: weight.shape for name, weight in weights.items()}
    found = origin.match(shapes) if origin else Match({}, [], list(weights))
    for name, (values, first, _) in local_rows(weights, ranks).items():
        if origin and name in found.loaded:
            origin.read(found.loaded[name], values, first)
        else:
            scale = 1 if name.endswith("weight") else token_scale
            values.copy_(scale * _fresh(name, shapes[name], seed)[first : first + len(values)])
    return found


class Trained(NamedTuple):
    model: Objective
    record: RunRecord
    tokenizer: Tokenizer
    step: int


def load_trained(path: Path, step: str | None = None) -> Trained:
    """A checkpoint, by default a run's newest, in fp32 on the CPU."""
    ranks = DistContext(torch.device("cpu"))
    with chosen_checkpoint(path, step, ranks) as (folder, record, manifest):
        runtime = record.config.runtime.replace(precision="fp32")
        model = build(record.replace(config=record.config.replace(runtime=runtime)), ranks)
        read_rows(folder, manifest, local_rows(named_weights(model), ranks))
    return Trained(model.requires_grad_(False), record, folder.read_tokenizer(record), manifest.step)


def _fresh(name: str, shape: torch.Size, seed: int) -> Tensor:
    """Depends on the name and the seed alone, so it is the same for any ranks and whatever else the model has."""
    if name.endswith(ZERO_AT_FIRST):
        return torch.zeros(shape)
    if name.endswith(".weight") and len(shape) == 1:
        return torch.ones(shape)
    generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(f"{seed}/{name}".encode()))
    is_embedding = not name.endswith("weight") or ".embed_tokens." in name
    # For a matrix, the variance of PyTorch's default. At the expert's width that is Qwen's 0.02.
    return torch.randn(shape, generator=generator) / (1 if is_embedding else math.sqrt(3 * math.prod(shape[1:])))


def _shard(model: Objective, ranks: DistContext, dtype: torch.dtype) -> None:
    """Each VLM block is a unit that stays gathered from its first batched pass until its gradient is complete.

    The expert, the predictor and the heads run several times in a micro-batch, so they belong to the root unit, which
    is also gathered once. Frozen weights stay whole on every rank: gathered, they would take as much memory again.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

    # A layer's keys and values are views. The warning is about changing those in place, which nothing does.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
    mesh = init_device_mesh(ranks.device.type, (ranks.world_size,))
    # Inputs are not cast: the flow's time must stay in fp32.
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    frozen = {weight for weight in model.parameters() if not weight.requires_grad}
    for unit in (*model.policy.vision.blocks, model.policy.embed_tokens, *model.policy.layers, model):
        if any(weight.requires_grad for weight in unit.parameters()):
            fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=False, ignored_params=frozen)
    for method in ("replay", "preview"):
        register_fsdp_forward_method(model, method)
