"""Where a benchmark runs, and the seeded weights and the store that its parts share."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from evoscene_schemas.format.images import resize_image
from evoscene_trainer.config.overrides import override, preset
from testkit import full_size, stores
from testkit.seeded import seeded_tensor
from testkit.teachers import GOLDEN, write_checkpoints
from testkit.training import TINY_HEADS, official_shapes, write_checkpoint

SMALL_HEADS = {"model.slots": 4, "heads.decoder_width": 32, "heads.decoder_layers": 1, "heads.predictor_layers": 1}


def real_frame():
    """uint8 [1, view, 3, 224, 224]."""
    return torch.stack([load_file(GOLDEN / f"inputs.view{view}.safetensors")["image"] for view in range(3)])[None]


def panning(frames):
    """uint8 [frame, view, 224, 224, 3]: real pictures, no two the same."""
    first = real_frame()[0].permute(0, 2, 3, 1).numpy()
    return np.stack([np.roll(first, divmod(number, 224), axis=(1, 2)) for number in range(frames)])


def teacher_input(frames):
    """uint8 [frame, view, 3, 224, 224]."""
    return torch.from_numpy(panning(frames)).movedim(-1, 2).contiguous()


def camera_frames(width):
    """By view, uint8 [3/4 width, width, 3], as a robot sends them."""
    pictures = (resize_image(image, width, "stretch")[: width * 3 // 4] for image in panning(1)[0])
    return dict(zip(stores.VIEWS, pictures, strict=True))


@dataclass(frozen=True)
class Rig:
    scratch: Path
    upstream: Path | None
    device: torch.device
    size: str  # "full" or "tiny".

    def by_size(self, full, tiny):
        return full if self.size == "full" else tiny

    def teacher_weights(self):
        folder = self.scratch / "teachers"
        if not folder.exists():
            write_checkpoints(folder, self.size)
        return {file.parent.name: file for file in folder.glob("*/model.*")}

    def policy_weights(self):
        """LingBot-VLA's checkpoint in its official layout. In bf16, to halve the writing."""
        folder, shapes = self.scratch / "policy", official_shapes(self.by_size("lingbot-vla-4b", "tiny"))
        if not folder.exists():
            with ThreadPoolExecutor(torch.get_num_threads()) as threads:
                tensors = threads.map(lambda name: seeded_tensor(name, shapes[name]).bfloat16(), shapes)
                write_checkpoint(folder, dict(zip(shapes, tensors, strict=True)))
        return folder

    def store(self, frames):
        folder = self.scratch / f"store-{frames}"
        if not folder.exists():
            episode = stores.random_episode(frames)
            episode.images = panning(frames)
            stores.write_store(folder, [episode], teachers=self.by_size(full_size.TEACHERS.values(), stores.TEACHERS))
        return str(folder)

    def training_stores(self):
        """Long enough for chains of four chunks."""
        return [self.store(self.by_size(200, 12))]

    def config(self, name, settings=None):
        """A preset, started from the seeded checkpoint."""
        weights = str(self.policy_weights())
        common = {"init.weights": weights, "init.tokenizer": weights, "runtime.device": self.device.type}
        tiny = TINY_HEADS | SMALL_HEADS | {"batch.unroll": 2, "batch.micro_lanes": 1, "model.euler_steps": 2}
        return override(preset(name), common | self.by_size({}, tiny) | (settings or {}))
