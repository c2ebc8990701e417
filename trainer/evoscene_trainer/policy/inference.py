"""Takes one chunk through the network. It holds nothing of an episode, so any number of robots can share it."""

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
from evoscene_trainer.policy.network import PolicyNetwork, Scene

PROMPT_LENGTHS = (64, 128)  # In tokens, padding included. The first chunk compiles and records these.
WITHOUT_COMPILER = "pass --no-compile (`compile=False` in Python)"


class Inputs(NamedTuple):
    images: UInt8[Tensor, "batch view y x 3"]
    input_ids: Int[Tensor, "batch word"]
    present: Presence
    state: Float[Tensor, "batch state"]
    action_mask: Bool[Tensor, " action"]
    is_chain_start: Bool[Tensor, " batch"]
    carried: Scene
    noise: Flow


class Outputs(NamedTuple):
    hidden: Float[Tensor, "batch token width"]  # Of the prefix.
    scene: Scene
    clean: Flow


class Engine:
    """Runs the network stage by stage, as training does. The faster engines are held to its values."""

    def __init__(self, network: PolicyNetwork, half_precision: bool = False) -> None:
        self.network, self.device, self._half_precision = network, network.norm.weight.device, half_precision

    def __call__(self, inputs: Inputs) -> Outputs:
        with torch.no_grad(), self._precision():
            return self._run(inputs)

    def _run(self, inputs: Inputs) -> Outputs:
        prefix = self.network.observe(inputs.images.movedim(-1, 2), inputs.input_ids, inputs.present)
        scene, context = self.network.correct(prefix, inputs.carried, inputs.is_chain_start)
        return Outputs(
            prefix.hidden, scene, self.network.sample(context, inputs.state, inputs.noise, inputs.action_mask)
        )

    def _precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self._half_precision, cache_enabled=False)


class FusedEngine(Engine):
    """After this, the network serves only for inference."""

    def __init__(self, network: PolicyNetwork, half_precision: bool, compile: bool = False) -> None:
        super().__init__(network, half_precision)
        with torch.no_grad(), self._precision():
            self._fused = FusedNetwork(network, compile)

    def _run(self, inputs: Inputs) -> Outputs:
        images, present = inputs.images.movedim(-1, 2), inputs.present
        hidden, scene, buffers = self._fused.observe(
            images, inputs.input_ids, present, inputs.carried, inputs.is_chain_start
        )
        return Outputs(
            hidden, scene, self._fused.sample(buffers, present, inputs.state, inputs.noise, inputs.action_mask)
        )


class GraphEngine(FusedEngine):
    """For a GPU, where a chunk is thousands of small kernels and launching them takes longer than running them."""

    def __init__(self, network: PolicyNetwork, half_precision: bool, compile: bool) -> None:
        super().__init__(network, half_precision, compile)
        self._graphs: dict[int, CudaGraph[Inputs, Outputs]] = {}  # By prompt length.
        self._lock = threading.Lock()  # A graph has one place for its inputs.

    def __call__(self, inputs: Inputs) -> Outputs:
        needed = inputs.input_ids.shape[1]
        length = max(PROMPT_LENGTHS[0], 1 << (needed - 1).bit_length())
        with self._lock:
            if not self._graphs:
                self._graphs = {usual: self._record(inputs, usual) for usual in {*PROMPT_LENGTHS, length}}
            if length not in self._graphs:
                # Robots are moving by now, and must not wait for the compiler.
                with torch.compiler.set_stance("eager_on_recompile"):
                    self._graphs[length] = self._record(inputs, length)
            return self._graphs[length](_with_prompt_length(inputs, length))

    def _record(self, inputs: Inputs, length: int) -> CudaGraph[Inputs, Outputs]:
        try:
            with compiler_errors(WITHOUT_COMPILER):
                return CudaGraph(super().__call__, _with_prompt_length(inputs, length))
        except torch.OutOfMemoryError:
            raise out_of_memory(self.device) from None


def out_of_memory(device: torch.device) -> EvoSceneError:
    return EvoSceneError(
        f"The policy does not fit in the free memory of {describe_device(device)}. Stop other processes that use it, "
        "or give another --device."
    )


def _with_prompt_length(inputs: Inputs, length: int) -> Inputs:
    padding = (0, length - inputs.input_ids.shape[1])
    present = inputs.present._replace(token_mask=F.pad(inputs.present.token_mask, padding))
    return inputs._replace(input_ids=F.pad(inputs.input_ids, padding), present=present)
