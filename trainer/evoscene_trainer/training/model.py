"""Builds the model with no memory behind it, shards it, and only then fills each rank's rows."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from tokenizers import Tokenizer
from torch import Tensor, nn

from evoscene_trainer.distributed import DistContext
from evoscene_trainer.objective.objective import Objective
from evoscene_trainer.runs.checkpoint import read_rows
from evoscene_trainer.runs.choosing import chosen_checkpoint
from evoscene_trainer.runs.record import RunRecord
from evoscene_trainer.training.parallelize import local_shards, shard
from evoscene_trainer.weights.lora import add_adapters
from evoscene_trainer.weights.origin import Origin
from evoscene_trainer.weights.pretrained import Match

# Each starts as zeros, so that it at first adds nothing to a pretrained path, a mean or the scene now.
ZERO_AT_FIRST = (
    ".bias",
    ".gamma.weight",
    ".beta.weight",
    ".lora_B.default.weight",
    ".view_offset",
    ".to_deviations.weight",
    ".scene_out_proj.weight",
    ".scene_now_proj.weight",
    ".to_expert.weight",
)
# The deviation of learned tokens in a model that starts from nothing. Larger ones drown what it sees.
TOKEN_SCALE = 0.2


class Trained(NamedTuple):
    """A model with the weights of one checkpoint."""

    model: Objective
    record: RunRecord
    tokenizer: Tokenizer
    step: int


def build_on_meta(record: RunRecord) -> Objective:
    """Builds the model on the meta device, where it has shapes and takes no memory."""
    config = record.config
    with torch.device("meta"):
        model = Objective(record.policy.architecture, config, record.teachers, standardised=record.recipe > 1)
    if config.lora.rank:
        add_adapters(model, config)
    return model


def build(record: RunRecord, ranks: DistContext) -> Objective:
    """Builds this rank's part of the model on its device. The weights have no values yet."""
    model = build_on_meta(record)
    if ranks.world_size > 1:
        dtype = torch.bfloat16 if record.config.runtime.precision == "bf16" else torch.float32
        shard(model, ranks, dtype)
    buffers = dict(model.named_buffers())
    model.to_empty(device=ranks.device)
    for name, values in buffers.items():
        model.get_buffer(name).copy_(values)
    return model


def named_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the weights by name. A weight keeps its name when LoRA wraps its layer."""
    return {name.replace(".base_layer.", "."): weight for name, weight in model.named_parameters()}


def initialise(model: Objective, origin: Origin | None, seed: int, ranks: DistContext) -> Match:
    """Fills this rank's rows from `origin`, and gives seeded values to the weights that it lacks."""
    weights = named_weights(model)
    shapes = {name: weight.shape for name, weight in weights.items()}
    match = origin.match(shapes) if origin else Match(loaded={}, skipped=[], new=list(weights))
    token_scale = 1 if origin else TOKEN_SCALE
    for name, (values, first_row, _) in local_shards(weights, ranks).items():
        if origin and name in match.loaded:
            origin.read(match.loaded[name], values, first_row)
        else:
            scale = 1 if name.endswith("weight") else token_scale
            whole = _initial_value(name, shapes[name], seed)
            values.copy_(scale * whole[first_row : first_row + len(values)])
    return match


def load_trained(path: Path, step: str | None = None) -> Trained:
    """Loads a checkpoint in fp32 on the CPU. By default it takes a run's newest."""
    ranks = DistContext(torch.device("cpu"))
    with chosen_checkpoint(path, step, ranks) as (folder, record, manifest):
        runtime = record.config.runtime.replace(precision="fp32")
        config = record.config.replace(runtime=runtime)
        model = build(record.replace(config=config), ranks)
        read_rows(folder, manifest, local_shards(named_weights(model), ranks))
    return Trained(model.requires_grad_(False), record, folder.read_tokenizer(record), manifest.step)


def _initial_value(name: str, shape: torch.Size, seed: int) -> Tensor:
    """Depends on the name and the seed alone, so it is the same for any ranks and whatever else the model has."""
    if name.endswith(ZERO_AT_FIRST):
        return torch.zeros(shape)
    if name.endswith(".weight") and len(shape) == 1:
        return torch.ones(shape)
    generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(f"{seed}/{name}".encode()))
    values = torch.randn(shape, generator=generator)
    is_embedding = not name.endswith("weight") or ".embed_tokens." in name
    if is_embedding:
        return values
    # The variance of PyTorch's default. At the expert's width that is Qwen's 0.02.
    return values / math.sqrt(3 * math.prod(shape[1:]))
