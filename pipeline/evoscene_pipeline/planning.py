"""Joins what a store already holds with what the sources offer. Nothing finished is ever planned again."""

from collections.abc import Collection, Iterator, Mapping

from evoscene_pipeline import sharding
from evoscene_pipeline.episodes import content_digest
from evoscene_pipeline.survey import Offer, Survey, difference
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.folder import Folder
from evoscene_schemas.manifest import FRAMES, Column, Manifest, Settings, Shard
from evoscene_schemas.packing import Packing
from evoscene_schemas.robot import Robot

NAMED_IN_A_MESSAGE = 5


def make_plan(
    folder: Folder,
    base: Manifest | None,
    survey: Survey,
    settings: Settings,
    columns: Mapping[str, Column],
    shard_megabytes: float,
) -> Manifest:
    """`base` comes from `workspace.load_plan`, and `columns` are the teachers that this command runs."""
    if base:
        base = _without_stale_episodes(folder, base, survey)
    settings, robot, texts = _common_form(base, survey, settings)
    all_columns = _merged_columns(folder, base, columns) if base else dict(columns)

    episodes, shards = (list(base.episodes), list(base.shards)) if base else ([], [])
    added = [offer.episode for name, offer in survey.offers.items() if not base or name not in base.episode_by_name]
    packings = [Packing(c.codec, len(settings.views), c.teacher.tokens, c.teacher.width) for c in all_columns.values()]
    dealt = sharding.deal(added, settings, sharding.frames_per_shard(settings, packings, shard_megabytes))
    first = shards[-1].number + 1 if shards else 0
    shards += [Shard(number=first + position, pieces=tuple(pieces)) for position, pieces in enumerate(dealt)]

    episodes += added
    held, used = {episode.name for episode in episodes}, {episode.source for episode in episodes}
    sources = {source.name: source for source in (base.sources if base else ())} | survey.sources
    order = {name: position for position, name in enumerate(sources)}
    skipped = {name: reason for name, reason in (base.skipped if base else {}).items() if name not in survey.opened}
    skipped |= {name: problem.for_manifest for name, problem in survey.problems.items()}
    return Manifest(
        settings=settings,
        robot=robot,
        texts=texts,
        columns=all_columns,
        sources=tuple(source for name, source in sources.items() if name in used),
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


def listing(names: Collection[str]) -> str:
    more = len(names) - NAMED_IN_A_MESSAGE
    return ", ".join(list(names)[:NAMED_IN_A_MESSAGE]) + (f" and {more} more" if more > 0 else "")


def _without_stale_episodes(folder: Folder, base: Manifest, survey: Survey) -> Manifest:
    """An unfinished build lets go of episodes that changed or went away. A finished one refuses the change."""
    indexed = {number for part in base.index if part.column == FRAMES for number in part.shards}
    released = {piece.episode for shard in base.shards if shard.number in indexed for piece in shard.pieces}
    changed = dict(_changes(folder, base, survey.offers))
    if refused := [name for name in changed if name in released]:
        raise EvoSceneError(
            f"The source of {listing(refused)} is not what {folder} was built from: {changed[refused[0]]}. Build into "
            "a new --out. If this is another dataset with the same name, give it through a link with a name of its own."
        )
    base = _without(base, changed)
    unbuilt = [piece.episode for shard in base.shards if FRAMES not in shard.tars for piece in shard.pieces]
    absent = dict.fromkeys(name for name in unbuilt if name not in survey.offers)
    if needed := [name for name in absent if name in released]:
        raise EvoSceneError(
            f"{folder} has lost the frames of {listing(needed)}. Give their source too, or download it again."
        )
    reason = "An interrupted build had not finished it, and the next was not given its source"
    return _without(base, absent).replace(skipped=base.skipped | dict.fromkeys(absent, reason))


def _changes(folder: Folder, base: Manifest, offers: Mapping[str, Offer]) -> Iterator[tuple[str, str]]:
    cameras, written = {source.name: source.cameras for source in base.sources}, folder.list(FRAMES)
    for shard in base.shards:
        for position, piece in enumerate(shard.pieces):
            stored, offer = base.episode_by_name[piece.episode], offers.get(piece.episode)
            if offer is None:
                continue
            if stored.length != offer.episode.length:
                yield stored.name, f"it had {stored.length} rows and has {offer.episode.length}"
            elif stored.fingerprint != offer.episode.fingerprint:
                before, now = cameras[stored.source], dict(offer.scan.form.cameras)
                rows = "its rows, its text, --keep-unqualified or the sizes of its files have changed"
                yield stored.name, rows if before == now else f"its cameras were {before} and are {now}"
            elif FRAMES in shard.tars and shard.path(FRAMES) in written:
                # Reading every source again would take long, so only files touched since are compared in full.
                files, since = offer.scan.files, written[shard.path(FRAMES)].mtime_ns
                touched = any(file.stat().st_ctime_ns >= since for file in files)
                if touched and content_digest(files) != shard.tars[FRAMES].made_from[position]:
                    yield stored.name, f"the contents of {listing([file.name for file in files])} have changed"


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


def _common_form(base: Manifest | None, survey: Survey, settings: Settings) -> tuple[Settings, Robot, tuple[str, ...]]:
    """The views and the robot that all episodes agree on, and the signals and texts that all of them have."""
    forms = {offer.scan.form: offer.episode.source for offer in survey.offers.values()}
    members = [(source, form.views, form.robot(), form.texts) for form, source in forms.items()]
    if base and base.episodes:
        members.insert(0, ("the store", base.settings.views, base.robot, base.texts))
    if not members:
        raise EvoSceneError("No episode is left to build.")
    first, views, robot, texts = members[0]
    for source, other_views, other, other_texts in members[1:]:
        if cause := difference(other_views, other, views, robot):
            raise EvoSceneError(f"{source} cannot share a store with {first}: {cause}. Or build it into its own --out.")
        signals = {key: found for key, found in robot.signals.items() if len(other.signals.get(key, ())) == len(found)}
        robot = robot.replace(name=robot.name or other.name, signals=signals)
        texts = tuple(key for key in texts if key in other_texts)
    return settings.replace(views=views), robot, texts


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
