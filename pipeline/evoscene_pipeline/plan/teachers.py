"""Turns --teacher and --weights into the store's columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from evoscene_pipeline.config.build import BuildConfig
from evoscene_pipeline.plan.planner import is_current
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import FRAMES, INDEX, Column, Manifest, Settings
from evoscene_schemas.format.packing import Codec
from evoscene_schemas.format.teacher import TeacherCard
from evoscene_teachers.builtin import BUILT_IN

if TYPE_CHECKING:
    from evoscene_teachers import Outline

DEFAULT_TEACHERS = ("pi3", "lingbot-depth")


@dataclass(frozen=True)
class TeacherSpec:
    """Holds what a worker needs to load a teacher."""

    reference: str  # As typed after --teacher.
    weights: Mapping[str, str]


def chosen_teachers(config: BuildConfig, existing: Manifest | None, adds_episodes: bool) -> tuple[str, ...]:
    """Returns the teachers to run. Without --teacher, they are the store's that have work to do."""
    if config.teachers:
        return config.teachers
    if not existing or not existing.columns:
        return DEFAULT_TEACHERS
    teachers = []
    for name in existing.columns:
        if name not in BUILT_IN:
            continue  # A store must not be able to make us run code that the user did not name.
        if adds_episodes or not all(is_current(shard, name) for shard in existing.shards):
            teachers.append(name)
    return tuple(teachers)


def check_names(config: BuildConfig) -> "list[Outline]":
    """Refuses a teacher or a network that is mistyped or named twice, with no weights fetched.

    It returns the outline of each teacher.
    """
    # This imports torch, which the checks on the episodes do without.
    from evoscene_teachers import catalogue

    references = dict.fromkeys(config.teachers)
    outlines = [catalogue.outline(reference, config.weights) for reference in references]
    taken_names = {FRAMES, INDEX}
    networks = dict.fromkeys(catalogue.built_in_networks())
    for outline in outlines:
        if outline.name in taken_names:
            raise EvoSceneError(f"The column name {outline.name} is taken. Give your teacher's class another `name`.")
        taken_names.add(outline.name)
        networks |= dict.fromkeys(outline.networks)

    for network in config.weights:
        if network not in networks:
            raise EvoSceneError(f"--weights names no network called {network!r}. Choose from {', '.join(networks)}.")
    return outlines


def outlined_columns(config: BuildConfig, existing: Manifest | None) -> dict[str, Column]:
    """Returns columns that know only their sizes, for a dry run that fetches no weights.

    A column that the store already has is taken to be the same.
    """
    if not config.teachers:
        return {}
    columns = {}
    for outline in check_names(config):
        if existing and outline.name in existing.columns:
            card = existing.columns[outline.name].teacher
        else:
            card = TeacherCard(**outline.model_dump(exclude={"networks"}), weights={}, preprocessing={})
        columns[outline.name] = Column(teacher=card, codec=_codec(config, existing, outline.name))
    return columns


def prepared_columns(
    config: BuildConfig, existing: Manifest | None, settings: Settings
) -> tuple[dict[str, Column], dict[str, TeacherSpec]]:
    """Returns each teacher's column and how to load it, by the column's name.

    Every checkpoint is fetched, checked and hashed here, because a worker that fails to start
    explains nothing.
    """
    if not config.teachers:
        return {}, {}
    import evoscene_teachers

    check_names(config)
    columns = {}
    specs = {}
    for reference in dict.fromkeys(config.teachers):
        description = evoscene_teachers.describe(reference, config.weights, settings.sensor_depth)
        name = description.card.name
        columns[name] = Column(teacher=description.card, codec=_codec(config, existing, name))
        specs[name] = TeacherSpec(reference, description.weights)
    return columns, specs


def _codec(config: BuildConfig, existing: Manifest | None, column: str) -> Codec:
    if config.codec:
        return config.codec
    if existing and column in existing.columns:
        return existing.columns[column].codec
    return "int8"
