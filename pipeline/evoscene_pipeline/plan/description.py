"""Describes a store's robot once, from the store, the sources and the flags, and refuses what must not mix."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from evoscene_pipeline.config.build import BuildConfig
from evoscene_pipeline.output import state
from evoscene_pipeline.plan.changes import committed_shards
from evoscene_pipeline.plan.episode_scan import EpisodeSchema, why_incompatible
from evoscene_pipeline.plan.scan import ScannedEpisode, ScanResult
from evoscene_pipeline.sources import evidence, kinds
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format import mixing
from evoscene_schemas.format.manifest import Flags, Manifest, Settings
from evoscene_schemas.format.mixing import Conflict, Description, Extents
from evoscene_schemas.format.robot import Dimension, Robot, Signals, combined
from evoscene_schemas.reader.index import Index
from evoscene_schemas.storage.folder import Folder

STORE = "the store"
REMEDIES = {
    "rates": (
        "Build them into separate stores. If a stated rate is only a label, give the true one with "
        "--fps N. To mix them anyway, pass --mix rates"
    ),
    "units": "Convert one of them, or build them into separate stores. To mix them anyway, pass --mix units",
    "names": (
        "Build them into separate stores, or choose other columns with --state and --action. If they "
        "mean the same, pass --mix names"
    ),
    "kinds": (
        "Build them into separate stores. If they are of one kind, say which, as in "
        "--kind 0-5=velocity or --kind 0-5=position"
    ),
}


@dataclass(frozen=True)
class StoreDescription:
    """Holds the manifest's fields of the same names."""

    settings: Settings
    robot: Robot
    texts: tuple[str, ...]
    flags: Flags
    found_signals: Signals


@dataclass(frozen=True)
class _Group:
    """Describes episodes that are alike: those of the store, or some of a source."""

    name: str  # For messages.
    views: tuple[str, ...]
    robot: Robot  # With the kinds that are declared, or shown by the numbers.
    texts: tuple[str, ...]
    is_new: bool = False  # Its source adds episodes to the store.

    def description(self, flags: Flags) -> Description:
        """Describes the state and the action, with the names and these flags applied."""
        return Description(self.name, self._decided(self.robot.state, flags), self._decided(self.robot.action, flags))

    def _decided(self, keys: Sequence[str], flags: Flags) -> list[Dimension]:
        dimensions: list[Dimension] = []
        for key in keys:
            dimensions.extend(kinds.decided(key, self.robot.signals, flags))
        return dimensions


def describe_store(
    folder: Folder, existing: Manifest | None, scan: ScanResult, settings: Settings, config: BuildConfig
) -> StoreDescription:
    """Describes the store as it will be after this build. `folder` holds `existing`."""
    if existing and not existing.episodes:
        existing = None
    stored = existing.episode_by_name if existing else {}
    added = [scanned for name, scanned in scan.episodes.items() if name not in stored]
    groups = []
    if existing:
        groups.append(_store_group(folder, existing, settings, config))
    groups.extend(_source_groups(scan, added))
    if not groups:
        raise EvoSceneError("No episode is left to build.")

    corrections = config.corrections
    earlier_flags = existing.flags if existing else Flags()
    common = _merge_groups(groups, has_given_name=bool(corrections.robot or earlier_flags.robot))
    flags = corrections.applied_to(earlier_flags, common.robot).replace(
        instruction=config.read_options.instruction,
        keep_unqualified=config.read_options.keep_unqualified,
        red_blue=config.read_options.red_blue,
    )

    descriptions = [group.description(flags) for group in groups]
    _refuse(mixing.meaning_conflict(descriptions, flags.mix))
    if existing:
        new_flags = corrections.without_earlier(flags, common.robot)
        _check_earlier_flags_fit(groups, earlier_flags, new_flags, flags)
    if existing and added:
        _check_fps_fits_all(existing, added, flags, config)
    if (added or corrections.fps) and "rates" not in flags.mix:
        _refuse(_rate_conflict(existing, added, flags, config))

    signals = {key: kinds.decided(key, common.robot.signals, flags) for key in common.robot.signals}
    robot = common.robot.replace(name=flags.robot or common.robot.name, signals=signals)
    if not existing or added or robot.state != existing.robot.state or robot.action != existing.robot.action:
        # Measuring the extents also checks that the values are finite.
        extents = _store_extents(folder, robot) if existing else []
        extents += _source_extents(added)
        if "units" not in flags.mix:
            _refuse(mixing.unit_conflict(extents, common.description(flags)))

    return StoreDescription(
        settings=settings.replace(views=common.views),
        robot=robot,
        texts=common.texts,
        flags=flags,
        found_signals=common.robot.signals,
    )


