"""`build-teachers`: check everything, plan, run the two stages, commit."""

import shutil
import sys
import tempfile
from collections.abc import Container, Mapping, Set
from dataclasses import replace
from pathlib import Path

import xxhash

from evoscene_pipeline.config.build import BuildConfig
from evoscene_pipeline.executors.executor import Executor
from evoscene_pipeline.output import state
from evoscene_pipeline.output.copy_store import adopt, split_sources
from evoscene_pipeline.plan.estimate import count_frames, gpu_needs, sample_records, tar_bytes
from evoscene_pipeline.plan.planner import is_current, make_draft, make_plan
from evoscene_pipeline.plan.scan import Problem, ScanResult, describe_problems, scan_sources
from evoscene_pipeline.plan.teachers import chosen_teachers, prepared_columns
from evoscene_pipeline.sources.discovery import Finder
from evoscene_pipeline.stages.job import BuildJob
from evoscene_pipeline.tools.summary import dimension_lines, lost_columns
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.chunks import usable_starts
from evoscene_schemas.format.manifest import FRAMES, WORKSPACE, Manifest, Settings
from evoscene_schemas.storage.folder import Folder
from evoscene_schemas.text import listing, readable_size
from evoscene_schemas.writer.receipts import RECEIPTS, commit

DISK_SAMPLES, DISK_MARGIN = 6, 1.03


def build(request: BuildConfig) -> Manifest:
    folder = Folder(request.out)
    state.check_destination(folder)
    source_store, sources = split_sources(request.sources)
    request = replace(request, sources=sources)
    with state.writing(folder), Executor(request.use_ray, request.ray_address, request.gpus) as runner:
        if source_store:
            adopt(source_store, folder)
        base = state.load_plan(folder)
        request = request.continuing(base)
        settings = request.settings(base.settings if base else None)
        scratch = _scratch(request, folder)
        found = examine(request, base, settings, scratch)
        draft = make_draft(folder, base, found, settings, request)
        request = replace(request, teachers=chosen_teachers(request, draft.base, bool(draft.added)))
        on_cluster = bool(request.ray_address)
        gpus = _local_gpus() if request.teachers and not on_cluster else 0  # A cluster's workers each check their own.
        columns, recipes = prepared_columns(request, base, settings)
        while True:
            plan = make_plan(folder, draft, found, columns, request.shard_megabytes)
            entries = {name: offer.entry for name, offer in found.offers.items()}
            job = BuildJob(folder.address, plan, entries, request.choices, recipes, on_cluster, request.compile)
            check_other_columns(folder, plan, recipes.keys())
            if draft.added:
                say("\n".join([*dimension_lines(plan.robot), *lost_columns(draft.base, plan)]))
            _check_room(folder, job, found)
            if job.todo() and (gpus or on_cluster) and request.gpus != 0:
                say(gpu_needs(plan))
            state.save_plan(folder, plan)
            bad_episodes = runner.run(job)
            base = state.load_plan(folder)
            if not bad_episodes:
                break
            set_aside(request, found, bad_episodes)
            draft = make_draft(folder, base, found, settings, request)
        manifest = _finish(folder, base, recipes)
        shutil.rmtree(scratch, ignore_errors=True)
        state.clear(folder)
    return manifest


def examine(request: BuildConfig, base: Manifest | None, settings: Settings, scratch: Path) -> ScanResult:
    """Finds and checks the episodes, and stops unless the build can go ahead."""
    is_whole = base and not base.skipped and all(FRAMES in shard.tars for shard in base.shards)
    archives = {source.archive for source in base.sources if source.archive} if base and is_whole else set()
    choices, removed = (
        request.choices,
        request.corrections.removed_episodes or (base.flags.removed_episodes if base else None),
    )
    finder = Finder(
        request.selection,
        scratch,
        ascii((choices.cameras, choices.keep_unqualified, choices.red_blue, removed)),
        archives,
        removed,
    )
    found = scan_sources(finder.find(request.sources), request.selection, choices, settings, base)
    for note in found.notes:
        say(f"note: {note}")
    _report(request, found, found.problems)
    if not base and not found.offers:
        raise EvoSceneError("--episodes matches no episode in these archives. Check their numbering.")
    if not base and not any(
        usable_starts(offer.scan.usable, settings.horizon).any() for offer in found.offers.values()
    ):
        raise EvoSceneError(
            f"No episode has {settings.horizon} qualified frames in a row, so there is nothing to train on. Give other "
            "episodes, or pass --keep-unqualified."
        )
    return found


