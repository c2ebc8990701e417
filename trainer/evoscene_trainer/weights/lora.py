"""LoRA: a frozen VLM whose linear layers each gain a thin, trained product."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from evoscene_trainer.config.schema import Config
from evoscene_trainer.objective.objective import Objective
from evoscene_trainer.policy.layers import FusedProjections, product_dtype

TARGETS = r"policy\.(layers\.\d+\.\w+\.\w+_proj|vision\.blocks\.\d+\.\w+\.(qkv|\w*proj))"
ADAPTER = "default"


def add_adapters(model: Objective, config: Config) -> None:
    """Freezes the VLM and adapts its linear layers. The expert and all that is new train in full."""
    import peft  # Imports transformers, which takes seconds.

    policy = model.policy
    frozen = nn.ModuleList([policy.vision, policy.embed_tokens, policy.layers, policy.norm])
    held = {id(weight) for weight in frozen.parameters()}
    statistics = {id(weight) for weight in model.parameters() if not weight.requires_grad}
    adapters = peft.LoraConfig(r=config.lora.rank, lora_alpha=config.lora.alpha, target_modules=TARGETS)
    peft.inject_adapter_in_model(adapters, model, ADAPTER, low_cpu_mem_usage=True)
    for weight in model.parameters():
        weight.requires_grad_(id(weight) not in held and id(weight) not in statistics)
        if id(weight) in held and config.runtime.precision == "bf16":
            weight.data = weight.data.bfloat16()  # A frozen weight needs no fp32 master.


def adapter_names(weight: str) -> tuple[str, str]:
    """Names the two matrices whose product is added to a weight. A bias has none, so its names match nothing."""
    layer = weight.removesuffix(".weight")
    return f"{layer}.lora_A.{ADAPTER}.weight", f"{layer}.lora_B.{ADAPTER}.weight"


def merge_adapters(network: nn.Module) -> None:
    """Adds each adapter into its layer and removes it, which leaves a plain network."""
    for module in list(network.modules()):
        for name, layer in list(module.named_children()):
            if _is_adapted(layer):
                adapted: Any = layer
                adapted.merge()
                setattr(module, name, adapted.base_layer)


def speed_up_adapters(model: Objective) -> None:
    """Makes the adapters launch few kernels in training. They are so thin that launches are all that they cost.

    Each block casts all its adapters together, once for all passes of a micro-batch. Layers that read the same input
    share their adapters' two products.
    """
    for block in (*model.policy.vision.blocks, *model.policy.layers):
        groups = []
        for module in block.modules():
            groups += _group_adapters(module)
        if groups:
            # The prior's pass skips hooks, and so uses what the prefix's pass has left.
            block.register_forward_pre_hook(partial(_cast_adapters, groups))


def _group_adapters(module: nn.Module) -> list[list[Any]]:
    """Sends a module's adapted layers through `_adapted`. Returns them in groups that read the same input."""
    adapted = {name: layer for name, layer in module.named_children() if _is_adapted(layer)}
    groups = []
    if adapted and isinstance(module, FusedProjections) and module.branches:
        groups.append([adapted.pop(name) for name in module.branches])
        module.branch = MethodType(_branch, module)  # type: ignore[method-assign]
    for layer in adapted.values():
        groups.append([layer])
        layer.forward = MethodType(_forward, layer)
    return groups


def _is_adapted(layer: nn.Module) -> bool:
    return hasattr(layer, "lora_A")


def _cast_adapters(groups: Sequence[Sequence[Any]], block: nn.Module, arguments: tuple[Any, ...]) -> None:
    """Gives every layer its `cast_up`, and the first of each group the `cast_down` of them all."""
    layers = list(chain.from_iterable(groups))
    downs = [layer.lora_A[ADAPTER].weight for layer in layers]
    ups = [layer.lora_B[ADAPTER].weight for layer in layers]
    flat = torch.cat([weight.flatten() for weight in (*downs, *ups)]).to(product_dtype(arguments[0]))
    down_sizes = [len(group) * group[0].lora_A[ADAPTER].weight.numel() for group in groups]
    parts = iter(flat.split([*down_sizes, *(weight.numel() for weight in ups)]))
    for group in groups:
        group[0].cast_down = next(parts).view(-1, group[0].in_features)
    for layer in layers:
        layer.cast_up = next(parts).view(layer.out_features, -1)


def _forward(layer: nn.Module, x: Float[Tensor, "*shape inputs"]) -> Float[Tensor, "*shape outputs"]:
    return _adapted([layer], x)[0]


def _branch(module: FusedProjections, x: Float[Tensor, "*shape inputs"]) -> Sequence[Tensor]:
    return _adapted([getattr(module, name) for name in module.branches], x)


def _adapted(group: Sequence[Any], x: Float[Tensor, "*shape inputs"]) -> list[Tensor]:
    up = torch.block_diag(*(layer.cast_up for layer in group)) if len(group) > 1 else group[0].cast_up
    thin = F.linear(x, group[0].cast_down)
    changes = F.linear(thin, up).split([layer.out_features for layer in group], dim=-1)
    outputs = []
    for layer, change in zip(group, changes, strict=True):
        outputs.append(layer.base_layer(x) + change * layer.scaling[ADAPTER])
    return outputs
