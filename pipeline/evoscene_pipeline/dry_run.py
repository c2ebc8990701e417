"""`build-teachers --dry-run`: says what a build would make, with no weights loaded and nothing left on disk."""

import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np

from evoscene_pipeline.build import check_episodes, check_other_columns, drop_bad_episodes, inherit_settings, prepare
from evoscene_pipeline.config.build import BuildConfig
from evoscene_pipeline.output import state
from evoscene_pipeline.output.copy_store import read_available_manifest
from evoscene_pipeline.plan.estimate import count_frames, gpu_needs, sample_records, tar_bytes, time_estimate
from evoscene_pipeline.plan.planner import make_draft, make_plan
from evoscene_pipeline.plan.scan import ScannedEpisode
from evoscene_pipeline.plan.teachers import chosen_teachers, outlined_columns
from evoscene_pipeline.tools.summary import chunk_line, lost_column_lines, overview_lines
from evoscene_schemas.format.chunks import usable_starts
from evoscene_schemas.format.manifest import FRAMES, Manifest
from evoscene_schemas.format.packing import Codec, Packing
from evoscene_schemas.storage.folder import Folder
from evoscene_schemas.text import readable_size, table

IMAGE_SAMPLES = 64  # Frames that are encoded to estimate the size of the images.
SAMPLES_PER_SECOND = 260  # LingBot-VLA's published rate on 8 GPUs.
OTHER_STRIDES = (1, 2, 5, 10)

Episodes = Mapping[str, ScannedEpisode]  # By episode name.


def dry_run(config: BuildConfig) -> str:
    """Plans a build without running it, and returns a report of its contents, size and time."""
    config, folder, source_store = prepare(config)
    existing = state.load_plan(folder)
    existing_folder = folder
    if source_store and not existing:  # A build would start by copying this store.
        existing = read_available_manifest(source_store)
        existing_folder = source_store
    config, settings = inherit_settings(config, existing)

    with tempfile.TemporaryDirectory(prefix=".evoscene-", dir=_scratch_parent(config, folder)) as scratch:
        scan = check_episodes(config, existing, settings, Path(scratch))
        record_bytes, problems = sample_records(
            list(scan.episodes.values()), config.read_options, settings, IMAGE_SAMPLES
        )
        drop_bad_episodes(config, scan, problems)
        draft = make_draft(existing_folder, existing, scan, settings, config)
    config = replace(config, teachers=chosen_teachers(config, draft.existing, bool(draft.added)))
    columns = outlined_columns(config, existing)
    plan = make_plan(folder, draft, scan, columns, config.shard_megabytes)
    check_other_columns(existing_folder, plan, columns.keys())

    episodes = scan.episodes
    image_sizes = _source_image_sizes(episodes)
    column_bytes = _column_bytes(plan, episodes, record_bytes)
    lines = overview_lines(plan)
    lines += lost_column_lines(draft.existing, plan)
    lines += _image_lines(plan, image_sizes)
    lines += _episode_lines(plan, episodes)
    lines += ["", *_size_table(column_bytes), ""]
    if not existing:
        lines += [*_alternatives_table(plan, episodes, record_bytes), ""]
    lines += [
        _bandwidth_line(plan, column_bytes[FRAMES]),
        gpu_needs(plan),
        time_estimate(plan, episodes, max((width * height for width, height in image_sizes), default=0)),
        f"Dry run: {_count_unfinished(plan)} of {len(plan.shards)} shards would be built in {folder}. "
        "Nothing was written.",
    ]
    return "\n".join(lines)


def _scratch_parent(config: BuildConfig, folder: Folder) -> Path | None:
    """Finds an existing folder for unpacking archives, on the disk that a build would use.

    None stands for the system's temporary folder.
    """
    if config.scratch:
        path = config.scratch
    elif folder.is_local:
        path = Path(folder.root)
    else:
        return None
    while not path.is_dir():
        path = path.resolve().parent
    return path


def _count_unfinished(plan: Manifest) -> int:
    count = 0
    for shard in plan.shards:
        if any(column not in shard.tars for column in plan.all_columns):
            count += 1
    return count


def _source_image_sizes(episodes: Episodes) -> list[tuple[int, int]]:
    """Lists the width and height of the sources' images, for the episodes in which those were measured."""
    sizes: list[tuple[int, int]] = []
    for scanned in episodes.values():
        if scanned.scan.image_sizes:
            sizes += scanned.scan.image_sizes
    return sizes


