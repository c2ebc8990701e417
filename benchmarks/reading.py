"""The trainer's loader on full-size samples in the page cache, beside stock WebDataset and bare reads."""

import ctypes
import io
import os
import time
from contextlib import closing
from itertools import islice

import numpy as np
import safetensors.torch
import torch
import webdataset as wds
import xxhash
from PIL import Image

from benchmarks.rows import Row, alternate
from evoscene_schemas.format.chunks import target_rows
from evoscene_schemas.format.images import encode_image
from evoscene_trainer.config.overrides import override, preset
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.loader import Loader
from evoscene_trainer.data.steps import plan_steps
from evoscene_trainer.distributed import DistContext
from evoscene_trainer.policy.prompt import byte_tokenizer
from evoscene_trainer.training.new_run import plan_run

FRAMES, BATCH, ROUNDS = 96, 8, 7


def rows(rig):
    config = override(preset("tiny"), {"batch.lanes": BATCH // 2, "batch.unroll": 2})
    corpus, tokenizer = Corpus([rig.store(FRAMES)], config), byte_tokenizer()
    store = corpus.sources[0].store
    loader = Loader(corpus, plan_run(corpus, config, None, tokenizer).policy, config, DistContext(torch.device("cpu")))

    _write_self_contained(store, rig.scratch / "samples.tar")
    stock = wds.WebDataset(str(rig.scratch / "samples.tar"), shardshuffle=False).map(_decode).batched(BATCH)
    first, sample = next(iter(stock)), store.sample(store.episodes[0].name, 1)
    assert torch.equal(first[0][1].permute(0, 3, 1, 2), sample.images)
    assert torch.equal(first[1][1], sample.targets["pi3"].bfloat16())

    with closing(loader.stream(plan_steps(corpus, config, tokenizer))) as batches:

        def ours():
            for _ in islice(batches, FRAMES // BATCH):
                pass
            time.sleep(0.3)  # So that what it reads ahead is not charged to the other side.

        for name in ("loader-default-malloc", "loader"):
            seconds = alternate(ours, lambda: all(True for _ in stock), rounds=ROUNDS, clock=time.process_time)
            yield Row.of_costs(name, *(1000 * taken / FRAMES for taken in seconds), "CPU ms/sample")
            _keep_freed_memory()

    ahead = target_rows(np.arange(FRAMES), FRAMES - 1, store.settings.key_frames).tolist()
    reads = [read for frames in ahead for read in (("pi3", frames), ("lingbot-depth", frames[:1]))]
    buffers = np.zeros((5 * BATCH, store.packings["pi3"].row_bytes), np.uint8)
    outs = np.split(buffers, np.cumsum([4, 1] * BATCH)[:-1]) * (FRAMES // BATCH)
    tars = {column: os.open(store.urls(column)[0], os.O_RDONLY) for column in store.columns}
    places = [
        (tars[column], out.data[: store.packings[column].member_bytes], store.index.members(column).offset.item(row))
        for (column, frames), rooms in zip(reads, outs, strict=True)
        for row, out in zip(frames, rooms, strict=True)
    ]

    def checked():
        for (column, frames), out in zip(reads, outs, strict=True):
            store.read_packed(column, frames, out)

    def bare(check=len):
        for tar, out, offset in places:
            os.preadv(tar, [out], offset)
            check(out)

    sides = checked, bare, lambda: bare(xxhash.xxh3_64_intdigest)
    ours, unchecked, least = (1000 * s / FRAMES for s in alternate(*sides, rounds=5 * ROUNDS, clock=time.thread_time))
    yield Row.of_costs("reads", ours, unchecked, "CPU ms/sample", f"with the checksum and nothing else: {least:.3g}")


def _keep_freed_memory():
    """The rival's best setting: otherwise a third of its time goes to page faults on memory that it has just freed."""
    trim_threshold, most_mappings = -1, -4
    for option, value in ((trim_threshold, 1 << 30), (most_mappings, 0)):
        ctypes.CDLL(None).mallopt(option, value)


def _write_self_contained(store, path):
    """Each record has all its targets in bf16, and its images in the same lossless WebP as ours."""
    with wds.TarWriter(str(path), encoder=False) as tar:
        for frame in range(FRAMES):
            sample = store.sample(store.episodes[0].name, frame)
            tensors = {"pi3": sample.targets["pi3"].bfloat16(), "depth": sample.targets["lingbot-depth"][0].bfloat16()}
            record = {"safetensors": safetensors.torch.save(tensors | {"actions": sample.actions})}
            for view, image in enumerate(sample.images.permute(0, 2, 3, 1).numpy()):
                record[f"{view}.webp"] = encode_image(image)
            tar.write({"__key__": f"{frame:06d}", **record})


def _decode(record):
    tensors = safetensors.torch.load(record["safetensors"])
    images = np.stack([Image.open(io.BytesIO(record[f"{view}.webp"])) for view in range(3)])
    return torch.from_numpy(images), tensors["pi3"], tensors["depth"], tensors["actions"]
