"""Records a function's kernels once, and launches them all with one call."""

from collections.abc import Callable

import torch

from evoscene_trainer.policy._torch_compat import tree_leaves, tree_map


class CudaGraph[In, Out]:
    """A recording of a function, which can be replayed on other inputs of the same shapes.

    Inputs and outputs are tensors, which may be nested in tuples. The function must not read a
    value back to the CPU, and must not be random.
    """

    def __init__(self, function: Callable[[In], Out], example: In) -> None:
        self._inputs = tree_map(torch.clone, example)
        self._device = tree_leaves(example)[0].device
        with torch.cuda.device(self._device):
            # Run once first: compiling and tuning wait for the device, which a recording cannot.
            function(self._inputs)
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                self._outputs = function(self._inputs)

    def __call__(self, inputs: In) -> Out:
        """Replays the recording. It returns copies, since the next replay writes to the same memory."""
        with torch.cuda.device(self._device):
            tree_map(torch.Tensor.copy_, self._inputs, inputs)
            self._graph.replay()
            return tree_map(torch.clone, self._outputs)
