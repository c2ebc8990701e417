"""A served chunk and the teachers at full size: their kernels, and a model of their time."""

from unittest.mock import patch

import torch

from benchmarks.null_gpu import counted
from benchmarks.null_gpu.roofline import profile
from benchmarks.rows import Row
from evoscene_pipeline.stages.features import FRAMES_PER_BATCH
from evoscene_schemas import codec
from evoscene_schemas.format.packing import Packing
from evoscene_teachers import Speed, load
from evoscene_trainer.policy.cuda_graph import CudaGraph
from evoscene_trainer.policy.inference import PROMPT_LENGTHS, FusedEngine, Inputs
from evoscene_trainer.serving.loading import prepare_engine
from testkit.full_size import blank_batch, full_size
from testkit.teachers import hollow_checkpoint

GPU = torch.device("cuda", 0)
CHUNK_MS = 30


def chunk_rows(rig):
    torch._inductor.config.triton.autotune_pointwise = False  # There is nothing to time.
    network = full_size("paper")[0].policy.requires_grad_(False).to_empty(device=GPU)
    engine, recorded = prepare_engine(network, half_precision=True, compile=True), []
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()

    def record(graph, *arguments, record=CudaGraph.__init__):
        with counted() as asked:
            record(graph, *arguments)
        recorded.append(asked["captured"])

    with patch.object(CudaGraph, "__init__", record):
        for words in range(16, PROMPT_LENGTHS[-1] + 1, 16):
            engine(_inputs(network.arch, words))
    yield Row.of_check("chunk-kernels", max(recorded), 4_500, "kernels", "the most for any prompt up to 128 tokens")
    yield Row("chunk-memory", torch.cuda.max_memory_allocated() / 1e9, None, None, "GB", "allocated")
    inputs = _inputs(network.arch, PROMPT_LENGTHS[0])
    chunk = profile("A chunk", lambda: FusedEngine.__call__(engine, inputs))
    yield Row.of_costs("chunk-model", 1e3 * chunk.device_seconds, CHUNK_MS, "ms", "a model of an H100, beside the aim")


def teacher_rows(rig):
    torch._inductor.config.triton.autotune_pointwise = False
    weights = {network: hollow_checkpoint(rig.scratch, network) for network in ("pi3", "lingbot-depth", "moge")}
    speed, frames = Speed.best_for(GPU), FRAMES_PER_BATCH["cuda"]
    teachers = [load(name, weights, "meta", speed=speed).to_empty(device=GPU) for name in ("pi3", "lingbot-depth")]
    images = torch.empty(frames, 3, 224, 224, 3, dtype=torch.uint8, device=GPU).permute(0, 1, 4, 2, 3)

    def batch():
        for teacher in teachers:
            features, packing = teacher(images), Packing("int8", 3, 256, teacher.width)
            codec.squared_error(features, codec.decode(codec.encode(features, packing), packing))

    batch()
    found = profile(f"Both teachers and the codec on {frames} frames", batch)
    note = f"a model of an H100; {found.launches} launches for {frames} frames"
    yield Row("teachers-model", 1e3 * found.device_seconds / frames, None, None, "ms/frame", note)


def _inputs(arch, words):
    with GPU:
        batch = blank_batch(arch, chunks=1, words=words)
    images, carried = batch.images.movedim(2, -1).contiguous(), batch.noise.scene[:, 0].clone()
    return Inputs(
        images,
        batch.input_ids,
        batch.present,
        batch.state,
        batch.action_mask,
        batch.is_chain_start,
        carried,
        batch.noise,
    )
