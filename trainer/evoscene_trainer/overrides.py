"""From a preset, a file and `--set` to a checked Config."""

import difflib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.config import Config
from evoscene_trainer.presets import PRESETS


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


def suggest(mistyped: str, known: Iterable[str]) -> str:
    known = list(known)
    last = mistyped.rpartition(".")[2]
    close = [key for key in known if key.endswith(f".{last}") or key.startswith(f"{mistyped}.")]
    close = close or difflib.get_close_matches(mistyped, known, n=1, cutoff=0.5)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not text:
            raise EvoSceneError(f"--set {assignment} has no value. Write it as KEY=VALUE.")
        changes[key] = _value(text, listed=text.startswith("[") and text.endswith("]"))
    return changes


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
        changes[key] = value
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
    return None if text.lower() in ("null", "none", "~", "") else text
