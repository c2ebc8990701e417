"""How a built-in teacher is run: its precision, and whether its repeated parts are compiled."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from evoscene_schemas.devices import has_bf16

# Compiled graphs are counted per function, and one block function serves every network in the process.
GRAPH_LIMIT = 64
WITHOUT_COMPILER = "pass --no-compile (`speed=Speed.best_for(device, compile=False)` in Python)"


@dataclass(frozen=True, kw_only=True)
class Speed:
    """The default is exact float32, uncompiled. Every setting runs on any device."""

    half_precision: bool = False  # 16-bit matrix products, as upstream runs them; the residual stream stays float32.
    compiler: str | Callable[..., Any] | None = None  # A backend of `torch.compile`.

    @classmethod
    def best_for(cls, device: torch.device, compile: bool = True) -> Self:
        if device.type != "cuda":
            return cls()
        return cls(half_precision=has_bf16(device), compiler="inductor" if compile else None)

    def dtype(self, half: torch.dtype) -> torch.dtype:
        return half if self.half_precision else torch.float32

    def compile(self, network: nn.Module, *kinds: type[nn.Module]) -> None:
        """Compiles each part of these kinds alone. Parts of one shape share a graph, which keeps start-up short."""
        if self.compiler is None:
            return
        for part in network.modules():
            if isinstance(part, kinds):
                part.forward = _for_any_batch_size(part.forward, self.compiler)


def _for_any_batch_size(forward: Callable[..., Any], backend: str | Callable[..., Any]) -> Callable[..., Any]:
    """Only the first axis of the arguments is left open, so a shard's last, smaller batch reuses the graph."""
    compiled = torch.compile(  # type: ignore[call-overload]  # The overloads leave out `recompile_limit`.
        forward, backend=backend, fullgraph=True, dynamic=False, recompile_limit=GRAPH_LIMIT
    )

    def call(*arguments: Any, **options: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, Tensor):
                torch._dynamo.maybe_mark_dynamic(argument, 0)
        return compiled(*arguments, **options)

    return call
