"""Makes the model fit and run fast: FSDP's sharding, recomputation of activations, and compiled blocks."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from evoscene_trainer.config.schema import Recompute
from evoscene_trainer.distributed import DistContext
from evoscene_trainer.objective.objective import Objective, recomputed
from evoscene_trainer.policy.compiling import compiled, wrap_blocks
from evoscene_trainer.policy.layers import AttentionInputs, KeysValues
from evoscene_trainer.runs.checkpoint import TensorShard
from evoscene_trainer.weights.lora import speed_up_adapters

if TYPE_CHECKING:  # FSDP takes a second to import, and a lone rank never needs it.
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.tensor import DTensor


def shard(model: Objective, ranks: DistContext, dtype: torch.dtype) -> None:
    """Cuts the trained weights into a share of rows for each rank, with FSDP.

    Each VLM block is a unit that stays gathered from its first batched pass until its gradient is complete. The
    expert, the predictor and the heads run several times in a micro-batch, so they belong to the root unit, which is
    also gathered once. Frozen weights stay whole on every rank: gathered, they would take as much memory again.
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


def keep_gathered(model: Objective, ranks: DistContext, more_to_come: bool) -> None:
    """Lets a step's micro-batches share one gathering of the weights. The last one must let them go."""
    if ranks.world_size > 1:
        cast("FSDPModule", model).set_reshard_after_backward(not more_to_come)


def is_sharded(weight: Tensor, ranks: DistContext) -> bool:
    """Tells whether `shard` has cut this weight."""
    return ranks.world_size > 1 and weight.requires_grad


def local_part(tensor: Tensor, sharded: bool) -> Tensor:
    """Returns this rank's rows of a weight or a gradient, sharing their memory."""
    with torch.no_grad():
        if sharded:
            tensor = cast("DTensor", tensor).to_local()
        return tensor.detach()


def local_shards(weights: dict[str, nn.Parameter], ranks: DistContext) -> dict[str, TensorShard]:
    """Returns the rows that this rank holds of each weight, and which of them it saves."""
    shards = {}
    for name, weight in weights.items():
        rows = ranks.local_range(len(weight))
        if is_sharded(weight, ranks):
            shards[name] = TensorShard(local_part(weight, sharded=True), rows.start)
        else:
            shards[name] = TensorShard(local_part(weight, sharded=False), 0, saved=slice(rows.start, rows.stop))
    return shards


def speed_up(model: Objective, recompute: Recompute, compile: bool) -> None:
    """Prepares the model for training, with compiled blocks and recomputation as asked."""
    speed_up_adapters(model)
    if compile:
        wrap_blocks(model, compiled)
        model.scene_losses = compiled(model.scene_losses)  # type: ignore[method-assign]
        model.depth_losses = compiled(model.depth_losses)  # type: ignore[method-assign]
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

    def call(x: Tensor, attention: AttentionInputs, past: KeysValues | None = None) -> tuple[Tensor, KeysValues]:
        if past is None:
            return recomputed(forward, x, attention)
        return forward(x, attention, past)

    return call
