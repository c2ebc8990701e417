"""Reads released weights in their official layouts: LingBot-VLA, its fine-tunes, and Qwen2.5-VL."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError
from tokenizers import Tokenizer

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.config.schema import Config
from evoscene_trainer.objective.heads import STATISTICS
from evoscene_trainer.policy.architecture import Backbone
from evoscene_trainer.policy.prompt import parse_tokenizer
from evoscene_trainer.runs.fetching import fetch
from evoscene_trainer.runs.tensors import Tensors

QWEN = "Qwen/Qwen2.5-VL-3B-Instruct"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
DEPTH_QUERIES = 8  # Per view, in the -depth weights' prefix.
Shapes = Mapping[str, Sequence[int]]

_VISION = r"(?:model\.qwenvl_with_expert\.qwenvl\.|model\.|)visual\."
_LANGUAGE = r"model\.(?:qwenvl_with_expert\.qwenvl\.model\.|language_model\.|)"
_DEPTH = r"model\.depth_align_head\.projector\."
RENAMES = {
    _VISION + r"patch_embed\.proj\.weight": "policy.vision.patch_weight",
    _VISION: "policy.vision.",
    _LANGUAGE + r"(?=(layers|norm|embed_tokens)\.)": "policy.",
    r"model\.qwenvl_with_expert\.qwen_expert\.model\.": "policy.expert.",
    r"model\.(?=state_proj|action_)": "policy.expert.",
    _DEPTH + r"layers\.0\.0\.": "depth_head.reader.",
    _DEPTH + r"layers\.0\.1\.": "depth_head.reader.mlp.",
    _DEPTH: "depth_head.",
}
RAW_DEPTH_OUTPUT = ("depth_head.proj_out.", "depth_head.norm_out.")
SKIPPED = ("lm_head.weight",)  # The policy writes no text.
# May be wider here than in the checkpoint. Zeros fill the rest, which leaves the outputs as they were.
_WIDENED = re.compile(r"policy\.(vision\.blocks\.\d+\.mlp|expert\.(state_proj|action_in_proj|action_out_proj))\.")
_VLM = re.compile(r"policy\.(vision|embed_tokens|layers|norm)\.(?!.*\.lora_)")
_EXPERT = re.compile(r"policy\.expert\.(?!scene_|outlook)")


def our_name(key: str) -> str:
    """Translates a released checkpoint's key into the name of our weight."""
    for pattern, replacement in RENAMES.items():
        prefix = re.match(pattern, key)
        if prefix:
            return replacement + key[prefix.end() :]
    return key


@dataclass(frozen=True)
class Match:
    """How a checkpoint's tensors line up with a model's weights."""

    loaded: dict[str, str]  # The checkpoint's key, by our name.
    skipped: list[str]
    new: list[str]

    def describe(self, where: str) -> str:
        new = [name for name in self.new if not name.endswith(STATISTICS)]
        loaded_modules = {name.partition(".")[0] for name in self.loaded}
        return (
            f"Loaded {len(self.loaded):,} tensors from {where}.\n"
            f"Skipped: {summarise(self.skipped) or 'none'}.\n"
            f"Newly initialised: {summarise(new, in_detail=loaded_modules) or 'none'}."
        )


def fits_into(name: str, saved: Sequence[int], wanted: Sequence[int]) -> bool:
    """Tells whether a saved tensor can fill a weight, exactly or with zeros around it."""
    if list(saved) == list(wanted):
        return True
    if len(saved) != len(wanted) or not _WIDENED.match(name):
        return False
    return all(size <= room for size, room in zip(saved, wanted, strict=True))


def match(saved: Shapes, wanted: Shapes, where: str) -> Match:
    """Accounts for every tensor of the checkpoint and of the model, or refuses."""
    keys = {our_name(key): key for key in saved if key not in SKIPPED}

    def fits(name: str) -> bool:
        return name in wanted and fits_into(name, saved[keys[name]], wanted[name])

    # The depth head is only a warm start. Its last layers give raw features, and ours gives standardised ones.
    keys = {name: key for name, key in keys.items() if not name.startswith(RAW_DEPTH_OUTPUT)}
    # The rest is left when this run has no such head, or one of other sizes.
    depth_head = [name for name in keys if name.startswith("depth_head.")]
    if not all(map(fits, depth_head)):
        for name in depth_head:
            del keys[name]
    has_expert = any(map(_EXPERT.match, keys))
    new = [name for name in wanted if name not in keys]
    faults = {
        "lacks": [name for name in new if _VLM.match(name) or (has_expert and _EXPERT.match(name))],
        "has unknown tensors": [key for name, key in keys.items() if name not in wanted],
        "has the wrong shape for": [key for name, key in keys.items() if name in wanted and not fits(name)],
    }
    problems = [f"{fault} {summarise(names)}" for fault, names in faults.items() if names]
    if problems:
        raise _not_supported(where, "; ".join(problems))
    return Match(loaded=keys, skipped=sorted(saved.keys() - keys.values()), new=new)


