"""Chooses the micro-batch's width and what is recomputed, from a model of the memory that a step needs.

Neither choice changes what is learned. The model is held to PyTorch's own allocator in tests/null_gpu/test_memory.py.
"""

import math
from itertools import product
from typing import NamedTuple

import torch
from torch import nn

from evoscene_trainer.config.schema import Config, Recompute
from evoscene_trainer.distributed import DistContext
from evoscene_trainer.policy.architecture import MERGE
from evoscene_trainer.runs.record import RunRecord
from evoscene_trainer.training.model import build_on_meta

CPU_LANES = 2
SLACK = 1.1  # What the allocator reserves beyond the activations that it hands out.
HEADS_BYTES = 1.0e9  # The feature losses, which take their targets in groups of a fixed size.
NCCL_SHARE = 0.04  # Assumed, of a card. Its buffers come after the free memory is read, and grow with the links.


def fit_to_device(record: RunRecord, prompt_length: int, ranks: DistContext) -> Config:
    """Returns the run's config, with `batch.micro_lanes` and `runtime.recompute` filled in where they are None."""
    config = record.config
    lanes = config.batch.micro_lanes
    recompute = config.runtime.recompute
    if ranks.device.type == "cpu":  # Its time goes on arithmetic, so a wider pass would gain little.
        lanes = lanes or CPU_LANES
        recompute = bool(config.lora.rank) if recompute is None else recompute
    elif lanes is None or recompute is None:
        room = min(ranks.all_gather_object(_free_bytes(ranks)))  # All ranks must run the same passes.
        lanes, recompute = choose(StepMemory(record, prompt_length, ranks.world_size), room)
    batch = config.batch.replace(micro_lanes=lanes)
    runtime = config.runtime.replace(recompute=recompute)
    return config.replace(batch=batch, runtime=runtime)


def choose(memory: "StepMemory", room: float) -> tuple[int, Recompute]:
    """Chooses the fewest passes that fit, and then the least recomputation. If nothing fits, it takes the smallest.

    A pass launches as many kernels, and reduces as many gradients, however narrow it is. Recomputing every block comes
    last for the same reason: it nearly doubles the launches.
    """
    batch = memory.config.batch
    lanes_per_gpu = math.ceil(batch.lanes / memory.gpus)
    if batch.micro_lanes:
        widths = [min(batch.micro_lanes, lanes_per_gpu)]
    else:
        widths = [math.ceil(lanes_per_gpu / passes) for passes in range(1, lanes_per_gpu + 1)]
    wanted = memory.config.runtime.recompute
    tiers: list[list[Recompute]] = [[False, "vision", "batched"], [True]] if wanted is None else [[wanted]]
    for tier in tiers:
        for width, recompute in product(widths, tier):
            if memory.needed(width, recompute) <= room:
                return width, recompute
    return widths[-1], tiers[-1][-1]


class _Stack(NamedTuple):
    """Equal blocks that a micro-batch goes through."""

    blocks: nn.ModuleList
    tokens: int  # Of one chunk.
    width: int
    mlp: int
    passes: int  # In a micro-batch.
    recomputed_by: tuple[Recompute, ...]


class StepMemory:
    """Estimates the memory that a step needs on one GPU."""

    def __init__(self, record: RunRecord, prompt_length: int, gpus: int) -> None:
        self.config = record.config
        self.gpus = gpus
        self._model = build_on_meta(record)
        self._value_bytes = 2 if record.config.runtime.precision == "bf16" else 4
        policy = self._model.policy
        arch = record.policy.architecture
        backbone = arch.backbone
        unroll = record.config.batch.unroll if arch.recurrent else 1
        patches = arch.views * arch.tokens_per_view * MERGE**2
        prefix = arch.prefix_tokens(prompt_length)
        batched: tuple[Recompute, ...] = ("batched", True)
        self._stacks = [
            _Stack(policy.vision.blocks, patches, backbone.vision_width, backbone.vision_mlp, 1, ("vision", *batched)),
            _Stack(policy.layers, prefix, backbone.width, backbone.mlp, 1, batched),
            # The expert and the predictor carry fp32 between their layers, and the expert's heads are the VLM's. So
            # both count as wider than they are.
            _Stack(policy.expert.layers, arch.suffix_tokens, backbone.width, backbone.expert_mlp, 1, batched),
        ]
        if arch.slots:
            predicted = arch.suffix_tokens + arch.slots
            doubled = 2 * backbone.width
            self._stacks += [
                _Stack(policy.layers, arch.slots, backbone.width, backbone.mlp, unroll, (True,)),
                _Stack(self._model.predictor.layers, predicted, doubled, doubled, unroll, (True,)),
            ]
        self._cached_values = 2 * backbone.layers * backbone.kv_heads * backbone.head_size * (prefix + arch.slots)

    def needed(self, lanes: int, recompute: Recompute) -> float:
        """Returns the bytes at the peak of a step."""
        return self._weights(recompute) + SLACK * self._activations(lanes, recompute) + HEADS_BYTES

    def _weights(self, recompute: Recompute) -> float:
        """With their gradients, the optimiser's state and every copy."""
        size = self._value_bytes
        trained = _trained(self._model)
        frozen = sum(weight.numel() for weight in self._model.parameters()) - trained
        total = 16 * trained / self.gpus + size * frozen  # An fp32 master, its gradient and two moments.
        vlm = _trained(self._model.policy.layers)
        waiting = vlm if self._model.arch.slots else 0  # The gradients from the prior's passes wait for the prefix's.
        if self.gpus > 1:
            root = trained - vlm - _trained(self._model.policy.vision.blocks)
            gathered = size * trained
            # The root's gradients are reduced at once, through two fp32 buffers.
            return total + gathered + size * (waiting + root) + 8 * root
        kept = (stack for stack in self._stacks if recompute not in stack.recomputed_by)
        casts = sum(stack.passes * size * _trained(stack.blocks) for stack in kept) if size < 4 else 0
        return total + 4 * waiting + casts

    def _activations(self, lanes: int, recompute: Recompute) -> float:
        """What the backward pass is left by the forward one, and what it needs for the largest block."""
        per_mlp, per_width = (2, 7) if self.config.runtime.compile else (4, 16)
        saved = 3 * self._cached_values
        working = 0
        for stack in self._stacks:
            block = stack.tokens * (per_mlp * stack.mlp + per_width * stack.width)
            block_input = stack.tokens * stack.width
            saved += len(stack.blocks) * (block_input if recompute in stack.recomputed_by else block)
            working = max(working, 2 * block)
        return lanes * self.config.batch.unroll * self._value_bytes * (saved + working)


def _trained(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight.requires_grad)


def _free_bytes(ranks: DistContext) -> float:
    free, total = torch.cuda.mem_get_info(ranks.device)
    return free + torch.cuda.memory_reserved(ranks.device) - (NCCL_SHARE * total if ranks.world_size > 1 else 0)
