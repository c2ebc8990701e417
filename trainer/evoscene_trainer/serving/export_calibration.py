"""Adds the calibration of `scene_surprise` to a policy that has been exported.

The policy is complete before this starts, so no fault here can lose it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from evoscene_schemas.devices import choose_device
from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.calibration.calibrate import DEFAULT_CHUNKS, calibrate, plan_calibration
from evoscene_trainer.policy.inference import Engine, out_of_memory
from evoscene_trainer.policy.policy import Policy
from evoscene_trainer.runs.calibration_file import write_calibration
from evoscene_trainer.runs.export_format import CALIBRATION, CARD, CONFIG, Exported
from evoscene_trainer.runs.files import file_checksum, flush, write_checked_json, write_whole
from evoscene_trainer.runs.model_card import model_card
from evoscene_trainer.serving.loading import cast_to_bf16, uses_half_precision
from evoscene_trainer.training.model import Trained

MOST_WEIGHTS_ON_CPU = 50_000_000  # Unless the user asks for it. The 4B policy would take many hours.


@dataclass(frozen=True)
class CalibrationOptions:
    """What the user asked of the calibration."""

    stores: Sequence[str] = ()  # By default, those of the run.
    chunks: int | None = None  # The most to replay. 0 leaves the calibration out.
    device: str | None = None


def add_calibration(folder: Path, exported: Exported, trained: Trained, options: CalibrationOptions) -> Exported:
    """Calibrates the network of `trained`, which it moves and casts, and returns the new `config.json`."""
    if options.chunks == 0:
        raise EvoSceneError("--calibration-chunks is 0. Leave out that option.")
    weight_count = sum(weight.numel() for weight in trained.model.policy.parameters())
    device = choose_device(options.device)
    if device.type == "cpu" and not options.device and weight_count > MOST_WEIGHTS_ON_CPU:
        raise EvoSceneError(
            "A policy of this size is slow to calibrate on a CPU. Use a machine with a GPU, or pass --device cpu."
        )
    chains = plan_calibration(trained.record, options.stores, options.chunks or DEFAULT_CHUNKS)
    try:
        policy = _as_served(trained, device, uses_half_precision(exported.training, device))
        calibration, facts = calibrate(policy, chains)
    except torch.OutOfMemoryError:
        raise out_of_memory(device) from None

    # Readers ignore the calibration until `config.json` lists it, so that file comes last.
    write_calibration(folder / CALIBRATION, calibration)
    flush(folder / CALIBRATION)
    write_whole(folder / CARD, model_card(trained.record, trained.step, weight_count, facts))
    checksums = exported.checksums | {CALIBRATION: file_checksum(folder / CALIBRATION)}
    calibrated = exported.replace(checksums=checksums, calibration=facts)
    write_checked_json(folder / CONFIG, calibrated)
    return calibrated


def _as_served(trained: Trained, device: torch.device, half_precision: bool) -> Policy:
    """Gives the network the precision that it would be served in, since rounding is part of the calm errors."""
    network = trained.model.policy
    if half_precision:
        cast_to_bf16(network)
    else:
        network.float()
    engine = Engine(network.to(device), half_precision)
    return Policy(engine, trained.record.policy, trained.tokenizer)
