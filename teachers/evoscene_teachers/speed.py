"""How a built-in teacher is run: its precision, and whether its repeated parts are compiled."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from evoscene_schemas.devices import has_bf16
from evoscene_teachers._torch_compat import mark_first_axis_dynamic

# Compiled graphs are counted per function, and one block function serves every network in the process.
GRAPH_LIMIT = 64
# The advice that ends an error about the compiler.
WITHOUT_COMPILER = "pass --no-compile (`speed=Speed.best_for(device, compile=False)` in Python)"


@dataclass(frozen=True, kw_only=True)
class Speed:
    """Chooses a built-in teacher's precision and compiler.

    The default is exact float32, uncompiled. Every setting runs on any device.
    """

    # 16-bit matrix products, as upstream runs them. The residual stream stays float32.
    half_precision: bool = False
    compiler: str | Callable[..., Any] | None = None  # A backend of `torch.compile`.

    @classmethod
    def best_for(cls, device: torch.device, compile: bool = True) -> Self:
        """Returns the fastest settings for a GPU, and the exact default for any other device."""
        if device.type != "cuda":
            return cls()
        return cls(half_precision=has_bf16(device), compiler="inductor" if compile else None)

    def dtype(self, half: torch.dtype) -> torch.dtype:
        """Returns the type for matrix products: `half` in half precision, and otherwise float32."""
        return half if self.half_precision else torch.float32

    def compile(self, network: nn.Module, *classes: type[nn.Module]) -> None:
        """Compiles, one by one, the network's submodules that are of these classes.

        Submodules of one shape share a graph, which keeps start-up short.
        """
        if self.compiler is None:
            return
        for module in network.modules():
            if isinstance(module, classes):
                module.forward = _compile_for_any_batch_size(module.forward, self.compiler)


def _compile_for_any_batch_size(forward: Callable[..., Any], backend: str | Callable[..., Any]) -> Callable[..., Any]:
    """Leaves only the arguments' first axis open, so a shard's last, smaller batch reuses the graph."""
    compiled = torch.compile(  # type: ignore[call-overload]  # The overloads leave out `recompile_limit`.
        forward, backend=backend, fullgraph=True, dynamic=False, recompile_limit=GRAPH_LIMIT
    )

    def call(*arguments: Any, **options: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, Tensor):
                mark_first_axis_dynamic(argument)
        return compiled(*arguments, **options)

    return call
