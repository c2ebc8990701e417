"""Any DINOv2 of `transformers`, as a teacher for either role."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from evoscene_teachers.built_in import BuiltIn
from evoscene_teachers.checkpoint import Checkpoint, some, unusable
from evoscene_teachers.sources import WeightsLocation
from evoscene_teachers.speed import Speed
from evoscene_teachers.teacher import Features, Pixels

MODEL_TYPES = ("dinov2", "dinov2_with_registers")
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
# They change the output but no tensor's shape, so the weights' hash does not cover them.
BEHAVIOUR = ("model_type", "num_attention_heads", "hidden_act", "layer_norm_eps")


class Dinov2Teacher(BuiltIn):
    name = "dinov2"
    networks = ("dinov2",)
    width = 384
    licence = "Apache-2.0"

    def __init__(self, sources: Mapping[str, WeightsLocation], speed: Speed) -> None:
        super().__init__(sources, speed)
        source = sources[self.name]
        self.grid, self.width = self._grid_and_width(source)
        with torch.device("cpu"):  # `transformers` refuses the meta device, and only maps the file anyway.
            self.model = _load(source.fetch())
        self.half_precision = speed.half_precision
        self.mean = nn.Buffer(torch.tensor(IMAGENET_MEAN).view(3, 1, 1))
        self.std = nn.Buffer(torch.tensor(IMAGENET_STD).view(3, 1, 1))
        self.preprocessing = {
            "features": "last block's patch tokens, normed",
            "views": "separate",
            **{option: str(getattr(self.model.config, option)) for option in BEHAVIOUR},
        }
        speed.compile(self, type(self.model.encoder.layer[0]))

    @classmethod
    def sizes(cls, source: WeightsLocation) -> dict[str, object]:
        return {} if source.is_official else dict(zip(("grid", "width"), cls._grid_and_width(source), strict=True))

    @classmethod
    def _grid_and_width(cls, source: WeightsLocation) -> tuple[tuple[int, int], int]:
        path = source.fetch("config.json")
        try:
            config = json.loads(path.read_bytes())
            model_type = config["model_type"]
            if model_type not in MODEL_TYPES:
                raise unusable(cls.name, path.parent, f"it holds a {model_type} model")
            side = cls.input_size // config["patch_size"]
            return (side, side), config["hidden_size"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise unusable(cls.name, path.parent, "it has no readable config.json of a DINOv2 model") from error

    def encode(self, images: Pixels) -> Features:
        pixels = (images.flatten(0, 1) - self.mean) / self.std
        with torch.autocast(self.device.type, torch.bfloat16) if self.half_precision else nullcontext():
            tokens = self.model(pixels).last_hidden_state
        return tokens[:, -self.grid[0] * self.grid[1] :].unflatten(0, images.shape[:2])


def _load(path: Path) -> Any:
    from transformers import MODEL_MAPPING, AutoConfig  # Takes seconds, and no other teacher needs it.

    try:
        config = AutoConfig.from_pretrained(path.parent)
    except ValueError as error:
        raise unusable("dinov2", path.parent, f"its config.json is not valid ({error})") from error
    kind: Any = MODEL_MAPPING[type(config)]
    with _quiet():
        model, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=Checkpoint.open("dinov2", path).tensors,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    # `transformers` fills such gaps with random values and carries on.
    problems = {
        "tensors are missing": list(report["missing_keys"]),
        "tensors have another shape than config.json gives": [key for key, *_ in report["mismatched_keys"]],
        "tensors are not in config.json": [
            key for key in report["unexpected_keys"] if not key.startswith("classifier")
        ],
    }
    for problem, keys in problems.items():
        if keys:
            raise unusable("dinov2", path, f"{problem}: {some(sorted(keys))}")
    return model


@contextmanager
def _quiet() -> Iterator[None]:
    """Hides the loader's progress bar and report, which every worker would print."""
    from transformers.utils import logging

    verbosity, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bar:
            logging.enable_progress_bar()