def backbone_of(saved: Shapes, config: Config, where: str) -> Backbone:
    """Reads the network's sizes from its tensors' shapes, since a released config.json does not describe it."""
    shapes = {our_name(key).removeprefix("policy."): shape for key, shape in saved.items()}
    init = config.init

    def depth(stack: str) -> int:
        return len({name.removeprefix(stack).partition(".")[0] for name in shapes if name.startswith(stack)})

    sizes = init.model_dump(include={"head_size", "vision_heads", "vision_full_layers"})
    sizes["vision_layers"] = depth("vision.blocks.")
    sizes["layers"] = depth("layers.")
    sizes["prompt_gap"] = DEPTH_QUERIES if depth("depth_head.") else 0
    try:
        sizes["vision_mlp"], sizes["vision_width"] = shapes["vision.blocks.0.mlp.up_proj.weight"]
        sizes["vocabulary"], sizes["width"] = shapes["embed_tokens.weight"]
        sizes["mlp"] = shapes["layers.0.mlp.up_proj.weight"][0]
        sizes["heads"] = shapes["layers.0.self_attn.q_proj.weight"][0] / init.head_size
        sizes["kv_heads"] = shapes["layers.0.self_attn.k_proj.weight"][0] / init.head_size
        if depth("expert."):
            sizes["expert_mlp"], sizes["expert_width"] = shapes["expert.layers.0.mlp.up_proj.weight"]
            sizes["state_width"] = shapes["expert.state_proj.weight"][1]
            sizes["action_width"] = shapes["expert.action_in_proj.weight"][1]
        return config.backbone.replace(**sizes)
    except KeyError as error:
        raise _not_supported(where, f"lacks {error}") from None
    except ValidationError:
        raise EvoSceneError(
            f"The heads of {where} are not those of the released models. Give its own with --set init.head_size=N, "
            "init.vision_heads=N and init.vision_full_layers=A,B."
        ) from None


class Pretrained(Tensors):
    """A released checkpoint."""

    def __init__(self, where: str, path: Path) -> None:
        """`path` is where the files of `where` lie on this machine."""
        try:
            super().__init__(_weight_files(path))
        except (SafetensorError, OSError, ValueError, KeyError) as error:
            raise EvoSceneError(
                f"{where} holds no readable weights ({error}). Set init.weights to a run, an exported policy, a whole "
                f".safetensors file, or a folder with {WEIGHTS} or {INDEX}; a LingBot fine-tune has it in hf_ckpt."
            ) from None
        self.where = where
        self.path = path

    def backbone(self, config: Config) -> Backbone:
        return backbone_of(self.shapes, config, self.where)

    def match(self, wanted: Shapes) -> Match:
        return match(self.shapes, wanted, self.where)


def _weight_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not (path / INDEX).exists():
        return [path / WEIGHTS]
    file_of_tensor = json.loads((path / INDEX).read_bytes())["weight_map"]
    return [path / name for name in set(file_of_tensor.values())]


def load_tokenizer(where: str) -> Tokenizer:
    """Loads a tokenizer.json from a file, a folder or the Hub."""
    path = fetch(where, ["tokenizer.json"], "Set init.tokenizer to a Hub id, a folder or a file")
    file = path if path.is_file() else path / "tokenizer.json"
    try:
        return parse_tokenizer(file.read_text(encoding="utf-8-sig"))
    except Exception as error:  # The tokenizers library raises no narrower type.
        raise EvoSceneError(f"{path} holds no tokenizer ({error}). Set init.tokenizer to a tokenizer.json.") from None


def summarise(names: Iterable[str], in_detail: Collection[str] = ()) -> str:
    """Lists tensor names briefly, with a count in place of a module's many.

    A module `in_detail` is listed by its parts, since only some of them are meant.
    """
    groups: dict[str, list[str]] = {}
    for name in names:
        levels = 2 if name.partition(".")[0] in in_detail else 1
        if name.startswith("policy."):
            levels = 3
        module = "LoRA's adapters" if ".lora_" in name else ".".join(name.split(".")[:levels]) + ".*"
        groups.setdefault(module, []).append(name)
    parts = []
    for module, members in groups.items():
        parts += members if len(members) <= 2 else [f"{module} ({len(members)})"]
    return ", ".join(parts)


def _not_supported(where: str, problem: str) -> EvoSceneError:
    return EvoSceneError(
        f"{where} {problem}. Set init.weights to a whole checkpoint of LingBot-VLA (the first version) or Qwen2.5-VL."
    )
