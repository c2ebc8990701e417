"""The `dinov2` teacher: any DINOv2 model of `transformers`, which can stand in for either role."""

import json
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from evoscene_teachers.builtin.base import BuiltInTeacher
from evoscene_teachers.speed import Speed
from evoscene_teachers.teacher import Features, Pixels
from evoscene_teachers.weights.checkpoint import Checkpoint, list_first_few, unusable_weights
from evoscene_teachers.weights.location import HubFile, WeightsLocation

MODEL_TYPES = ("dinov2", "dinov2_with_registers")
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
# These options change the output but no tensor's shape, so the weights' hash does not cover them.
OPTIONS_ON_CARD = ("model_type", "num_attention_heads", "hidden_act", "layer_norm_eps")


class Dinov2Teacher(BuiltInTeacher):
    """Gives the normed patch tokens of DINOv2's last block."""

    name = "dinov2"
    official_weights: ClassVar = {"dinov2": HubFile("facebook/dinov2-small", "model.safetensors")}
    input_size = 224
    grid = (16, 16)
    width = 384
    licence = "Apache-2.0"

    def __init__(self, locations: Mapping[str, WeightsLocation], speed: Speed) -> None:
        super().__init__(locations, speed)
        location = locations[self.name]
        self.grid, self.width = self._read_grid_and_width(location)
        # `transformers` refuses the meta device, and only maps the file anyway.
        with torch.device("cpu"):
            self.model = _load_model(location.fetch())
        self.half_precision = speed.half_precision
        self.mean = nn.Buffer(torch.tensor(IMAGENET_MEAN).view(3, 1, 1))
        self.std = nn.Buffer(torch.tensor(IMAGENET_STD).view(3, 1, 1))

        options = {name: str(getattr(self.model.config, name)) for name in OPTIONS_ON_CARD}
        self.preprocessing = {
            "features": "last block's patch tokens, normed",
            "views": "separate",
            **options,
        }
        block_class = type(self.model.encoder.layer[0])
        speed.compile(self, block_class)

    @classmethod
    def checkpoint_sizes(cls, locations: Mapping[str, WeightsLocation]) -> dict[str, object]:
        """Reads the grid and the width from config.json, unless the model is the official one."""
        location = locations[cls.name]
        if location.is_official:
            return {}
        grid, width = cls._read_grid_and_width(location)
        return {"grid": grid, "width": width}

    def encode(self, images: Pixels) -> Features:
        """Encodes each view alone."""
        pixels = (images.flatten(0, 1) - self.mean) / self.std
        if self.half_precision:
            with torch.autocast(self.device.type, torch.bfloat16):
                tokens = self.model(pixels).last_hidden_state
        else:
            tokens = self.model(pixels).last_hidden_state
        # The class token and any registers come before the patches.
        patch_count = self.grid[0] * self.grid[1]
        return tokens[:, -patch_count:].unflatten(0, images.shape[:2])

    @classmethod
    def _read_grid_and_width(cls, location: WeightsLocation) -> tuple[tuple[int, int], int]:
        path = location.fetch("config.json")
        try:
            config = json.loads(path.read_bytes())
            model_type = config["model_type"]
            if model_type not in MODEL_TYPES:
                raise unusable_weights(cls.name, path.parent, f"it holds a {model_type} model")
            side = cls.input_size // config["patch_size"]
            return (side, side), config["hidden_size"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            problem = "it has no readable config.json of a DINOv2 model"
            raise unusable_weights(cls.name, path.parent, problem) from error


def _load_model(path: Path) -> Any:
    # Importing `transformers` takes seconds, and no other teacher needs it.
    from transformers import MODEL_MAPPING, AutoConfig

    try:
        config = AutoConfig.from_pretrained(path.parent)
    except ValueError as error:
        problem = f"its config.json is not valid ({error})"
        raise unusable_weights("dinov2", path.parent, problem) from error
    model_class: Any = MODEL_MAPPING[type(config)]
    with _quiet_transformers():
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=Checkpoint.open("dinov2", path).tensors,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    _check_loading_report(report, path)
    return model


def _check_loading_report(report: dict[str, Any], path: Path) -> None:
    """Refuses tensors that do not fit. `transformers` fills gaps with random values and carries on."""
    misshapen = [key for key, *_ in report["mismatched_keys"]]
    unexpected = [key for key in report["unexpected_keys"] if not key.startswith("classifier")]
    keys_by_problem = {
        "tensors are missing": list(report["missing_keys"]),
        "tensors have another shape than config.json gives": misshapen,
        "tensors are not in config.json": unexpected,
    }
    for problem, keys in keys_by_problem.items():
        if keys:
            raise unusable_weights("dinov2", path, f"{problem}: {list_first_few(sorted(keys))}")


@contextmanager
def _quiet_transformers() -> Generator[None]:
    """Hides the loader's progress bar and report, which every worker would print."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    had_progress_bar = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()
