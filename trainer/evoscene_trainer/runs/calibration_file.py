"""Writes and reads the file in which an exported policy keeps the calibration of its `scene_surprise`."""

from pathlib import Path

from safetensors.torch import load, save

from evoscene_trainer.policy.surprise import Calibration, Features, Innovation, Linear, Projection, UsualSize


def write_calibration(path: Path, calibration: Calibration) -> None:
    """Writes the tensors under these names, which are part of the format."""
    features, innovation, usual_size, _, _ = calibration
    tensors = {
        "scene.places": features.of_scene.places,
        "scene.signs": features.of_scene.signs,
        "slots.places": features.of_slots.places,
        "slots.signs": features.of_slots.signs,
        "innovation.weight": innovation.expected.weight,
        "innovation.bias": innovation.expected.bias,
        "innovation.whitening": innovation.whitening,
        "usual_size.weight": usual_size.logarithm.weight,
        "usual_size.bias": usual_size.logarithm.bias,
        "usual_size.bounds": usual_size.bounds,
        "calm.first": calibration.calm_first,
        "calm.later": calibration.calm_later,
    }
    path.write_bytes(save({name: tensor.contiguous() for name, tensor in tensors.items()}))


def read_calibration(path: Path) -> Calibration:
    """Reads the file into memory, so that replacing it cannot change a running server."""
    tensors = load(path.read_bytes())
    of_scene = Projection(tensors["scene.places"], tensors["scene.signs"])
    of_slots = Projection(tensors["slots.places"], tensors["slots.signs"])
    expected = Linear(tensors["innovation.weight"], tensors["innovation.bias"])
    logarithm = Linear(tensors["usual_size.weight"], tensors["usual_size.bias"])
    return Calibration(
        features=Features(of_scene, of_slots),
        innovation=Innovation(expected, tensors["innovation.whitening"]),
        usual_size=UsualSize(logarithm, tensors["usual_size.bounds"]),
        calm_first=tensors["calm.first"],
        calm_later=tensors["calm.later"],
    )
