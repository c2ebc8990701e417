"""Joins what a store already holds with what the sources offer. Nothing finished is ever planned again."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from evoscene_pipeline.config.build import BuildConfig
from evoscene_pipeline.plan import changes
from evoscene_pipeline.plan.answers import REMOVED, Answers, settle
from evoscene_pipeline.plan.description import Described, describe
from evoscene_pipeline.plan.scan import ScanResult
from evoscene_pipeline.plan.shards import assign_shards, frames_per_shard
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import FRAMES, Column, Defaults, Episode, Manifest, Settings, Shard
from evoscene_schemas.format.packing import Packing
from evoscene_schemas.storage.folder import Folder
from evoscene_schemas.text import listing


@dataclass(frozen=True)
class Draft:
    """All of a plan that needs no teacher, and so can be refused before any weights are fetched."""

    base: Manifest | None  # What stays of the store.
    added: list[Episode]
    described: Described
    answers: Answers


def make_draft(
    folder: Folder, base: Manifest | None, survey: ScanResult, settings: Settings, request: BuildConfig
) -> Draft:
    """`base` comes from `workspace.load_plan(folder)`."""
    if base:
        base = _without_stale_episodes(folder, base, survey, request)
    answers = settle(base, survey, request)
    described = describe(folder, base, survey, settings, request)
    stored = base.episode_by_name if base else {}
    added = [_with_splits(offer.episode, survey) for name, offer in survey.offers.items() if name not in stored]
    if base:
        defaults = Defaults(
            state=described.robot.state, action=described.robot.action, instruction=settings.instruction
        )
        restores = not request.sources and request.corrections.removed_episodes == "keep"
        episodes = [_with_splits(_as_the_source_has_it(e, survey, answers, restores), survey) for e in base.episodes]
        base = base.replace(episodes=episodes, shards=_for_other_defaults(base, defaults))
    return Draft(base, added, described, answers)


def make_plan(
    folder: Folder, draft: Draft, survey: ScanResult, columns: Mapping[str, Column], shard_megabytes: float
) -> Manifest:
    """`columns` are the teachers that this command runs."""
    base, settings = draft.base, draft.described.settings
    all_columns = _merged_columns(folder, base, columns) if base else dict(columns)

    episodes, shards = (list(base.episodes), list(base.shards)) if base else ([], [])
    packings = [Packing(c.codec, len(settings.views), c.teacher.tokens, c.teacher.width) for c in all_columns.values()]
    dealt = assign_shards(draft.added, settings, frames_per_shard(settings, packings, shard_megabytes))
    first = shards[-1].number + 1 if shards else 0
    shards += [Shard(number=first + position, pieces=tuple(pieces)) for position, pieces in enumerate(dealt)]

    episodes += draft.added
    held, used = {episode.name for episode in episodes}, {episode.source for episode in episodes}
    sources = {source.name: source for source in (base.sources if base else ())} | survey.sources
    order = {name: position for position, name in enumerate(sources)}
    skipped = {name: reason for name, reason in (base.skipped if base else {}).items() if name not in survey.opened}
    skipped |= {name: problem.for_manifest for name, problem in survey.problems.items()}
    return Manifest(
        **vars(draft.described),
        columns=all_columns,
        sources=tuple(s.replace(answers=draft.answers.get(name, {})) for name, s in sources.items() if name in used),
        skipped={name: skipped[name] for name in sorted(skipped) if name not in held},
        episodes=tuple(sorted(episodes, key=lambda episode: (order[episode.source], episode.number))),
        shards=tuple(
            s.replace(tars={c: tar for c, tar in s.tars.items() if c in (FRAMES, *all_columns)}) for s in shards
        ),
        index=base.index if base else (),
    )


def is_current(shard: Shard, column: str) -> bool:
    """Whether a teacher's tar is there, and was made from the frames that the shard has now."""
    return (
        FRAMES in shard.tars and column in shard.tars and shard.tars[column].made_from == (shard.tars[FRAMES].sha256,)
    )