def _refuse(conflict: Conflict | None) -> None:
    if conflict:
        raise EvoSceneError(f"{conflict.text}. {REMEDIES[conflict.topic]}.")


def _store_group(folder: Folder, existing: Manifest, settings: Settings, config: BuildConfig) -> _Group:
    options = config.read_options
    existing.robot.dimensions((*options.state, *options.action))  # Refuses a column that the store lacks.
    if settings.instruction not in existing.texts:
        raise EvoSceneError(
            f"--instruction {settings.instruction} is not among the text columns: {', '.join(existing.texts)}."
        )
    signals = existing.found_signals or existing.robot.signals
    robot = existing.robot.replace(signals=signals, state=options.state, action=options.action)
    if options.state != existing.robot.state:  # The numbers were compared with the old state.
        robot = _with_fresh_evidence(folder, existing, robot)
    return _Group(STORE, existing.settings.views, robot, existing.texts)


def _with_fresh_evidence(folder: Folder, existing: Manifest, robot: Robot) -> Robot:
    """Works out the kinds again, from the stored rows of the first episode in some shards."""
    robot = robot.replace(signals=kinds.without_evidence(robot.signals))
    committed = committed_shards(existing)
    shards = [shard for shard in existing.shards if shard.number in committed]
    index = Index(folder, existing)
    signs = []
    for position in evidence.spread_out(len(shards)):
        rows = next(index.source_rows(shards[position]))
        signs.append(evidence.gather(rows.signals, robot.signals, robot.state))
    return robot.replace(signals=kinds.with_evidence(robot, signs))


def _source_groups(scan: ScanResult, added: Sequence[ScannedEpisode]) -> Iterator[_Group]:
    """Yields a group for each source, or several if it merges episodes whose actions differ in meaning."""
    batches: dict[tuple[str, EpisodeSchema], list[ScannedEpisode]] = defaultdict(list)
    for scanned in scan.episodes.values():
        batches[scanned.episode.source, scanned.scan.schema].append(scanned)
    growing_sources = {scanned.episode.source for scanned in added}

    seen = set()
    for (source, schema), episodes in batches.items():
        is_new = source in growing_sources
        signs = {scanned.episode.name: scanned.scan.signs for scanned in episodes if scanned.scan.signs}
        if not signs and (schema, is_new) in seen:
            continue  # It would only repeat an earlier group.
        seen.add((schema, is_new))

        alike = evidence.group_alike(signs, schema.action)
        if len(alike) <= 1:
            yield _source_group(source, schema, signs, is_new)
            continue
        for group_signs in alike:
            first_episode = next(iter(group_signs))
            yield _source_group(first_episode, schema, group_signs, is_new)


def _source_group(name: str, schema: EpisodeSchema, signs: dict[str, evidence.Signs], is_new: bool) -> _Group:
    robot = schema.robot()
    robot = robot.replace(signals=kinds.with_evidence(robot, list(signs.values())))
    return _Group(name, schema.views, robot, schema.texts, is_new)


def _merge_groups(groups: Sequence[_Group], has_given_name: bool) -> _Group:
    """Returns the views and the robot that all agree on, with the signals and texts that all have.

    If the user has given the robot's name, the sources' own names need not agree.
    """
    first = groups[0]
    robot = first.robot
    texts = first.texts
    for group in groups[1:]:
        other = group.robot.replace(name=None) if has_given_name else group.robot
        cause = why_incompatible(group.views, other, first.views, robot)
        if cause:
            raise EvoSceneError(
                f"{group.name} cannot share a store with {first.name}: {cause}. Or build it into its own --out."
            )
        signals = {}
        for key, dimensions in robot.signals.items():
            if len(other.signals.get(key, ())) == len(dimensions):
                signals[key] = combined(dimensions, other.signals[key])
        robot = robot.replace(name=robot.name or other.name, signals=signals)
        texts = tuple(key for key in texts if key in group.texts)
    return _Group(first.name, first.views, robot, texts)


