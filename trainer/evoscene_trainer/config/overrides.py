"""Makes a checked Config from a preset, settings files, `--set`, and what a run inherits."""

import difflib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.record import Record
from evoscene_trainer.config.presets import PRESETS, RECIPE
from evoscene_trainer.config.schema import FREE_TO_CHANGE, Config, is_among

# What trained weights depend on. A run that starts from them, or continues them, takes these unless they are typed.
INHERITED = (
    "backbone",
    "heads",
    "model.slots",
    "model.action_head",
    "model.future_scenes",
    "model.memory",
    "model.euler_steps",
    "model.time_shift",
    "data.layout",
    "data.normalisation",
    "data.relative_actions",
)


def preset(name: str) -> Config:
    """Returns the settings of a named preset."""
    if name not in PRESETS:
        raise EvoSceneError(f"There is no preset {name!r}.{_suggest(name, PRESETS)} Choose from: {', '.join(PRESETS)}.")
    return override(Config(), PRESETS[name])


def override(config: Config, changes: Mapping[str, Any]) -> Config:
    """Applies changes that have dotted keys. A value may be text, which is read as the type of its setting."""
    flat = config.flat()
    for key in changes:
        if key not in flat:
            raise EvoSceneError(f"There is no setting {key!r}.{_suggest(key, flat)} docs/training.md lists them all.")
    if "epochs" in changes:
        flat["steps"] = None
    flat.update(changes)
    try:
        return Config.model_validate(_nested(flat))
    except ValidationError as error:
        raise _invalid_setting(error, changes) from None


def inherit(config: Config, source: Mapping[str, Any], typed: Collection[str]) -> Config:
    """Takes over the settings of trained weights, as far as `source` knows them and the user has not typed others."""
    inherited = {}
    for key, value in source.items():
        if is_among(key, INHERITED) and key not in typed:
            inherited[key] = value
    if not (config.model.slots and inherited.get("model.slots")):
        inherited.pop("model.slots", None)  # Whether there are any is the method, and not a size.
    if config.model.slots and not source.get("model.slots"):  # Weights without slots have no scenes.
        inherited.pop("model.future_scenes", None)
        inherited.pop("model.memory", None)
    return override(config, inherited)


def without_recipe(config: Config, typed: Collection[str]) -> Config:
    """Takes back what a preset has gained since recipe 1, apart from what the user has typed."""
    settings = config.flat()
    untyped = [key for key in RECIPE if key not in typed]
    if any(settings[key] != RECIPE[key] for key in untyped):  # This preset has not taken the recipe.
        return config
    defaults = Config().flat()
    return override(config, {key: defaults[key] for key in untyped})


def kept_from_run(saved: Config, chosen: Config, reached_step: int, recipe: int) -> dict[str, Any]:
    """Returns the settings of a continuing run that the preset `chosen` would undo.

    Only a finished run takes the preset's length. A run of recipe 1 never takes what the presets have gained since.
    """
    preset_values = chosen.flat()
    kept = {}
    for key, value in saved.flat().items():
        is_kept = is_among(key, FREE_TO_CHANGE) or (recipe == 1 and key in RECIPE)
        if is_kept and value != preset_values[key]:
            kept[key] = value
    if saved.steps and reached_step >= saved.steps:
        kept.pop("steps", None)
        kept.pop("epochs", None)
    elif "epochs" in kept:
        kept["steps"] = saved.steps  # Or `override` would clear it.
    return kept


def merged(layers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Joins layers of changes. Later ones win, also where one gives the run's length in steps and another in epochs."""
    changes: dict[str, Any] = {}
    for layer in layers:
        if "epochs" in layer:
            changes.pop("steps", None)
        changes |= layer
    return changes


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Reads the KEY=VALUE texts of `--set`. Values stay text, since only their setting knows their type."""
    layers = []
    for assignment in assignments:
        key, _, text = assignment.partition("=")
        text = text.strip()
        if not text:
            raise EvoSceneError(f"--set {assignment} has no value. Write it as KEY=VALUE.")
        is_list = text.startswith("[") and text.endswith("]")
        layers.append({key.strip(): _list_items(text) if is_list else _text_or_none(text)})
    return merged(layers)


def read_file(path: Path) -> dict[str, Any]:
    """Reads a settings file in YAML or JSON, nested or with dotted keys."""
    changes: dict[str, Any] = {}
    for key, value in _file_entries(path):
        if key in changes:
            raise EvoSceneError(f"{path} sets {key} twice. Remove one of the two.")
        if value != "":
            changes[key] = value
        elif not isinstance(getattr(Config(), key, None), Record):  # A section's lines may all be commented out.
            raise EvoSceneError(
                f"{path} gives {key} no value. Give it one, write null to clear it, or remove the line."
            )
    if changes.get("steps") and "epochs" in changes:
        raise EvoSceneError(f"{path} sets both steps and epochs, and only one can end the run. Remove the other.")
    return changes


def _nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        if section:
            nested.setdefault(section, {})[name] = value
        else:
            nested[name] = value
    return nested


def _invalid_setting(error: ValidationError, changes: Mapping[str, Any]) -> EvoSceneError:
    location = error.errors()[0]["loc"][:2]
    key = ".".join(map(str, location))
    given = f" cannot be {changes[key]!r}" if key in changes else ""
    # A setting of several types has a complaint for each.
    complaints = [problem["msg"] for problem in error.errors() if problem["loc"][:2] == location]
    return EvoSceneError(f"{key}{given}: {'; or '.join(dict.fromkeys(complaints))}. Give it another value.")


def _suggest(mistyped: str, known: Collection[str]) -> str:
    last_part = mistyped.rpartition(".")[2]
    close = [key for key in known if key.endswith(f".{last_part}") or key.startswith(f"{mistyped}.")]
    close = close or difflib.get_close_matches(mistyped, known, n=1, cutoff=0.5)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def _file_entries(path: Path) -> Iterator[tuple[str, Any]]:
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data)).expandtabs(4)
        # Nodes keep every value as text. YAML's own types would make 1e-4 a string, and a column named "on" a bool.
        root = yaml.compose(text, yaml.BaseLoader)
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise EvoSceneError(f"{path} is neither YAML nor JSON: {error}\nCorrect it and run again.") from None
    if isinstance(root, yaml.MappingNode):
        yield from _entries(root, prefix="")
    elif root is not None:
        raise EvoSceneError(f"{path} holds no settings. Write lines such as `optimizer.learning_rate: 1e-4`.")


def _entries(mapping: yaml.MappingNode, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, node in mapping.value:
        key = f"{prefix}{name.value}"
        if isinstance(node, yaml.MappingNode):
            yield from _entries(node, f"{key}.")
        elif isinstance(node, yaml.SequenceNode):
            yield key, [item.value for item in node.value]
        else:
            yield key, _text_or_none(node.value)


def _list_items(text: str) -> list[str]:
    return [item.strip(" '\"") for item in text[1:-1].split(",") if item.strip()]


def _text_or_none(text: str) -> str | None:
    return None if text.lower() in ("null", "none", "~") else text