def _without_stale_episodes(folder: Folder, base: Manifest, survey: ScanResult, request: BuildConfig) -> Manifest:
    """An unfinished build lets go of episodes that changed or went away. A finished one refuses the change."""
    indexed = changes.released_shards(base)
    released = {piece.episode for shard in base.shards if shard.number in indexed for piece in shard.pieces}
    comparison = changes.compare(folder, base, survey.offers, request.choices)
    changed = comparison.changed
    if refused := [name for name in changed if name in released]:
        raise EvoSceneError(
            f"The source of {listing(refused)} is not what {folder} was built from: {changed[refused[0]]}. Build into "
            "a new --out. If this is another dataset with the same name, give it through a link with a name of its own."
        )
    base = _without(comparison.plan, changed)
    unbuilt = [piece.episode for shard in base.shards if FRAMES not in shard.tars for piece in shard.pieces]
    absent = dict.fromkeys(name for name in unbuilt if name not in survey.offers)
    if needed := [name for name in absent if name in released]:
        raise EvoSceneError(
            f"{folder} has lost the frames of {listing(needed)}. Give their source too, or download it again."
        )
    reason = "An interrupted build had not finished it, and the next was not given its source"
    return _without(base, absent).replace(skipped=base.skipped | dict.fromkeys(absent, reason))


def _as_the_source_has_it(episode: Episode, survey: ScanResult, answers: Answers, restores: bool) -> Episode:
    """Follows a source's removing of episodes."""
    if episode.name in survey.gone:
        return episode.replace(dropped=answers[episode.source].get(REMOVED) != "keep")
    return (
        episode.replace(dropped=False) if episode.dropped and (restores or episode.name in survey.offers) else episode
    )


def _with_splits(episode: Episode, survey: ScanResult) -> Episode:
    """Only the dataset that held an episode out can take that back."""
    earlier = episode.held_out_by or (episode.source,) * episode.held_out
    splits = dict.fromkeys(earlier, True) | survey.splits.get(episode.name, {})
    holding = sorted(name for name, holds in splits.items() if holds)
    return episode.replace(held_out=bool(holding), held_out_by=holding) if splits else episode


def _for_other_defaults(base: Manifest, defaults: Defaults) -> list[Shard]:
    """Notes in each shard that has been written which columns its JSON holds, unless those are the new defaults."""
    released, shards = changes.released_shards(base), []
    for shard in base.shards:
        is_written = FRAMES in shard.tars or shard.number in released
        written_with = (shard.written_with or base.defaults) if is_written else defaults
        shards.append(shard.replace(written_with=None if written_with == defaults else written_with))
    return shards


def _without(plan: Manifest, names: Collection[str]) -> Manifest:
    shards = []
    for shard in plan.shards:
        pieces = tuple(piece for piece in shard.pieces if piece.episode not in names)
        if pieces:
            shards.append(shard if pieces == shard.pieces else Shard(number=shard.number, pieces=pieces))
    archives = {source.name: source.archive for source in plan.sources}
    emptied = {archives[plan.episode_by_name[name].source] for name in names}  # No longer stored whole.
    return plan.replace(
        shards=shards,
        episodes=[episode for episode in plan.episodes if episode.name not in names],
        sources=[source.replace(archive=None) if source.archive in emptied else source for source in plan.sources],
    )


def _merged_columns(folder: Folder, base: Manifest, columns: Mapping[str, Column]) -> dict[str, Column]:
    released = {part.column for part in base.index}
    merged = {}
    for name, old in base.columns.items():
        if name not in released and not any(name in shard.tars for shard in base.shards):
            continue  # Nothing of it exists yet, so this command decides.
        if name in columns and (differences := column_differences(old, columns[name])):
            remedy = "Build into a new --out" if name in released else f"Or delete {folder}/{name} to start it again"
            raise EvoSceneError(
                f"The {name} column of {folder} was made differently: {'; '.join(differences)}. One column never "
                f"mixes two teachers or codecs, so use the same ones. {remedy}."
            )
        merged[name] = old
    return merged | {name: column for name, column in columns.items() if name not in merged}


def column_differences(old: Column, new: Column) -> list[str]:
    def facts(column: Column) -> dict[str, object]:
        card = column.teacher
        weights = {f"the SHA-256 of the {network} weights": found.sha256 for network, found in card.weights.items()}
        sizes = {"the input size": card.input_size, "the grid": card.grid, "the width": card.width}
        return {"--codec": column.codec, **sizes, **weights, **{f"its {k}": v for k, v in card.preprocessing.items()}}

    before, now = facts(old), facts(new)
    return [
        f"{key} was {before.get(key)} and is {now.get(key)}" for key in before | now if before.get(key) != now.get(key)
    ]
