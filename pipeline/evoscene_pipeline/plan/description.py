"""The one description of a store's robot, from the store, the sources and the flags. It refuses what must not mix."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from evoscene_pipeline.config.build import BuildConfig
from evoscene_pipeline.output import state
from evoscene_pipeline.plan.changes import released_shards
from evoscene_pipeline.plan.scan import EpisodeSchema, ScannedEpisode, ScanResult, difference
from evoscene_pipeline.sources import evidence, kinds
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format import mixing
from evoscene_schemas.format.manifest import Flags, Manifest, Settings
from evoscene_schemas.format.mixing import Conflict, Description, Extents
from evoscene_schemas.format.robot import Robot, Signals, combined
from evoscene_schemas.reader.index import Index
from evoscene_schemas.storage.folder import Folder

STORE = "the store"
_APART = "Build them into separate stores"
REMEDIES = {
    "rates": f"{_APART}. If a stated rate is only a label, give the true one with --fps N. To mix them anyway, pass "
    "--mix rates",
    "units": f"Convert one of them, or {_APART.lower()}. To mix them anyway, pass --mix units",
    "names": f"{_APART}, or choose other columns with --state and --action. If they mean the same, pass --mix names",
    "kinds": f"{_APART}. If they are of one kind, say which, as in --kind 0-5=velocity or --kind 0-5=position",
}


@dataclass(frozen=True)
class Described:
    """These become the manifest's fields of the same names."""

    settings: Settings
    robot: Robot
    texts: tuple[str, ...]
    flags: Flags
    found_signals: Signals


@dataclass(frozen=True)
class _Member:
    """The store, or some like episodes of the sources."""

    owner: str
    views: tuple[str, ...]
    robot: Robot  # With what is declared or shown by the numbers.
    texts: tuple[str, ...]
    is_new: bool = False

    def description(self, flags: Flags) -> Description:
        state, action = (
            [dimension for key in keys for dimension in kinds.decided(key, self.robot.signals, flags)]
            for keys in (self.robot.state, self.robot.action)
        )
        return Description(self.owner, state, action)


def describe(
    folder: Folder, base: Manifest | None, survey: ScanResult, settings: Settings, request: BuildConfig
) -> Described:
    """`folder` holds `base`."""
    base = base if base and base.episodes else None
    added = [offer for name, offer in survey.offers.items() if not base or name not in base.episode_by_name]
    members = [*([_store(folder, base, settings, request)] if base else []), *_sources(survey, added)]
    if not members:
        raise EvoSceneError("No episode is left to build.")
    earlier = base.flags if base else Flags()
    common = _common(members, is_named=bool(request.corrections.robot or earlier.robot))
    choices = request.choices
    flags = request.corrections.applied_to(earlier, common.robot).replace(
        instruction=choices.instruction, keep_unqualified=choices.keep_unqualified, red_blue=choices.red_blue
    )
    _refuse(mixing.meaning_conflict([member.description(flags) for member in members], flags.mix))
    if base:
        _check_earlier_flags_fit(members, earlier, flags, request.corrections.alone(flags, common.robot))
        if added:
            _check_one_label_fits(base, added, flags, request)
    if (added or request.corrections.fps) and "rates" not in flags.mix:
        _refuse(mixing.rate_conflict(_rates(base, added, flags, request)))
    signals = {key: kinds.decided(key, common.robot.signals, flags) for key in common.robot.signals}
    robot = common.robot.replace(name=flags.robot or common.robot.name, signals=signals)
    if not base or added or (robot.state, robot.action) != (base.robot.state, base.robot.action):
        extents = list(_extents(folder if base else None, robot, added))  # This also checks that the values are finite.
        if "units" not in flags.mix:
            _refuse(mixing.unit_conflict(extents, common.description(flags)))
    return Described(settings.replace(views=common.views), robot, common.texts, flags, common.robot.signals)


def _refuse(conflict: Conflict | None) -> None:
    if conflict:
        raise EvoSceneError(f"{conflict.text}. {REMEDIES[conflict.topic]}.")


def _store(folder: Folder, base: Manifest, settings: Settings, request: BuildConfig) -> _Member:
    state, action = request.choices.state, request.choices.action
    base.robot.dimensions((*state, *action))  # Refuses a column that it lacks.
    if settings.instruction not in base.texts:
        raise EvoSceneError(
            f"--instruction {settings.instruction} is not among the text columns: {', '.join(base.texts)}."
        )
    robot = base.robot.replace(signals=base.found_signals or base.robot.signals, state=state, action=action)
    if state != base.robot.state:  # The numbers were compared with the old one.
        robot = robot.replace(signals=kinds.without_evidence(robot.signals))
        indexed = released_shards(base)
        shards, index = [shard for shard in base.shards if shard.number in indexed], Index(folder, base)
        episodes = (next(index.source_rows(shards[position])) for position in evidence.spread_out(len(shards)))
        signs = [evidence.gather(rows.signals, robot.signals, state) for rows in episodes]
        robot = robot.replace(signals=kinds.with_evidence(robot, signs))
    return _Member(STORE, base.settings.views, robot, base.texts)