def say(message: str) -> None:
    print(message, file=sys.stderr)


def _local_gpus() -> int:
    from evoscene_schemas.devices import gpu_count  # It imports torch, which the checks on the episodes do without.

    return gpu_count()


def _scratch(request: BuildConfig, folder: Folder) -> Path:
    """By default beside the shards, where there is room and where a cluster's workers can see it."""
    if request.scratch is None and folder.is_local:
        return Path(folder.full(f"{WORKSPACE}/unpacked"))
    name = f"evoscene-{xxhash.xxh3_64_hexdigest(folder.address.encode())}"
    return (request.scratch or Path(tempfile.gettempdir())).expanduser().resolve() / name


def _report(request: BuildConfig, found: ScanResult, problems: Mapping[str, Problem]) -> None:
    if not problems:
        return
    lines = describe_problems(problems)
    if not found.offers:
        raise EvoSceneError(f"No episode can be built:\n{lines}")
    if not request.skip_bad_episodes:
        raise EvoSceneError(
            f"Some episodes cannot be built:\n{lines}\nRepair or replace those files, or pass --skip-bad-episodes to "
            f"build the other {len(found.offers)} episodes. Finished shards are kept."
        )
    say(f"Skipping, as the manifest will record:\n{lines}")


def set_aside(request: BuildConfig, found: ScanResult, causes: Mapping[str, str]) -> None:
    """For damage that only decoding shows."""
    offers = {name: found.offers.pop(name) for name in sorted(causes)}
    problems = {name: Problem.at(offer.place, offer.episode.source, causes[name]) for name, offer in offers.items()}
    found.problems |= problems
    _report(request, found, problems)


def check_other_columns(folder: Folder, plan: Manifest, running: Set[str]) -> None:
    """A column that this command does not run must be whole already, if only in the manifest of a partial download."""
    manifest = state.committed(folder)
    released = {shard.number: shard for shard in manifest.shards} if manifest else {}
    for column in plan.columns.keys() - running:
        if any(column not in shard.tars | released.get(shard.number, shard).tars for shard in plan.shards):
            drop = "" if manifest and column in manifest.columns else f" Or delete {folder}/{column} to give it up."
            raise EvoSceneError(
                f"{folder} has a column {column}, which needs work too. Give a --teacher for each of its columns: "
                f"{', '.join(plan.columns)}.{drop}"
            )


def _check_room(folder: Folder, job: BuildJob, found: ScanResult) -> None:
    shards = job.todo()
    if not shards or not folder.is_local:
        return
    names = {piece.episode for shard in shards if FRAMES not in shard.tars for piece in shard.pieces}
    offers = [offer for name, offer in found.offers.items() if name in names]
    record_bytes = sample_records(offers, job.choices, job.plan.settings, DISK_SAMPLES).mean_bytes
    sizes = (
        (shard, tar_bytes(job.plan, *count_frames(job.plan, shard, found.offers), record_bytes)) for shard in shards
    )
    needed = sum(by_column[column] for shard, by_column in sizes for column in job.missing(shard))
    free = shutil.disk_usage(folder.root).free
    if needed * DISK_MARGIN > free:
        raise EvoSceneError(
            f"The build needs about {readable_size(needed)}, and {folder} has {readable_size(free)} free. Make room, or use a "
            "larger --stride or --codec int4; --dry-run shows what each saves."
        )
    say(f"{len(shards)} of {len(job.plan.shards)} shards to build, about {readable_size(needed)}.")


def _finish(folder: Folder, plan: Manifest | None, built: Container[str]) -> Manifest:
    """Trusts only receipts. Tars that a partial download lacks keep their place in the manifest."""
    manifest = state.committed(folder)
    released = {shard.number: shard.tars for shard in manifest.shards} if manifest else {}
    if plan is None:
        raise EvoSceneError(f"The workers' shards did not arrive in {folder}. Use storage that all nodes share.")
    shards = []
    for shard in plan.shards:
        kept = {column: tar for column, tar in released.get(shard.number, {}).items() if column not in built}
        tars = kept | shard.tars
        shard = shard.replace(tars={column: tars[column] for column in plan.all_columns if column in tars})
        if stale := [column for column in plan.columns if not is_current(shard, column)]:
            raise EvoSceneError(
                f"Shard {shard.number} of {folder} still needs {listing(stale)}. Run the command again, with a "
                "--teacher for each, on storage that all nodes share."
            )
        shards.append(shard)
    plan = plan.replace(shards=shards)
    return manifest if manifest and plan == manifest and not folder.list(RECEIPTS) else commit(folder, plan)
