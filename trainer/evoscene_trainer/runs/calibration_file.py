"""Writes and reads the file in which an exported policy keeps the calibration of its `scene_surprise`."""

from pathlib import Path

from safetensors.torch import load, save

from evoscene_trainer.policy.surprise import Calibration, Projection, Regression


def write_calibration(path: Path, calibration: Calibration) -> None:
    """Writes the tensors under these names, which are part of the format."""
    tensors = {
        "projection.places": calibration.projection.places,
        "projection.signs": calibration.projection.signs,
        "regression.weight": calibration.regression.weight,
        "regression.bias": calibration.regression.bias,
        "regression.whitening": calibration.regression.whitening,
        "calm.first": calibration.calm_first,
        "calm.later": calibration.calm_later,
    }
    path.write_bytes(save({name: tensor.contiguous() for name, tensor in tensors.items()}))


def read_calibration(path: Path) -> Calibration:
    """Reads the file into memory, so that replacing it cannot change a running server."""
    tensors = load(path.read_bytes())
    return Calibration(
        projection=Projection(tensors["projection.places"], tensors["projection.signs"]),
        regression=Regression(
            tensors["regression.weight"], tensors["regression.bias"], tensors["regression.whitening"]
        ),
        calm_first=tensors["calm.first"],
        calm_later=tensors["calm.later"],
    )
