"""Joins what a store already holds with what the sources offer. Nothing finished is planned again.

It works in two steps. `make_draft` does all that needs no teacher, so that a mistake is refused
before any weights are fetched. `make_plan` then adds the teachers' columns and the new shards.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from evoscene_pipeline.config.build import BuildConfig
from evoscene_pipeline.plan import changes
from evoscene_pipeline.plan.answers import REMOVED, Answers, collect_answers
from evoscene_pipeline.plan.description import StoreDescription, describe_store
from evoscene_pipeline.plan.scan import ScanResult
from evoscene_pipeline.plan.shards import assign_shards, frames_per_shard
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import FRAMES, Column, Defaults, Episode, Manifest, Settings, Shard, Source
from evoscene_schemas.format.packing import Packing
from evoscene_schemas.storage.folder import Folder
from evoscene_schemas.text import listing


@dataclass(frozen=True)
class Draft:
    """Holds the part of a plan that needs no teacher."""

    existing: Manifest | None  # What stays of the existing store.
    added: list[Episode]
    description: StoreDescription
    answers: Answers


def make_draft(
    folder: Folder, existing: Manifest | None, scan: ScanResult, settings: Settings, config: BuildConfig
) -> Draft:
    """Decides which episodes the store keeps and gains. `existing` comes from `state.load_plan(folder)`."""
    if existing:
        existing = _without_stale_episodes(folder, existing, scan, config)
    answers = collect_answers(existing, scan, config)
    description = describe_store(folder, existing, scan, settings, config)

    stored = existing.episode_by_name if existing else {}
    added = []
    for name, scanned in scan.episodes.items():
        if name not in stored:
            added.append(_with_splits(scanned.episode, scan))

    if existing:
        restores_dropped = not config.sources and config.corrections.removed_episodes == "keep"
        episodes = []
        for episode in existing.episodes:
            episode = _with_removal(episode, scan, answers, restores_dropped)
            episodes.append(_with_splits(episode, scan))
        robot = description.robot
        defaults = Defaults(state=robot.state, action=robot.action, instruction=settings.instruction)
        existing = existing.replace(episodes=episodes, shards=_shards_under_defaults(existing, defaults))
    return Draft(existing, added, description, answers)


def make_plan(
    folder: Folder, draft: Draft, scan: ScanResult, columns: Mapping[str, Column], shard_megabytes: float
) -> Manifest:
    """Returns the manifest that the build works towards. `columns` are the teachers that it runs."""
    existing = draft.existing
    all_columns = _merged_columns(folder, existing, columns) if existing else dict(columns)

    shards = []
    episodes = []
    if existing:
        shards = [_with_only_columns(shard, all_columns) for shard in existing.shards]
        episodes = list(existing.episodes)
    first_number = shards[-1].number + 1 if shards else 0
    shards += _new_shards(draft, all_columns, shard_megabytes, first_number)
    episodes += draft.added

    sources = _merged_sources(draft, scan, episodes)
    source_order = {source.name: position for position, source in enumerate(sources)}
    episodes.sort(key=lambda episode: (source_order[episode.source], episode.number))
    description = draft.description
    return Manifest(
        settings=description.settings,
        robot=description.robot,
        texts=description.texts,
        columns=all_columns,
        sources=tuple(sources),
        skipped=_merged_skipped(existing, scan, episodes),
        episodes=tuple(episodes),
        shards=tuple(shards),
        index=existing.index if existing else (),
        flags=description.flags,
        found_signals=description.found_signals,
    )


def is_current(shard: Shard, column: str) -> bool:
    """Tells whether a teacher's tar is there, and was made from the frames that the shard has now."""
    if FRAMES not in shard.tars or column not in shard.tars:
        return False
    return shard.tars[column].made_from == (shard.tars[FRAMES].sha256,)


def column_differences(old: Column, new: Column) -> list[str]:
    """Lists the ways in which two columns' teachers or codecs differ, for a message."""
    before = _column_facts(old)
    now = _column_facts(new)
    differences = []
    for fact in before | now:
        if before.get(fact) != now.get(fact):
            differences.append(f"{fact} was {before.get(fact)} and is {now.get(fact)}")
    return differences


def _column_facts(column: Column) -> dict[str, object]:
    card = column.teacher
    facts: dict[str, object] = {
        "--codec": column.codec,
        "the input size": card.input_size,
        "the grid": card.grid,
        "the width": card.width,
    }
    for network, weights in card.weights.items():
        facts[f"the SHA-256 of the {network} weights"] = weights.sha256
    for step, value in card.preprocessing.items():
        facts[f"its {step}"] = value
    return facts


def _without_stale_episodes(folder: Folder, existing: Manifest, scan: ScanResult, config: BuildConfig) -> Manifest:
    """Drops the unfinished episodes that have changed or gone away. For a finished one, it refuses."""
    committed_shards = changes.committed_shards(existing)
    committed = set(_episodes_in([shard for shard in existing.shards if shard.number in committed_shards]))

    comparison = changes.compare(folder, existing, scan.episodes, config.read_options)
    refused = [name for name in comparison.changed if name in committed]
    if refused:
        raise EvoSceneError(
            f"The source of {listing(refused)} is not what {folder} was built from: "
            f"{comparison.changed[refused[0]]}. Build into a new --out. If this is another dataset "
            "with the same name, give it through a link with a name of its own."
        )
    plan = _without_episodes(comparison.plan, comparison.changed)

    without_frames = _episodes_in([shard for shard in plan.shards if FRAMES not in shard.tars])
    without_source = [name for name in without_frames if name not in scan.episodes]
    lost = [name for name in without_source if name in committed]
    if lost:
        raise EvoSceneError(
            f"{folder} has lost the frames of {listing(lost)}. Give their source too, or download it again."
        )
    reason = "An interrupted build had not finished it, and the next was not given its source"
    skipped = plan.skipped | dict.fromkeys(without_source, reason)
    return _without_episodes(plan, set(without_source)).replace(skipped=skipped)


