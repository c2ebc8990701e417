"""Finds the normalisation that starting weights were trained with, where it still applies."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.robot import Dimension, are_unnamed_alike, plain_name
from evoscene_trainer.config.schema import Config, Normalisation
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.statistics import EPSILON, KeptScales, Scale, scale_between
from evoscene_trainer.policy.normalisation import Vector
from evoscene_trainer.weights.origin import LINGBOT_STATISTICS, Origin, OwnWeights

LINGBOT_SETTINGS = "lingbotvla_cli.yaml"  # LingBot-VLA's trainer leaves this three folders above hf_ckpt.
REMEDY = "Give the right file with --set init.statistics=FILE, or fit new statistics with init.statistics=new."
Table = Mapping[str, Mapping[str, Any]]


def kept_statistics(
    origin: Origin | None, corpus: Corpus, config: Config, relative_to: Sequence[int | None]
) -> KeptScales | None:
    """Returns the scales that `init.statistics` asks for, or None if all are to be fitted to the data."""
    choice = config.init.statistics
    if choice == "new":
        return None
    if choice != "source":
        kept = _from_file(Path(choice).expanduser(), corpus, config)
        if kept is None:
            raise EvoSceneError(f"{choice} describes a robot with other dimensions than the stores have. {REMEDY}")
        return kept
    if origin is None:
        return None
    if isinstance(origin, OwnWeights):
        return _from_own_weights(origin, corpus, config, relative_to)
    file = _file_of_fine_tune(origin.path)
    return _from_file(file, corpus, config) if file else None


def _from_own_weights(
    origin: OwnWeights, corpus: Corpus, config: Config, relative_to: Sequence[int | None]
) -> KeptScales | None:
    spec = origin.spec
    method = config.data.normalisation
    if spec.robot and corpus.robot and spec.robot != corpus.robot:
        return None
    if origin.settings.get("data.normalisation", method) != method:
        return None
    state = _scales_if_alike(spec.state, corpus.state.dimensions)
    action = _scales_if_alike(spec.action, corpus.action.dimensions)
    for index in range(len(action)):
        was_relative = spec.relative_to[index] is not None
        is_relative = relative_to[index] is not None
        if was_relative != is_relative:  # The range of a move says nothing of the range of a position.
            action[index] = None
    return KeptScales(state, action) if state or action else None


def _scales_if_alike(trained: Vector, dimensions: Sequence[Dimension]) -> list[Scale | None]:
    same_names = list(map(plain_name, trained.dimensions)) == list(map(plain_name, dimensions))
    if same_names or are_unnamed_alike(trained.dimensions, dimensions):
        return list(zip(trained.centre, trained.spread, strict=True))
    return []


def _file_of_fine_tune(weights: Path) -> Path | None:
    folder = weights.absolute() if weights.is_dir() else weights.absolute().parent
    if (folder / LINGBOT_STATISTICS).is_file():
        return folder / LINGBOT_STATISTICS
    settings = folder.parent.parent.parent / LINGBOT_SETTINGS
    if not settings.is_file():
        return None
    try:
        name = yaml.load(settings.read_bytes(), yaml.BaseLoader)["data"]["norm_stats_file"]
    except (yaml.YAMLError, KeyError, TypeError):
        raise EvoSceneError(f"{settings} names no data.norm_stats_file. {REMEDY}") from None
    # The name is relative to where that trainer ran, which is usually above its output.
    for base in (*settings.parents, Path()):
        if (base / name).is_file():
            return base / name
    raise EvoSceneError(f"{settings} says that these weights were trained with {name}, which is not here. {REMEDY}")


def _from_file(path: Path, corpus: Corpus, config: Config) -> KeptScales | None:
    """Reads LingBot-VLA's statistics. Returns None if they are another robot's."""
    method = config.data.normalisation
    if method == "minmax" or config.data.relative_actions:
        raise EvoSceneError(
            f"{path} has statistics for absolute actions, under bounds_99 or meanstd. Train with those settings, or "
            "fit new statistics with --set init.statistics=new."
        )
    try:
        table = json.loads(path.read_bytes())["norm_stats"]
        state = _vector_scales(table, ("observation.state", "state"), corpus.state.dimensions, method)
        action = _vector_scales(table, ("action", "actions"), corpus.action.dimensions, method)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise EvoSceneError(f"{path} holds no statistics of LingBot-VLA's ({error!r}). {REMEDY}") from None
    return KeptScales(state, action) if state and action else None


def _vector_scales(
    table: Table, keys: Sequence[str], dimensions: Sequence[Dimension], method: Normalisation
) -> list[Scale]:
    """A file lists a whole vector, or else the arms and the grippers apart."""
    for key in keys:
        if key in table:
            return _without_padding(_entry_scales(table[key], method), len(dimensions))
    arms = _entry_scales(table[f"{keys[0]}.arm.position"], method)
    grippers = _entry_scales(table[f"{keys[0]}.effector.position"], method)
    if len(arms) + len(grippers) != len(dimensions):
        return []
    gripper_count = sum(dimension.kind == "gripper" for dimension in dimensions)
    if len(grippers) != gripper_count:
        raise EvoSceneError(
            f"The weights' statistics have {len(grippers)} grippers, and the stores {gripper_count}. Name them "
            "with `evoscene-pipeline build-teachers STORE --out STORE --kind 6=gripper`, or set init.statistics=new."
        )
    scales = []
    for dimension in dimensions:
        remaining = grippers if dimension.kind == "gripper" else arms
        scales.append(remaining.pop(0))
    return scales


def _without_padding(scales: list[Scale], width: int) -> list[Scale]:
    """Returns none at all unless there are `width` scales, followed by nothing but zeros."""
    rest_is_zeros = all(abs(centre) + spread <= EPSILON for centre, spread in scales[width:])
    return scales[:width] if len(scales) >= width and rest_is_zeros else []


def _entry_scales(entry: Mapping[str, Any], method: Normalisation) -> list[Scale]:
    first, second = ("mean", "std") if method == "meanstd" else ("q01", "q99")
    columns = np.array([entry[first], entry[second]], float)
    if columns.ndim != 2 or not np.isfinite(columns).all():
        raise ValueError("each entry must be a list of finite numbers")
    if method == "meanstd":
        return [(mean, deviation + EPSILON) for mean, deviation in columns.T.tolist()]
    return [scale_between(low, high) for low, high in columns.T.tolist()]
