"""`build-teachers`: turns episodes into a store.

    check the episodes ─▶ plan the shards ─▶ decode the frames ─▶ run the teachers ─▶ commit

All that can be refused cheaply is refused before any weights are fetched.
"""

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
from evoscene_pipeline.output.copy_store import copy_store, split_sources
from evoscene_pipeline.plan.estimate import count_frames, gpu_needs, sample_records, tar_bytes
from evoscene_pipeline.plan.planner import is_current, make_draft, make_plan
from evoscene_pipeline.plan.scan import Problem, ScanResult, describe_problems, scan_sources
from evoscene_pipeline.plan.teachers import chosen_teachers, prepared_columns
from evoscene_pipeline.sources.discovery import Finder
from evoscene_pipeline.stages.job import BuildJob
from evoscene_pipeline.tools.summary import dimension_lines, lost_column_lines
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.chunks import usable_starts
from evoscene_schemas.format.manifest import FRAMES, WORKSPACE, Manifest, Settings, Tar
from evoscene_schemas.storage.folder import Folder
from evoscene_schemas.text import listing, readable_size
from evoscene_schemas.writer.commit import commit
from evoscene_schemas.writer.receipts import RECEIPTS

DISK_SAMPLES = 6  # Frames that are encoded to estimate the size of the images.
DISK_MARGIN = 1.03


def build(config: BuildConfig) -> Manifest:
    """Builds a new store, or continues or extends the one at `config.out`, and returns its manifest."""
    config, folder, source_store = prepare(config)
    with state.writing(folder), Executor(config.use_ray, config.ray_address, config.gpus) as executor:
        if source_store:
            copy_store(source_store, folder)
        existing = state.load_plan(folder)
        config, settings = inherit_settings(config, existing)
        scratch = _scratch_folder(config, folder)
        scan = check_episodes(config, existing, settings, scratch)
        manifest = _build_shards(config, folder, existing, settings, scan, executor)
        shutil.rmtree(scratch, ignore_errors=True)
        state.clear_workspace(folder)
    return manifest


def _build_shards(
    config: BuildConfig,
    folder: Folder,
    existing: Manifest | None,
    settings: Settings,
    scan: ScanResult,
    executor: Executor,
) -> Manifest:
    """Plans the shards, runs both stages on them, and commits the result."""
    draft = make_draft(folder, existing, scan, settings, config)
    config = replace(config, teachers=chosen_teachers(config, draft.existing, bool(draft.added)))
    uses_gpus = _will_use_gpus(config)
    columns, teachers = prepared_columns(config, existing, settings)

    # Some damage shows only when an episode is decoded. The shards are then planned again without that episode.
    while True:
        plan = make_plan(folder, draft, scan, columns, config.shard_megabytes)
        job = BuildJob(
            store=folder.address,
            plan=plan,
            episode_refs={name: scanned.entry for name, scanned in scan.episodes.items()},
            options=config.read_options,
            teachers=teachers,
            on_cluster=bool(config.ray_address),
            compile=config.compile,
        )
        check_other_columns(folder, plan, teachers.keys())
        if draft.added:
            _say("\n".join([*dimension_lines(plan.robot), *lost_column_lines(draft.existing, plan)]))
        _check_disk_space(folder, job, scan)
        if uses_gpus and job.unfinished_shards():
            _say(gpu_needs(plan))

        state.save_plan(folder, plan)
        bad_episodes = executor.run(job)
        existing = state.load_plan(folder)
        if not bad_episodes:
            return _commit(folder, existing, teachers.keys())
        drop_bad_episodes(config, scan, bad_episodes)
        draft = make_draft(folder, existing, scan, settings, config)


def prepare(config: BuildConfig) -> tuple[BuildConfig, Folder, Folder | None]:
    """Checks the destination and looks for a store among the sources. A build and a dry run both start here.

    Returns the config with only the other sources, the destination, and the source store if there is one.
    """
    folder = Folder(config.out)
    state.check_destination(folder)
    source_store, other_sources = split_sources(config.sources)
    return replace(config, sources=other_sources), folder, source_store


