"""Compiles a model block by block, so that one compiled graph serves all equal blocks."""

from collections.abc import Callable

import torch
from torch import nn

from evoscene_trainer.policy.layers import DecoderLayer
from evoscene_trainer.policy.vision import VisionBlock

# `DecoderLayer.forward` needs separate graphs for the prefix, the prior, the expert and the
# predictor, of every model in a process.
GRAPH_LIMIT = 128


def compiled(function: Callable) -> Callable:
    """Compiles a function into one graph for each set of input shapes."""
    # PyTorch's type hints leave out `recompile_limit`.
    return torch.compile(function, fullgraph=True, dynamic=False, recompile_limit=GRAPH_LIMIT)  # type: ignore[call-overload]


def wrap_blocks(model: nn.Module, wrapper: Callable[[Callable], Callable]) -> None:
    """Passes the `forward` of each transformer block in `model` through `wrapper`.

    A block's hooks, such as FSDP's, stay outside the wrapper.
    """
    for block in model.modules():
        if isinstance(block, DecoderLayer | VisionBlock):
            block.forward = wrapper(block.forward)  # type: ignore[method-assign]
