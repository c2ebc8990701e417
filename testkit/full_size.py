"""A full-size model and micro-batch, with no memory behind them."""

from types import SimpleNamespace

import torch

from evoscene_schemas.format.packing import Packing
from evoscene_trainer.config.overrides import override, preset
from evoscene_trainer.objective.batch import Batch, Targets
from evoscene_trainer.policy.architecture import Architecture
from evoscene_trainer.policy.expert import Flow
from evoscene_trainer.policy.masks import Presence
from evoscene_trainer.policy.outlook import OUTLOOK_CHUNKS
from evoscene_trainer.training.model import build_on_meta
from testkit.stores import card

TEACHERS = {"3d": card("pi3", "3d", (16, 16), 2048), "depth": card("lingbot-depth", "depth", (16, 16), 1024)}


def full_size(name, settings=None):
    record = full_size_record(name, settings)
    return build_on_meta(record), record.config


def full_size_record(name, settings=None):
    """As much of a new run's record as a model is built from."""
    config = override(preset(name), settings or {})
    arch = Architecture(
        backbone=config.backbone,
        views=3,
        image_size=224,
        horizon=50,
        key_frames=(15, 35, 50),
        spacing=50,
        slots=config.model.slots,
        bank_size=256,
        recurrent=config.model.slots > 0,
        time_shift=config.model.time_shift,
        future_scenes=config.model.future_scenes,
        predicts_change=True,
        memory_width=round(config.model.memory * config.backbone.width) if config.model.slots else 0,
    )
    teachers = TEACHERS if arch.slots else {}
    return SimpleNamespace(config=config, policy=SimpleNamespace(architecture=arch), teachers=teachers, recipe=2)


def blank_batch(arch, chunks, words, group=4):
    """On the default device."""
    packings = {role: Packing("int8", 3, teacher.tokens, teacher.width) for role, teacher in TEACHERS.items()}

    def targets():
        frames = {"3d": 4, "depth": 1}
        packed = {r: torch.zeros(group, frames[r], p.row_bytes, dtype=torch.uint8) for r, p in packings.items()}
        return Targets(torch.arange(group), torch.ones(group), torch.arange(3), packed, packings)

    return Batch(
        images=torch.zeros(chunks, 3, 3, 224, 224, dtype=torch.uint8),
        input_ids=torch.zeros(chunks, words, dtype=torch.long),
        present=Presence(torch.ones(chunks, 3, dtype=torch.bool), torch.ones(chunks, words, dtype=torch.bool)),
        state=torch.zeros(chunks, 75),
        actions=torch.zeros(chunks, 50, 75),
        action_mask=torch.ones(75, dtype=torch.bool),
        is_chain_start=torch.zeros(chunks, dtype=torch.bool),
        weight=torch.ones(chunks),
        time=torch.ones(chunks),
        noise=Flow(*(torch.zeros(chunks, *size) for size in arch.flow_sizes)),
        targets=[targets() for _ in range(chunks // group if arch.slots else 0)],
        later_states=torch.zeros(chunks, len(OUTLOOK_CHUNKS), 75),
        state_mask=torch.ones(75, dtype=torch.bool),
        has_wrong_prior=torch.zeros(chunks, dtype=torch.bool),
    )