def _episodes_in(shards: Sequence[Shard]) -> list[str]:
    """Names each episode that has a piece in these shards, once and in order."""
    names = []
    for shard in shards:
        names += [piece.episode for piece in shard.pieces]
    return list(dict.fromkeys(names))


def _without_episodes(plan: Manifest, names: Collection[str]) -> Manifest:
    shards = []
    for shard in plan.shards:
        pieces = tuple(piece for piece in shard.pieces if piece.episode not in names)
        if pieces == shard.pieces:
            shards.append(shard)
        elif pieces:  # Its tars no longer fit, so it starts again without them.
            shards.append(Shard(number=shard.number, pieces=pieces))

    # An archive that loses an episode is no longer stored whole, and must be unpacked again.
    archive_by_source = {source.name: source.archive for source in plan.sources}
    incomplete_archives = {archive_by_source[plan.episode_by_name[name].source] for name in names}
    sources = []
    for source in plan.sources:
        if source.archive in incomplete_archives:
            source = source.replace(archive=None)
        sources.append(source)

    episodes = [episode for episode in plan.episodes if episode.name not in names]
    return plan.replace(shards=shards, episodes=episodes, sources=sources)


def _with_removal(episode: Episode, scan: ScanResult, answers: Answers, restores_dropped: bool) -> Episode:
    """Drops an episode that its source has removed, and restores one that is back."""
    if episode.name in scan.gone:
        return episode.replace(dropped=answers[episode.source].get(REMOVED) != "keep")
    if episode.dropped and (restores_dropped or episode.name in scan.episodes):
        return episode.replace(dropped=False)
    return episode


def _with_splits(episode: Episode, scan: ScanResult) -> Episode:
    """Updates which datasets hold an episode out. Only the dataset that did so can take that back."""
    earlier = episode.held_out_by
    if episode.held_out and not earlier:
        earlier = (episode.source,)
    splits = dict.fromkeys(earlier, True) | scan.splits.get(episode.name, {})
    if not splits:
        return episode
    held_out_by = sorted(dataset for dataset, holds_out in splits.items() if holds_out)
    return episode.replace(held_out=bool(held_out_by), held_out_by=held_out_by)


def _shards_under_defaults(existing: Manifest, defaults: Defaults) -> list[Shard]:
    """Notes in each written shard which columns its JSON holds, unless those are the new defaults."""
    committed = changes.committed_shards(existing)
    shards = []
    for shard in existing.shards:
        is_written = FRAMES in shard.tars or shard.number in committed
        written_with = shard.written_with or existing.defaults
        is_outdated = is_written and written_with != defaults
        shards.append(shard.replace(written_with=written_with if is_outdated else None))
    return shards


def _merged_columns(folder: Folder, existing: Manifest, columns: Mapping[str, Column]) -> dict[str, Column]:
    """Returns the store's columns and then the new ones. It refuses to continue one with another teacher."""
    committed = {part.column for part in existing.index}
    merged = {}
    for name, stored in existing.columns.items():
        is_started = name in committed or any(name in shard.tars for shard in existing.shards)
        if not is_started:
            continue  # Nothing of it exists yet, so this command decides.
        differences = column_differences(stored, columns[name]) if name in columns else []
        if differences:
            remedy = "Build into a new --out" if name in committed else f"Or delete {folder}/{name} to start it again"
            raise EvoSceneError(
                f"The {name} column of {folder} was made differently: {'; '.join(differences)}. One "
                f"column never mixes two teachers or codecs, so use the same ones. {remedy}."
            )
        merged[name] = stored
    for name, column in columns.items():
        merged.setdefault(name, column)
    return merged


def _with_only_columns(shard: Shard, columns: Collection[str]) -> Shard:
    tars = {column: tar for column, tar in shard.tars.items() if column in (FRAMES, *columns)}
    return shard.replace(tars=tars)


def _new_shards(draft: Draft, columns: Mapping[str, Column], megabytes: float, first_number: int) -> list[Shard]:
    settings = draft.description.settings
    packings = []
    for column in columns.values():
        packings.append(Packing(column.codec, len(settings.views), column.teacher.tokens, column.teacher.width))
    limit = frames_per_shard(settings, packings, megabytes)
    shards = []
    for number, pieces in enumerate(assign_shards(draft.added, settings, limit), start=first_number):
        shards.append(Shard(number=number, pieces=tuple(pieces)))
    return shards


def _merged_sources(draft: Draft, scan: ScanResult, episodes: Sequence[Episode]) -> list[Source]:
    """Lists the store's sources and then the new ones, without those that have no episode."""
    by_name = {}
    if draft.existing:
        by_name = {source.name: source for source in draft.existing.sources}
    by_name |= scan.sources
    used = {episode.source for episode in episodes}
    sources = []
    for name, source in by_name.items():
        if name in used:
            sources.append(source.replace(answers=draft.answers.get(name, {})))
    return sources


def _merged_skipped(existing: Manifest | None, scan: ScanResult, episodes: Sequence[Episode]) -> dict[str, str]:
    """Returns the reason for all that is left out, by name, from earlier builds and from this one."""
    reasons = {}
    if existing:
        reasons = {name: reason for name, reason in existing.skipped.items() if name not in scan.rechecked}
    for name, problem in scan.problems.items():
        reasons[name] = problem.for_manifest
    for episode in episodes:
        reasons.pop(episode.name, None)
    return dict(sorted(reasons.items()))