def _check_earlier_flags_fit(groups: Sequence[_Group], earlier: Flags, new: Flags, merged: Flags) -> None:
    """Refuses a new source whose difference is hidden only by what was said of the store's sources.

    `earlier` are the store's flags, `new` are this command's alone, and `merged` are both together.
    """
    # Taking a kind back says nothing about the new source, whose kind the store would then take on.
    kinds_ever_given = {}
    for key in earlier.kinds | new.kinds:
        kinds_ever_given[key] = earlier.kinds.get(key, {}) | new.kinds.get(key, {})
    store = groups[0]
    with_all_flags = store.description(merged.replace(kinds=kinds_ever_given))
    with_new_flags = store.description(new)
    filled_in = Description(
        STORE,
        combined(with_new_flags.state, with_all_flags.state),
        combined(with_new_flags.action, with_all_flags.action),
    )
    for group in groups:
        if not group.is_new:
            continue
        source = group.description(new)
        if mixing.meaning_conflict([filled_in, source], merged.mix):
            _refuse(mixing.meaning_conflict([with_all_flags, source], merged.mix))


def _check_fps_fits_all(existing: Manifest, added: Sequence[ScannedEpisode], flags: Flags, config: BuildConfig) -> None:
    """Refuses an --fps that would reach episodes for which it was not given, as it labels a whole store."""
    if not flags.fps:
        return
    is_from_earlier_command = not config.corrections.fps
    if is_from_earlier_command:
        conflict = _rate_conflict(existing, added, flags, config) if "rates" in flags.mix else None
        if conflict:
            raise EvoSceneError(
                f"{conflict.text}, but an earlier --fps would label all alike. Run {_fps_command('auto')}."
            )
        return

    stored_rates = {existing.flags.fps or episode.fps for episode in existing.kept_episodes}
    for rate in stored_rates:
        if rate and not mixing.rate_conflict({rate: STORE, flags.fps: "--fps"}):
            continue
        given = f"{flags.fps:g}"
        stored = f"{rate:.3g} frames/s" if rate else "no stated rate"
        raise EvoSceneError(
            f"--fps {given} would also relabel the store's episodes, which have {stored}. If it is "
            f"their rate too, first run {_fps_command(given)}. If not, build them into separate "
            "stores, or omit --fps and pass --mix rates."
        )


def _fps_command(value: str) -> str:
    return f"`evoscene-pipeline build-teachers STORE --out STORE --fps {value}`"


def _rate_conflict(
    existing: Manifest | None, added: Sequence[ScannedEpisode], flags: Flags, config: BuildConfig
) -> Conflict | None:
    if isinstance(config.corrections.fps, float):
        return None  # This command gives all episodes one rate.
    stated_in_store = {episode.fps for episode in existing.kept_episodes} if existing else set()
    owners: dict[float, str] = {}  # For each rate, who has it.
    for stated in stated_in_store:
        rate = flags.fps or stated
        if rate:
            owners[rate] = STORE
    for scanned in reversed(added):  # So that each rate ends up with its first episode.
        rate = scanned.episode.fps
        # An earlier --fps speaks for the rates that were stated then, and for no other.
        if rate and rate not in stated_in_store:
            owners[rate] = scanned.episode.name
    return mixing.rate_conflict(owners)


def _store_extents(folder: Folder, robot: Robot) -> list[Extents]:
    """Measures the range of values in the finished store, if there is one."""
    manifest = state.committed(folder)
    if not manifest:
        return []
    index = Index(folder, manifest)
    rows = {episode.name: index.rows_of(episode) for episode in manifest.kept_episodes}
    return [Extents.of(STORE, rows, index.signals(robot.state), index.signals(robot.action))]


def _source_extents(added: Sequence[ScannedEpisode]) -> list[Extents]:
    by_source = defaultdict(list)
    for scanned in added:
        by_source[scanned.episode.source].append(scanned)
    extents = []
    for source, episodes in by_source.items():
        names = [scanned.episode.name for scanned in episodes]
        bounds = np.stack([scanned.scan.bounds for scanned in episodes])
        extents.append(Extents(source, names, bounds))
    return extents