def inherit_settings(config: BuildConfig, existing: Manifest | None) -> tuple[BuildConfig, Settings]:
    """Takes from the existing store what the command leaves out, and returns the config and the store's settings."""
    config = config.continuing(existing)
    return config, config.settings(existing.settings if existing else None)


def check_episodes(config: BuildConfig, existing: Manifest | None, settings: Settings, scratch: Path) -> ScanResult:
    """Finds and checks the episodes. Raises an error unless the build can go ahead."""
    datasets = _make_finder(config, existing, scratch).find(config.sources)
    scan = scan_sources(datasets, config.selection, config.read_options, settings, existing)
    for note in scan.notes:
        _say(f"note: {note}")
    _report_problems(config, scan, scan.problems)
    if existing:
        return scan

    if not scan.episodes:
        raise EvoSceneError("--episodes matches no episode in these archives. Check their numbering.")
    for scanned in scan.episodes.values():
        if usable_starts(scanned.scan.usable, settings.horizon).any():
            return scan
    raise EvoSceneError(
        f"No episode has {settings.horizon} qualified frames in a row, so there is nothing to train on. Give other "
        "episodes, or pass --keep-unqualified."
    )


def _make_finder(config: BuildConfig, existing: Manifest | None, scratch: Path) -> Finder:
    removed_episodes = config.corrections.removed_episodes
    if not removed_episodes and existing:
        removed_episodes = existing.flags.removed_episodes
    options = config.read_options
    # This text is hashed into the manifest, as part of each archive's identity, so it must not change.
    options_text = ascii((options.cameras, options.keep_unqualified, options.red_blue, removed_episodes))
    return Finder(config.selection, scratch, options_text, _stored_archives(existing), removed_episodes)


def _stored_archives(existing: Manifest | None) -> set[str]:
    """Returns the archives that need not be unpacked again, because the store holds all their frames."""
    if not existing or existing.skipped:
        return set()
    if any(FRAMES not in shard.tars for shard in existing.shards):
        return set()
    return {source.archive for source in existing.sources if source.archive}


def drop_bad_episodes(config: BuildConfig, scan: ScanResult, causes: Mapping[str, str]) -> None:
    """Moves episodes that could not be decoded to the scan's problems, and reports them."""
    problems = {}
    for name in sorted(causes):
        scanned = scan.episodes.pop(name)
        problems[name] = Problem.at(scanned.place, scanned.episode.source, causes[name])
    scan.problems.update(problems)
    _report_problems(config, scan, problems)


def _report_problems(config: BuildConfig, scan: ScanResult, problems: Mapping[str, Problem]) -> None:
    """Prints the problems if the build may go on without those episodes, and raises them otherwise."""
    if not problems:
        return
    lines = describe_problems(problems)
    if not scan.episodes:
        raise EvoSceneError(f"No episode can be built:\n{lines}")
    if not config.skip_bad_episodes:
        raise EvoSceneError(
            f"Some episodes cannot be built:\n{lines}\nRepair or replace those files, or pass --skip-bad-episodes to "
            f"build the other {len(scan.episodes)} episodes. Finished shards are kept."
        )
    _say(f"Skipping, as the manifest will record:\n{lines}")


def check_other_columns(folder: Folder, plan: Manifest, running: Set[str]) -> None:
    """Raises an error if a column needs work and this command does not run its teacher.

    A tar counts as finished if the committed manifest names it, even where a partial download lacks the file.
    """
    manifest = state.committed(folder)
    committed_tars = _tars_by_shard(manifest)
    for column in plan.columns.keys() - running:
        for shard in plan.shards:
            if column in shard.tars or column in committed_tars.get(shard.number, {}):
                continue
            message = (
                f"{folder} has a column {column}, which needs work too. Give a --teacher for each of its columns: "
                f"{', '.join(plan.columns)}."
            )
            if not manifest or column not in manifest.columns:
                message += f" Or delete {folder}/{column} to give it up."
            raise EvoSceneError(message)


