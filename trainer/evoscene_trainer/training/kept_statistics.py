"""The normalisation that starting weights were trained with, where it still applies."""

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
from evoscene_trainer.data.statistics import EPSILON, Kept, Scale, between
from evoscene_trainer.policy.normalisation import Vector
from evoscene_trainer.weights.origin import LINGBOT_STATISTICS, Origin, OwnWeights

LINGBOT_SETTINGS = "lingbotvla_cli.yaml"  # Its trainer leaves this three folders above hf_ckpt.
REMEDY = "Give the right file with --set init.statistics=FILE, or fit new statistics with init.statistics=new."
Table = Mapping[str, Mapping[str, Any]]


def kept_statistics(
    origin: Origin | None, corpus: Corpus, config: Config, relative_to: Sequence[int | None]
) -> Kept | None:
    choice = config.init.statistics
    if choice == "new":
        return None
    if choice == "source" and isinstance(origin, OwnWeights):
        return _from_own(origin, corpus, config, relative_to)
    if choice != "source":
        if kept := _from_file(Path(choice).expanduser(), corpus, config):
            return kept
        raise EvoSceneError(f"{choice} describes a robot with other dimensions than the stores have. {REMEDY}")
    file = None if origin is None or isinstance(origin, OwnWeights) else _brought_file(origin.path)
    return _from_file(file, corpus, config) if file else None


def _from_own(origin: OwnWeights, corpus: Corpus, config: Config, relative_to: Sequence[int | None]) -> Kept | None:
    spec, method = origin.spec, config.data.normalisation
    is_other_robot = spec.robot and corpus.robot and spec.robot != corpus.robot
    if is_other_robot or origin.settings.get("data.normalisation", method) != method:
        return None
    state, action = _scales(spec.state, corpus.state.dimensions), _scales(spec.action, corpus.action.dimensions)
    if action:  # The range of a move says nothing of the range of a position.
        pairs = zip(action, spec.relative_to, relative_to, strict=True)
        action = [scale if (before is None) == (now is None) else None for scale, before, now in pairs]
    return Kept(state, action) if state or action else None


def _scales(trained: Vector, dimensions: Sequence[Dimension]) -> list[Scale | None]:
    """None at all, unless the dimensions are the same ones."""
    names = [list(map(plain_name, side)) for side in (trained.dimensions, dimensions)]
    if names[0] != names[1] and not are_unnamed_alike(trained.dimensions, dimensions):
        return []
    return list(zip(trained.centre, trained.spread, strict=True))


def _brought_file(weights: Path) -> Path | None:
    folder = weights.absolute() if weights.is_dir() else weights.absolute().parent
    if (folder / LINGBOT_STATISTICS).is_file():
        return folder / LINGBOT_STATISTICS
    settings = folder.parent.parent.parent / LINGBOT_SETTINGS
    if not settings.is_file():
        return None
    try:
        named = yaml.load(settings.read_bytes(), yaml.BaseLoader)["data"]["norm_stats_file"]
    except (yaml.YAMLError, KeyError, TypeError):
        raise EvoSceneError(f"{settings} names no data.norm_stats_file. {REMEDY}") from None
    # It is relative to where their trainer ran, which is usually above its output.
    if found := next((base / named for base in (*settings.parents, Path()) if (base / named).is_file()), None):
        return found
    raise EvoSceneError(f"{settings} says that these weights were trained with {named}, which is not here. {REMEDY}")


def _from_file(path: Path, corpus: Corpus, config: Config) -> Kept | None:
    """None if it is of another robot."""
    method = config.data.normalisation
    if method == "minmax" or config.data.relative_actions:
        raise EvoSceneError(
            f"{path} has statistics for absolute actions, under bounds_99 or meanstd. Train with those settings, or "
            "fit new statistics with --set init.statistics=new."
        )
    try:
        table = json.loads(path.read_bytes())["norm_stats"]
        state = _listed(table, ("observation.state", "state"), corpus.state.dimensions, method)
        action = _listed(table, ("action", "actions"), corpus.action.dimensions, method)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise EvoSceneError(f"{path} holds no statistics of LingBot-VLA's ({error!r}). {REMEDY}") from None
    return Kept(state, action) if state and action else None


def _listed(table: Table, keys: Sequence[str], dimensions: Sequence[Dimension], method: Normalisation) -> list[Scale]:
    """A file lists a whole vector, perhaps padded with zeros, or else the arms and the grippers apart."""
    if whole := [key for key in keys if key in table]:
        scales = _entry(table[whole[0]], method)
        is_padded = all(abs(centre) + spread <= EPSILON for centre, spread in scales[len(dimensions) :])
        return scales[: len(dimensions)] if len(scales) >= len(dimensions) and is_padded else []
    arms, grippers = (_entry(table[f"{keys[0]}.{part}.position"], method) for part in ("arm", "effector"))
    gripping = [dimension.kind == "gripper" for dimension in dimensions]
    if len(arms) + len(grippers) != len(dimensions):
        return []
    if len(grippers) != sum(gripping):
        raise EvoSceneError(
            f"The weights' statistics have {len(grippers)} grippers, and the stores {sum(gripping)}. Name them "
            "with `evoscene-pipeline build-teachers STORE --out STORE --kind 6=gripper`, or set init.statistics=new."
        )
    return [(grippers if grips else arms).pop(0) for grips in gripping]


def _entry(entry: Mapping[str, Any], method: Normalisation) -> list[Scale]:
    columns = np.array([entry[name] for name in (("mean", "std") if method == "meanstd" else ("q01", "q99"))], float)
    if columns.ndim != 2 or not np.isfinite(columns).all():
        raise ValueError("each entry must be a list of finite numbers")
    return [(a, b + EPSILON) if method == "meanstd" else between(a, b) for a, b in columns.T.tolist()]