def _sources(survey: ScanResult, added: Sequence[ScannedEpisode]) -> Iterator[_Member]:
    """One for each source. A merged one can have episodes whose actions mean different things, and then gives more."""
    by_source: dict[tuple[str, EpisodeSchema], list[ScannedEpisode]] = defaultdict(list)
    for offer in survey.offers.values():
        by_source[offer.episode.source, offer.scan.form].append(offer)
    growing, seen = {offer.episode.source for offer in added}, set()
    for (source, form), offers in by_source.items():
        signs = {offer.episode.name: offer.scan.signs for offer in offers if offer.scan.signs}
        if not signs and (form, source in growing) in seen:
            continue
        seen.add((form, source in growing))
        alike = evidence.alike(signs, form.action)
        groups = {next(iter(group)): group for group in alike} if len(alike) > 1 else {source: signs}
        for owner, group in groups.items():
            robot = form.robot()
            robot = robot.replace(signals=kinds.with_evidence(robot, list(group.values())))
            yield _Member(owner, form.views, robot, form.texts, is_new=source in growing)


def _common(members: Sequence[_Member], is_named: bool) -> _Member:
    """The views and the robot that all agree on, and the signals and texts that all of them have."""
    first = members[0]
    robot, texts = first.robot, first.texts
    for member in members[1:]:
        other = member.robot.replace(name=None) if is_named else member.robot
        if cause := difference(member.views, other, first.views, robot):
            raise EvoSceneError(
                f"{member.owner} cannot share a store with {first.owner}: {cause}. Or build it into its own --out."
            )
        shared = {key: found for key, found in robot.signals.items() if len(other.signals.get(key, ())) == len(found)}
        signals = {key: combined(found, other.signals[key]) for key, found in shared.items()}
        robot = robot.replace(name=robot.name or other.name, signals=signals)
        texts = tuple(key for key in texts if key in member.texts)
    return _Member(first.owner, first.views, robot, texts)


def _check_earlier_flags_fit(members: Sequence[_Member], earlier: Flags, flags: Flags, now: Flags) -> None:
    """What was said of the store's sources must not hide that a new one is different, unless it is said `now` too."""
    # Taking a kind back says nothing about the new source, whose kind the store would then take on.
    said = {key: earlier.kinds.get(key, {}) | now.kinds.get(key, {}) for key in earlier.kinds | now.kinds}
    flagged, found = members[0].description(flags.replace(kinds=said)), members[0].description(now)
    filled = Description(STORE, combined(found.state, flagged.state), combined(found.action, flagged.action))
    for description in (member.description(now) for member in members if member.is_new):
        if mixing.meaning_conflict([filled, description], flags.mix):
            _refuse(mixing.meaning_conflict([flagged, description], flags.mix))


def _check_one_label_fits(base: Manifest, added: Sequence[ScannedEpisode], flags: Flags, request: BuildConfig) -> None:
    """`--fps` labels a whole store, so it must not reach episodes for which it was not given."""
    if not flags.fps:
        return
    correct = "`evoscene-pipeline build-teachers STORE --out STORE --fps {}`".format
    if not request.corrections.fps:
        if "rates" in flags.mix and (conflict := mixing.rate_conflict(_rates(base, added, flags, request))):
            raise EvoSceneError(f"{conflict.text}, but an earlier --fps would label all alike. Run {correct('auto')}.")
        return
    for rate in {base.flags.fps or episode.fps for episode in base.kept_episodes}:
        if not rate or mixing.rate_conflict({rate: STORE, flags.fps: "--fps"}):
            raise EvoSceneError(
                f"--fps {flags.fps:g} would also relabel the store's episodes, which have "
                f"{f'{rate:.3g} frames/s' if rate else 'no stated rate'}. If it is their rate too, first run "
                f"{correct(f'{flags.fps:g}')}. If not, {_APART.lower()}, or omit --fps and pass --mix rates."
            )


def _rates(
    base: Manifest | None, added: Sequence[ScannedEpisode], flags: Flags, request: BuildConfig
) -> dict[float, str]:
    if isinstance(request.corrections.fps, float):
        return {}
    stored = {episode.fps for episode in base.kept_episodes} if base else set()
    rates = {flags.fps or rate: STORE for rate in stored}
    # An earlier --fps speaks for the rates that were stated then, and for no other.
    rates |= {offer.episode.fps: offer.episode.name for offer in reversed(added) if offer.episode.fps not in stored}
    return {rate: owner for rate, owner in rates.items() if rate}


def _extents(folder: Folder | None, robot: Robot, added: Sequence[ScannedEpisode]) -> Iterator[Extents]:
    if folder and (stored := state.committed(folder)):
        index = Index(folder, stored)
        spans = {episode.name: index.rows_of(episode) for episode in stored.kept_episodes}
        yield Extents.of(STORE, spans, index.signals(robot.state), index.signals(robot.action))
    by_source = defaultdict(list)
    for offer in added:
        by_source[offer.episode.source].append(offer)
    for source, offers in by_source.items():
        bounds = np.stack([offer.scan.bounds for offer in offers])
        yield Extents(source, [offer.episode.name for offer in offers], bounds)
