"""From a preset, a file and `--set` to a checked Config."""

import difflib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.record import Record
from evoscene_trainer.config.presets import PRESETS
from evoscene_trainer.config.schema import FREE_TO_CHANGE, Config, is_among

# What trained weights depend on. A run that starts from them, or continues them, takes these unless they are typed.
INHERITED = ("backbone", "heads", "model.slots", "model.action_head", "model.euler_steps")
INHERITED_DATA = ("data.layout", "data.normalisation", "data.relative_actions")


def preset(name: str) -> Config:
    if name not in PRESETS:
        raise EvoSceneError(f"There is no preset {name!r}.{suggest(name, PRESETS)} Choose from: {', '.join(PRESETS)}.")
    return override(Config(), PRESETS[name])


def override(config: Config, changes: Mapping[str, Any]) -> Config:
    """`changes` has dotted keys. Values may be text: each is read as the type of its setting."""
    flat = config.flat()
    for key in changes:
        if key not in flat:
            raise EvoSceneError(f"There is no setting {key!r}.{suggest(key, flat)} docs/training.md lists them all.")
    if "epochs" in changes:
        flat["steps"] = None
    nested: dict[str, Any] = {}
    for key, value in (flat | dict(changes)).items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        return Config.model_validate(nested)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"][:2]))
        given = f" cannot be {changes[key]!r}" if key in changes else ""
        # A setting of several types has a complaint for each.
        wanted = dict.fromkeys(found["msg"] for found in error.errors() if found["loc"][:2] == first["loc"][:2])
        raise EvoSceneError(f"{key}{given}: {'; or '.join(wanted)}. Give it another value.") from None


def inherit(config: Config, source: Mapping[str, Any], typed: Collection[str]) -> Config:
    """`source` holds the settings of trained weights, as far as they are known."""
    taken = {key: value for key, value in source.items() if is_among(key, (*INHERITED, *INHERITED_DATA))}
    if not (config.model.slots and taken.get("model.slots")):
        taken.pop("model.slots", None)  # Whether there are any is the method, and not a size.
    return override(config, {key: value for key, value in taken.items() if key not in typed})


def kept_from_run(saved: Config, chosen: Config, reached: int) -> dict[str, Any]:
    """What a continuing run has and the preset `chosen` would undo. Only a finished run takes the preset's length."""
    ours, theirs = saved.flat(), chosen.flat()
    kept = {key: value for key, value in ours.items() if is_among(key, FREE_TO_CHANGE) and value != theirs[key]}
    if saved.steps and reached >= saved.steps:
        return {key: value for key, value in kept.items() if key not in ("steps", "epochs")}
    return kept | ({"steps": saved.steps} if "epochs" in kept else {})


def merged(layers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Later layers win, also where one gives the run's length in steps and another in epochs."""
    changes: dict[str, Any] = {}
    for layer in layers:
        if "epochs" in layer:
            changes.pop("steps", None)
        changes |= layer
    return changes


def suggest(mistyped: str, known: Iterable[str]) -> str:
    known = list(known)
    last = mistyped.rpartition(".")[2]
    close = [key for key in known if key.endswith(f".{last}") or key.startswith(f"{mistyped}.")]
    close = close or difflib.get_close_matches(mistyped, known, n=1, cutoff=0.5)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    layers = []
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not text:
            raise EvoSceneError(f"--set {assignment} has no value. Write it as KEY=VALUE.")
        layers.append({key: _value(text, listed=text.startswith("[") and text.endswith("]"))})
    return merged(layers)


def read_file(path: Path) -> dict[str, Any]:
    """YAML or JSON, nested or with dotted keys."""
    data = path.read_bytes()
    try:
        # Nodes keep every value as text. YAML's own types would make 1e-4 a string, and a column named "on" a bool.
        root = yaml.compose(data.decode(json.detect_encoding(data)).expandtabs(4), yaml.BaseLoader)
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise EvoSceneError(f"{path} is neither YAML nor JSON: {error}\nCorrect it and run again.") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise EvoSceneError(f"{path} holds no settings. Write lines such as `optimizer.learning_rate: 1e-4`.")
    changes: dict[str, Any] = {}
    for key, value in _entries(root, "") if root else ():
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


def _entries(mapping: yaml.MappingNode, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, node in mapping.value:
        key = f"{prefix}{name.value}"
        if isinstance(node, yaml.MappingNode):
            yield from _entries(node, f"{key}.")
        else:
            yield (
                key,
                [item.value for item in node.value] if isinstance(node, yaml.SequenceNode) else _value(node.value),
            )


def _value(text: str, listed: bool = False) -> Any:
    if listed:
        return [item.strip(" '\"") for item in text[1:-1].split(",") if item.strip()]
    return None if text.lower() in ("null", "none", "~") else text