def _check_disk_space(folder: Folder, job: BuildJob, scan: ScanResult) -> None:
    shards = job.unfinished_shards()
    if not shards or not folder.is_local:
        return
    needed = _bytes_to_write(job, scan)
    free = shutil.disk_usage(folder.root).free
    if needed * DISK_MARGIN > free:
        raise EvoSceneError(
            f"The build needs about {readable_size(needed)}, and {folder} has {readable_size(free)} free. "
            "Make room, or use a larger --stride or --codec int4; --dry-run shows what each saves."
        )
    _say(f"{len(shards)} of {len(job.plan.shards)} shards to build, about {readable_size(needed)}.")


def _bytes_to_write(job: BuildJob, scan: ScanResult) -> int:
    """Estimates the total size of the tars that the job still has to write."""
    shards = job.unfinished_shards()
    names_to_decode: set[str] = set()
    for shard in shards:
        if FRAMES not in shard.tars:
            names_to_decode.update(piece.episode for piece in shard.pieces)
    to_decode = [scanned for name, scanned in scan.episodes.items() if name in names_to_decode]
    record_bytes = sample_records(to_decode, job.options, job.plan.settings, DISK_SAMPLES).mean_bytes

    total = 0
    for shard in shards:
        records, with_features = count_frames(job.plan, shard, scan.episodes)
        sizes = tar_bytes(job.plan, records, with_features, record_bytes)
        for column in job.missing_columns(shard):
            total += sizes[column]
    return total


def _commit(folder: Folder, plan: Manifest | None, built_columns: Container[str]) -> Manifest:
    """Checks that every shard is finished, and writes the index and the manifest if anything has changed.

    `plan` comes from `state.load_plan`, so only receipts are trusted. Tars that a partial download lacks keep their
    place in the manifest.
    """
    manifest = state.committed(folder)
    if plan is None:
        raise EvoSceneError(f"The workers' shards did not arrive in {folder}. Use storage that all nodes share.")
    committed_tars = _tars_by_shard(manifest)

    shards = []
    for shard in plan.shards:
        earlier_tars = committed_tars.get(shard.number, {})
        tars = {}
        for column in plan.all_columns:
            if column in shard.tars:
                tars[column] = shard.tars[column]
            elif column in earlier_tars and column not in built_columns:
                tars[column] = earlier_tars[column]
        shard = shard.replace(tars=tars)
        stale = [column for column in plan.columns if not is_current(shard, column)]
        if stale:
            raise EvoSceneError(
                f"Shard {shard.number} of {folder} still needs {listing(stale)}. Run the command again, with a "
                "--teacher for each, on storage that all nodes share."
            )
        shards.append(shard)

    plan = plan.replace(shards=shards)
    if manifest and plan == manifest and not folder.list(RECEIPTS):
        return manifest
    return commit(folder, plan)


def _tars_by_shard(manifest: Manifest | None) -> dict[int, Mapping[str, Tar]]:
    if manifest is None:
        return {}
    return {shard.number: shard.tars for shard in manifest.shards}


def _will_use_gpus(config: BuildConfig) -> bool:
    """Says whether the teachers will run on GPUs. Raises an error if this machine's GPUs cannot be used."""
    if config.ray_address:
        return config.gpus != 0  # A cluster's workers each check their own GPU.
    if not config.teachers:
        return False
    from evoscene_schemas.devices import gpu_count  # It imports torch, which the checks on the episodes do without.

    return gpu_count() > 0 and config.gpus != 0


def _scratch_folder(config: BuildConfig, folder: Folder) -> Path:
    """Chooses where archives are unpacked.

    By default that is beside the shards, where there is room and where a cluster's workers can see it.
    """
    if config.scratch is None and folder.is_local:
        return Path(folder.full(f"{WORKSPACE}/unpacked"))
    parent = config.scratch or Path(tempfile.gettempdir())
    name = f"evoscene-{xxhash.xxh3_64_hexdigest(folder.address.encode())}"
    return parent.expanduser().resolve() / name


def _say(message: str) -> None:
    print(message, file=sys.stderr)