def _image_lines(plan: Manifest, sizes: Sequence[tuple[int, int]]) -> list[str]:
    if not sizes:
        return []
    distinct_sizes = [f"{width}x{height}" for width, height in dict.fromkeys(sizes)]
    lines = [f"Source images: {', '.join(distinct_sizes)}"]

    # Padding scales an image by its longer side. Stretching enlarges the shorter side the most.
    scaled_side = max if plan.settings.resize == "pad" else min
    side = min(scaled_side(size) for size in sizes)
    if side < plan.settings.image_size:
        lines.append(
            f"Images are enlarged from {side} to {plan.settings.image_size} px, which adds bytes and no detail."
        )
    return lines


def _episode_lines(plan: Manifest, episodes: Episodes) -> list[str]:
    """Says where training chunks can start, and which dimensions never change."""
    scans = [scanned.scan for scanned in episodes.values()]
    if not scans:
        return []
    usable = np.concatenate([scan.usable for scan in scans])
    starts = sum(int(usable_starts(scan.usable, plan.settings.horizon).sum()) for scan in scans)

    bounds = np.stack([scan.bounds for scan in scans])  # [episode, least and greatest, state and action]
    is_constant = bounds[:, 0].min(axis=0) == bounds[:, 1].max(axis=0)
    lines = [chunk_line(usable, starts)]
    offset = 0
    for kind, keys in (("state", plan.robot.state), ("action", plan.robot.action)):
        dimensions = plan.robot.dimensions(keys)
        constant = []
        for position, dimension in enumerate(dimensions):
            if is_constant[offset + position]:
                constant.append(f"{position} ({dimension.name})")
        lines.append(f"Constant {kind} dimensions: {', '.join(constant) or 'none'}")
        offset += len(dimensions)
    return lines


def _column_bytes(plan: Manifest, episodes: Episodes, record_bytes: float) -> Counter[str]:
    """Adds up each column's size, which is exact for the tars that exist and estimated for the others."""
    totals: Counter[str] = Counter()
    for shard in plan.shards:
        records, with_features = count_frames(plan, shard, episodes)
        sizes = tar_bytes(plan, records, with_features, record_bytes)
        for column, tar in shard.tars.items():
            sizes[column] = tar.size
        totals.update(sizes)
    return totals


def _size_table(column_bytes: Counter[str]) -> list[str]:
    rows = [("column", "size")]
    for column, size in column_bytes.items():
        rows.append((column, readable_size(size)))
    rows.append(("all", readable_size(column_bytes.total())))
    return table(rows)


def _alternatives_table(plan: Manifest, episodes: Episodes, record_bytes: float) -> list[str]:
    """Tabulates the size of the whole store for each codec and for a few strides."""
    codecs = sorted(get_args(Codec), key=_typical_frame_bytes)
    strides = {stride for stride in OTHER_STRIDES if plan.settings.horizon % stride == 0}
    strides.add(plan.settings.stride)

    rows = [["whole store with"] + [f"--codec {codec}" for codec in codecs]]
    for stride in sorted(strides):
        variant = plan.replace(settings=plan.settings.replace(stride=stride))
        frame_counts = [count_frames(variant, shard, episodes) for shard in plan.shards]
        row = [f"--stride {stride}"]
        for codec in codecs:
            row.append(readable_size(_store_bytes(variant, codec, frame_counts, record_bytes)))
        rows.append(row)
    return table(rows)


def _typical_frame_bytes(codec: Codec) -> int:
    """Gives the size of one frame's features from a typical teacher, by which the codecs are put in order."""
    return Packing(codec, views=3, tokens=256, width=1024).member_bytes


def _store_bytes(plan: Manifest, codec: Codec, frame_counts: Sequence[tuple[int, int]], record_bytes: float) -> int:
    columns = {name: column.replace(codec=codec) for name, column in plan.columns.items()}
    variant = plan.replace(columns=columns)
    total = 0
    for records, with_features in frame_counts:
        total += tar_bytes(variant, records, with_features, record_bytes).total()
    return total


def _bandwidth_line(plan: Manifest, all_image_bytes: int) -> str:
    feature_bytes = 0
    for name, column in plan.columns.items():
        # Training reads the depth teacher for the present frame, and the 3D teacher for each key frame too.
        frames_read = 1 if column.teacher.role == "depth" else 1 + len(plan.settings.key_frames)
        feature_bytes += frames_read * plan.packing(name).member_bytes
    image_bytes = all_image_bytes / sum(episode.length for episode in plan.episodes)
    sample_bytes = image_bytes + feature_bytes / plan.settings.stride
    return (
        f"Training reads {readable_size(sample_bytes)} a sample on average: a bandwidth of "
        f"{readable_size(sample_bytes * SAMPLES_PER_SECOND)}/s at {SAMPLES_PER_SECOND} samples/s."
    )
