"""Records a function's kernels once, and launches them all with one call."""

from collections.abc import Callable

import torch
from torch.utils._pytree import tree_leaves, tree_map


class CudaGraph[In, Out]:
    """For nests of tensors with the example's shapes. The function must neither read a value back nor be random."""

    def __init__(self, function: Callable[[In], Out], example: In) -> None:
        self._inputs = tree_map(torch.clone, example)
        self._device = tree_leaves(example)[0].device
        with torch.cuda.device(self._device):
            function(self._inputs)  # Compiling and tuning wait for the device, which a recording cannot.
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                self._outputs = function(self._inputs)

    def __call__(self, inputs: In) -> Out:
        """Gives copies, since the next replay writes to the same memory."""
        with torch.cuda.device(self._device):
            tree_map(torch.Tensor.copy_, self._inputs, inputs)
            self._graph.replay()
            return tree_map(torch.clone, self._outputs)
