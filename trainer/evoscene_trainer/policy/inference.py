"""The engines, each of which takes one chunk through the network.

An engine holds nothing of an episode, so any number of robots can share it.
"""

import threading
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, UInt8
from torch import Tensor

from evoscene_schemas.devices import compiler_errors, describe_device
from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.policy.cuda_graph import CudaGraph
from evoscene_trainer.policy.expert import Flow
from evoscene_trainer.policy.fused import FusedNetwork
from evoscene_trainer.policy.masks import Presence
from evoscene_trainer.policy.memory import Scene
from evoscene_trainer.policy.network import PolicyNetwork

# In tokens, padding included. The first chunk compiles and records a graph for each of these.
PROMPT_LENGTHS = (64, 128)
WITHOUT_COMPILER = "pass --no-compile (`compile=False` in Python)"


class Inputs(NamedTuple):
    """All that the network needs for one chunk, on the engine's device."""

    images: UInt8[Tensor, "batch view y x 3"]
    input_ids: Int[Tensor, "batch token"]
    present: Presence
    state: Float[Tensor, "batch state"]
    action_mask: Bool[Tensor, " action"]
    is_chain_start: Bool[Tensor, " batch"]
    carried: Scene  # The prior. It is ignored where a chain starts.
    noise: Flow


class Outputs(NamedTuple):
    """What the network computes for one chunk."""

    hidden: Float[Tensor, "batch token width"]  # The prefix, after the final norm.
    scene: Scene  # The scene now, after the correction.
    clean: Flow  # The sampled actions and future scenes.


class Engine:
    """Runs the network stage by stage, as training does. Tests hold the faster engines to its values."""

    def __init__(self, network: PolicyNetwork, half_precision: bool = False) -> None:
        self.network = network
        self.device = network.norm.weight.device
        self._half_precision = half_precision

    def __call__(self, inputs: Inputs) -> Outputs:
        with torch.no_grad(), self._autocast():
            return self._run(inputs)

    def _run(self, inputs: Inputs) -> Outputs:
        images = inputs.images.movedim(-1, 2)
        prefix = self.network.observe(images, inputs.input_ids, inputs.present)
        scene, context = self.network.correct(prefix, inputs.carried, inputs.is_chain_start)
        clean = self.network.sample(context, inputs.state, inputs.noise, inputs.action_mask)
        return Outputs(prefix.hidden, scene, clean)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self._half_precision, cache_enabled=False)


class FusedEngine(Engine):
    """Runs the network in fewer kernels. The network can then no longer be trained."""

    def __init__(self, network: PolicyNetwork, half_precision: bool, compile: bool = False) -> None:
        super().__init__(network, half_precision)
        with torch.no_grad(), self._autocast():
            self._fused = FusedNetwork(network, compile)

    def _run(self, inputs: Inputs) -> Outputs:
        images = inputs.images.movedim(-1, 2)
        hidden, scene, buffers = self._fused.observe(
            images, inputs.input_ids, inputs.present, inputs.carried, inputs.is_chain_start
        )
        clean = self._fused.sample(buffers, inputs.present, scene, inputs.state, inputs.noise, inputs.action_mask)
        return Outputs(hidden, scene, clean)


class GraphEngine(FusedEngine):
    """Records the fused network as a CUDA graph, and replays it for each chunk.

    On a GPU, a chunk is thousands of small kernels, and launching them one by one takes longer
    than running them. A graph has fixed shapes, so prompts are padded to a few lengths.
    """

    def __init__(self, network: PolicyNetwork, half_precision: bool, compile: bool) -> None:
        super().__init__(network, half_precision, compile)
        self._graphs: dict[int, CudaGraph[Inputs, Outputs]] = {}  # By prompt length.
        self._lock = threading.Lock()  # A graph has only one place for its inputs.

    def __call__(self, inputs: Inputs) -> Outputs:
        prompt_length = inputs.input_ids.shape[1]
        length = max(PROMPT_LENGTHS[0], _round_up_to_power_of_two(prompt_length))
        with self._lock:
            if not self._graphs:
                first_lengths = {*PROMPT_LENGTHS, length}
                self._graphs = {first: self._record(inputs, first) for first in first_lengths}
            if length not in self._graphs:
                # Robots are moving by now, and must not wait for the compiler.
                with torch.compiler.set_stance("eager_on_recompile"):
                    self._graphs[length] = self._record(inputs, length)
            return self._graphs[length](_pad_prompt(inputs, length))

    def _record(self, inputs: Inputs, length: int) -> CudaGraph[Inputs, Outputs]:
        try:
            with compiler_errors(WITHOUT_COMPILER):
                return CudaGraph(super().__call__, _pad_prompt(inputs, length))
        except torch.OutOfMemoryError:
            raise out_of_memory(self.device) from None


def out_of_memory(device: torch.device) -> EvoSceneError:
    """Makes the error for a policy that does not fit on its device."""
    return EvoSceneError(
        f"The policy does not fit in the free memory of {describe_device(device)}. "
        "Stop other processes that use it, or give another --device."
    )


def _round_up_to_power_of_two(number: int) -> int:
    return 2 ** (number - 1).bit_length()


def _pad_prompt(inputs: Inputs, length: int) -> Inputs:
    padding = (0, length - inputs.input_ids.shape[1])
    token_mask = F.pad(inputs.present.token_mask, padding)
    input_ids = F.pad(inputs.input_ids, padding)
    return inputs._replace(input_ids=input_ids, present=Presence(inputs.present.views, token_mask))
