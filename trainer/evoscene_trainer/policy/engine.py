"""Takes one chunk through the network. It holds nothing of an episode, so any number of robots can share it."""

import threading
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, UInt8
from torch import Tensor

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.policy.compiling import compiled, wrap_blocks
from evoscene_trainer.policy.cuda_graph import CudaGraph
from evoscene_trainer.policy.expert import Flow
from evoscene_trainer.policy.masks import Presence
from evoscene_trainer.policy.network import PolicyNetwork, Prefix, Scene

SHORTEST_PROMPT = 64  # In tokens, padding included. It holds most instructions, so one graph usually serves all.


class Inputs(NamedTuple):
    images: UInt8[Tensor, "batch view y x 3"]
    words: Int[Tensor, "batch word"]
    present: Presence
    state: Float[Tensor, "batch state"]
    used: Bool[Tensor, " action"]
    fresh: Bool[Tensor, " batch"]
    carried: Scene
    noise: Flow


class Outputs(NamedTuple):
    prefix: Prefix  # Without its cache.
    scene: Scene
    clean: Flow


class Engine:
    def __init__(self, network: PolicyNetwork, half_precision: bool = False) -> None:
        self.network, self.device, self._half_precision = network, network.norm.weight.device, half_precision

    def __call__(self, inputs: Inputs) -> Outputs:
        return self._run(inputs)

    @torch.no_grad()
    def _run(self, inputs: Inputs) -> Outputs:
        with torch.autocast(self.device.type, torch.bfloat16, self._half_precision, cache_enabled=False):
            prefix = self.network.observe(inputs.images.movedim(-1, 2), inputs.words, inputs.present)
            scene, context = self.network.correct(prefix, inputs.carried, inputs.fresh)
            clean = self.network.sample(context, inputs.state, inputs.noise, inputs.used)
        return Outputs(prefix._replace(cache=[]), scene, clean)


class GraphEngine(Engine):
    """For a GPU, where a chunk is thousands of small kernels and launching them takes longer than running them."""

    def __init__(self, network: PolicyNetwork, half_precision: bool, compile: bool) -> None:
        super().__init__(network, half_precision)
        self._graphs: dict[int, CudaGraph[Inputs, Outputs]] = {}  # By prompt length.
        self._lock = threading.Lock()  # A graph has one place for its inputs.
        if compile:
            wrap_blocks(network, compiled)

    def __call__(self, inputs: Inputs) -> Outputs:
        needed = inputs.words.shape[1]
        length = max(min(self._graphs, default=SHORTEST_PROMPT), 1 << (needed - 1).bit_length())
        words, has_word = (F.pad(tensor, (0, length - needed)) for tensor in (inputs.words, inputs.present.words))
        inputs = inputs._replace(words=words, present=inputs.present._replace(words=has_word))
        with self._lock:
            if length not in self._graphs:
                self._graphs[length] = self._record(inputs)
            return self._graphs[length](inputs)

    def _record(self, inputs: Inputs) -> CudaGraph[Inputs, Outputs]:
        if self._graphs:  # Robots are moving by now, and must not wait for the compiler.
            with torch.compiler.set_stance("eager_on_recompile"):
                return CudaGraph(self._run, inputs)
        try:
            return CudaGraph(self._run, inputs)
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = str(error).strip().partition("\n")[0]
            raise EvoSceneError(
                f"The policy cannot be compiled here ({cause}). Install a C compiler, or pass --no-compile "
                "(`compile=False` in Python)."
            ) from None
