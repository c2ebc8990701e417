"""From --teacher and --weights to the store's columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from evoscene_pipeline.config.build import BuildConfig
from evoscene_pipeline.plan.planner import is_current
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import FRAMES, INDEX, Column, Manifest, Settings
from evoscene_schemas.format.packing import Codec
from evoscene_schemas.format.teacher import TeacherCard

if TYPE_CHECKING:
    from evoscene_teachers import Outline

DEFAULT_TEACHERS = ("pi3", "lingbot-depth")
_BUILT_IN_NETWORKS = ("pi3", "pi3x", "lingbot-depth", "moge", "dinov2")


def chosen_teachers(request: BuildConfig, base: Manifest | None, adds_episodes: bool) -> tuple[str, ...]:
    """Left out, they are the store's built-in teachers that have work to do. Code is never run on a store's word."""
    if request.teachers or not (base and base.columns):
        return request.teachers or DEFAULT_TEACHERS
    built_in = [name for name in base.columns if name in _BUILT_IN_NETWORKS]
    return tuple(
        name for name in built_in if adds_episodes or not all(is_current(shard, name) for shard in base.shards)
    )


def check_names(request: BuildConfig) -> "list[Outline]":
    """Refuses a teacher or a network that is mistyped or named twice, with no weights fetched."""
    import evoscene_teachers  # It imports torch, which the checks on the episodes do without.

    outlines = [evoscene_teachers.outline(name, request.weights) for name in dict.fromkeys(request.teachers)]
    names = [outline.name for outline in outlines]
    if clashes := {name for name in names if names.count(name) > 1 or name in (FRAMES, INDEX)}:
        raise EvoSceneError(f"The column name {clashes.pop()} is taken. Give your teacher's class another `name`.")
    networks = dict.fromkeys([*_BUILT_IN_NETWORKS, *(network for outline in outlines for network in outline.networks)])
    if unknown := [network for network in request.weights if network not in networks]:
        raise EvoSceneError(f"--weights names no network called {unknown[0]!r}. Choose from {', '.join(networks)}.")
    return outlines


def outlined_columns(request: BuildConfig, base: Manifest | None) -> dict[str, Column]:
    """Sizes alone. A column that the store has is taken to be the same."""
    columns = {}
    for outline in check_names(request) if request.teachers else ():
        card = TeacherCard(**outline.model_dump(exclude={"networks"}), weights={}, preprocessing={})
        stored = base.columns.get(card.name) if base else None
        columns[card.name] = Column(teacher=stored.teacher if stored else card, codec=_codec(request, base, card.name))
    return columns


def prepared_columns(
    request: BuildConfig, base: Manifest | None, settings: Settings
) -> tuple[dict[str, Column], dict[str, TeacherSpec]]:
    """Fetches, checks and hashes every checkpoint here, because a worker that fails to start explains nothing."""
    if not request.teachers:
        return {}, {}
    import evoscene_teachers

    check_names(request)
    columns, recipes = {}, {}
    for reference in dict.fromkeys(request.teachers):
        found = evoscene_teachers.describe(reference, request.weights, settings.sensor_depth)
        columns[found.card.name] = Column(teacher=found.card, codec=_codec(request, base, found.card.name))
        recipes[found.card.name] = TeacherSpec(reference, found.weights)
    return columns, recipes


def _codec(request: BuildConfig, base: Manifest | None, column: str) -> Codec:
    return request.codec or (base.columns[column].codec if base and column in base.columns else "int8")


@dataclass(frozen=True)
class TeacherSpec:
    reference: str  # As typed after --teacher.
    weights: Mapping[str, str]
