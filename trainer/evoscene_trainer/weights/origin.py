"""Opens `init.weights`: released weights, or EvoScene's own from a run, a checkpoint or an exported policy."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.config.schema import Config, InitConfig, LoraConfig
from evoscene_trainer.distributed import DistContext
from evoscene_trainer.policy.architecture import Backbone
from evoscene_trainer.policy.prompt import byte_tokenizer
from evoscene_trainer.policy.spec import PolicySpec
from evoscene_trainer.runs import export_format as export
from evoscene_trainer.runs.checkpoint import saved_tensors
from evoscene_trainer.runs.choosing import chosen_checkpoint, is_run_or_checkpoint
from evoscene_trainer.runs.fetching import fetch
from evoscene_trainer.runs.folder import tokenizer_checksum
from evoscene_trainer.runs.model_card import says_non_commercial
from evoscene_trainer.runs.record import Ancestry
from evoscene_trainer.runs.tensors import Tensors
from evoscene_trainer.weights.lora import adapter_names
from evoscene_trainer.weights.pretrained import INDEX, QWEN, Match, Pretrained, Shapes, fits_into, load_tokenizer

LINGBOT_STATISTICS = "norm_stats.json"
HUB_FILES = ("*.safetensors", INDEX, LINGBOT_STATISTICS, *export.FILES)


@dataclass(frozen=True)
class OwnWeights:
    """Weights that EvoScene trained, with all that is known about them."""

    where: str
    tensors: Tensors
    spec: PolicySpec
    tokenizer: Tokenizer
    settings: Mapping[str, Any]  # As far as they are known.
    ancestry: Ancestry
    merged: LoraConfig | None = None  # Adapters that the new run lacks are added into their layers.

    def backbone(self, config: Config) -> Backbone:
        return self.spec.architecture.backbone

    def match(self, wanted: Shapes) -> Match:
        """Lines the saved weights up with a model's. Whatever no longer fits starts afresh."""
        saved = {name: shape for name, shape in self.tensors.shapes.items() if self._is_weight(name)}
        loaded = {}
        for name, shape in wanted.items():
            if name in saved and fits_into(name, saved[name], shape):
                loaded[name] = name
        new = [name for name in wanted if name not in loaded]
        return Match(loaded=loaded, skipped=sorted(saved.keys() - loaded.keys()), new=new)

    def _is_weight(self, name: str) -> bool:
        is_moment = "/" in name
        is_merged_away = self.merged is not None and ".lora_" in name
        return name != "priors" and not is_moment and not is_merged_away

    def read(self, key: str, out: Tensor, first_row: int) -> None:
        """Fills `out` with a weight's rows from `first_row` on."""
        down_name, up_name = adapter_names(key)
        if not (self.merged and down_name in self.tensors.shapes):
            self.tensors.read(key, out, first_row)
            return
        base = torch.empty(out.shape)
        up = torch.empty(len(out), self.merged.rank)
        down = torch.empty(self.tensors.shapes[down_name])
        self.tensors.read(key, base, first_row)
        self.tensors.read(up_name, up, first_row)
        self.tensors.read(down_name, down, 0)
        out.copy_(base.addmm_(up, down, alpha=self.merged.alpha / self.merged.rank))


Origin = Pretrained | OwnWeights


def open_origin(config: Config, ranks: DistContext, stack: ExitStack) -> Origin | None:
    """Opens the starting weights on every rank. A checkpoint is safe from pruning until `stack` closes."""
    where = config.init.weights
    if not where:
        return None
    with ranks.sync_errors():
        path = fetch(where, HUB_FILES, "Set init.weights to a run, a policy, a Hub id, a folder or a file")
    if path.is_file() and _is_own(path.parent):
        path = path.parent
    if is_run_or_checkpoint(path):
        return _from_run(path, config.lora, ranks, stack)
    with ranks.sync_errors():
        return _from_export(where, path) if _is_own(path) else Pretrained(where, path)


def choose_tokenizer(init: InitConfig, origin: Origin | None) -> Tokenizer:
    """Returns the tokenizer that goes with the starting weights."""
    if not isinstance(origin, OwnWeights):
        return load_tokenizer(init.tokenizer or QWEN) if init.tokenizer or origin else byte_tokenizer()
    if init.tokenizer and tokenizer_checksum(load_tokenizer(init.tokenizer)) != tokenizer_checksum(origin.tokenizer):
        raise EvoSceneError(f"{origin.where} was trained with another tokenizer. Leave out init.tokenizer.")
    return origin.tokenizer


def _is_own(folder: Path) -> bool:
    return is_run_or_checkpoint(folder) or all((folder / name).exists() for name in (export.STATISTICS, export.CONFIG))


def _from_run(path: Path, lora: LoraConfig, ranks: DistContext, stack: ExitStack) -> OwnWeights:
    folder, record, manifest = stack.enter_context(chosen_checkpoint(path, None, ranks))
    trained = record.config.lora
    return OwnWeights(
        where=str(folder.checkpoint(manifest.step)),
        tensors=saved_tensors(folder, manifest),
        spec=record.policy,
        tokenizer=folder.read_tokenizer(record),
        settings=record.config.flat() | _settings_of(record.policy),
        ancestry=Ancestry(stores=record.trained_on, non_commercial=record.is_non_commercial),
        merged=trained if trained.rank and trained != lora else None,
    )


def _from_export(where: str, folder: Path) -> OwnWeights:
    exported, spec = export.read_export(folder)
    files = [folder / export.WEIGHTS]
    settings = _settings_of(spec)
    training = exported.training
    if export.HEADS in exported.checksums and (folder / export.HEADS).exists():
        export.check_file(folder / export.HEADS, exported)
        files.append(folder / export.HEADS)
    if training.normalisation:
        settings["data.normalisation"] = training.normalisation
    if training.heads:
        settings |= {f"heads.{name}": size for name, size in training.heads}
    return OwnWeights(
        where=where,
        tensors=Tensors(files, prefixes={export.WEIGHTS: "policy."}),
        spec=spec,
        tokenizer=load_tokenizer(str(folder)),
        settings=settings,
        ancestry=Ancestry(stores=training.stores, non_commercial=says_non_commercial(folder / export.CARD)),
    )


def _settings_of(spec: PolicySpec) -> dict[str, Any]:
    arch = spec.architecture
    return {
        **{f"backbone.{name}": size for name, size in arch.backbone},
        **{
            f"model.{name}": getattr(arch, name)
            for name in ("slots", "action_head", "future_scenes", "euler_steps", "time_shift")
        },
        "model.memory": arch.memory_width / arch.backbone.width,
        "data.layout": spec.layout,
        "data.relative_actions": any(origin is not None for origin in spec.relative_to),
    }
