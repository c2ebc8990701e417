"""`build-teachers --dry-run`: what a build would make, with no weights loaded and nothing left on disk."""

import math
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from evoscene_pipeline.build import check_other_columns, examine, set_aside
from evoscene_pipeline.config.build import BuildConfig
from evoscene_pipeline.output import state
from evoscene_pipeline.output.copy_store import available, split_sources
from evoscene_pipeline.plan.estimate import count_frames, gpu_needs, sample_records, tar_bytes, time_estimate
from evoscene_pipeline.plan.planner import make_draft, make_plan
from evoscene_pipeline.plan.scan import ScannedEpisode
from evoscene_pipeline.plan.teachers import chosen_teachers, outlined_columns
from evoscene_pipeline.tools.summary import chunk_line, lost_columns, overview
from evoscene_schemas.format.chunks import usable_starts
from evoscene_schemas.format.manifest import FRAMES, Manifest
from evoscene_schemas.storage.folder import Folder
from evoscene_schemas.text import readable_size, table

IMAGE_SAMPLES = 64
SAMPLES_PER_SECOND = 260  # LingBot-VLA's published rate on 8 GPUs.
OTHER_STRIDES = (1, 2, 5, 10)


def dry_run(request: BuildConfig) -> str:
    folder = Folder(request.out)
    state.check_destination(folder)
    source_store, sources = split_sources(request.sources)
    request = replace(request, sources=sources)
    base, holder = state.load_plan(folder), folder
    if source_store and not base:
        base, holder = available(source_store), source_store
    request = request.continuing(base)
    settings = request.settings(base.settings if base else None)
    with tempfile.TemporaryDirectory(prefix=".evoscene-", dir=_scratch(request, folder)) as scratch:
        found = examine(request, base, settings, Path(scratch))
        record_bytes, problems = sample_records(list(found.offers.values()), request.choices, settings, IMAGE_SAMPLES)
        set_aside(request, found, problems)
        offers, draft = list(found.offers.values()), make_draft(holder, base, found, settings, request)
    request = replace(request, teachers=chosen_teachers(request, draft.base, bool(draft.added)))
    columns = outlined_columns(request, base)
    plan = make_plan(folder, draft, found, columns, request.shard_megabytes)
    check_other_columns(holder, plan, columns.keys())
    image_sizes = [size for offer in offers for size in offer.scan.image_sizes or ()]

    sizes = _sizes(plan, found.offers, record_bytes)
    left = sum(any(column not in shard.tars for column in plan.all_columns) for shard in plan.shards)
    lines = [
        *overview(plan),
        *lost_columns(draft.base, plan),
        *_about_the_images(plan, image_sizes),
        *_about_the_sources(plan, offers),
        "",
        *table(
            [
                ("column", "size"),
                *((c, readable_size(size)) for c, size in sizes.items()),
                ("all", readable_size(sizes.total())),
            ]
        ),
        "",
        *([] if base else _alternatives(plan, found.offers, record_bytes)),
        _bandwidth(plan, sizes[FRAMES] / sum(episode.length for episode in plan.episodes)),
        gpu_needs(plan),
        time_estimate(plan, found.offers, max(map(math.prod, image_sizes), default=0)),
        f"Dry run: {left} of {len(plan.shards)} shards would be built in {folder}. Nothing was written.",
    ]
    return "\n".join(lines)


def _scratch(request: BuildConfig, folder: Folder) -> Path | None:
    """Archives are unpacked on the disk that the store will use, as in a build."""
    wanted = request.scratch or (Path(folder.root) if folder.is_local else None)
    return wanted and next(path for path in (wanted, *wanted.resolve().parents) if path.is_dir())


def _sizes(plan: Manifest, offers: Mapping[str, ScannedEpisode], record_bytes: float) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for shard in plan.shards:
        expected = tar_bytes(plan, *count_frames(plan, shard, offers), record_bytes)
        sizes.update({**expected, **{column: tar.size for column, tar in shard.tars.items()}})
    return sizes


def _about_the_images(plan: Manifest, sizes: Sequence[tuple[int, int]]) -> Iterator[str]:
    if not sizes:
        return
    yield f"Source images: {', '.join(dict.fromkeys(f'{width}x{height}' for width, height in sizes))}"
    side = min(map(max if plan.settings.resize == "pad" else min, sizes))
    if side < plan.settings.image_size:
        yield f"Images are enlarged from {side} to {plan.settings.image_size} px, which adds bytes and no detail."


def _about_the_sources(plan: Manifest, offers: Sequence[ScannedEpisode]) -> Iterator[str]:
    if not offers:
        return
    usable = np.concatenate([offer.scan.usable for offer in offers])
    starts = sum(int(usable_starts(offer.scan.usable, plan.settings.horizon).sum()) for offer in offers)
    yield chunk_line(usable, starts)
    bounds = np.stack([offer.scan.bounds for offer in offers])
    is_constant = iter(bounds[:, 0].min(axis=0) == bounds[:, 1].max(axis=0))
    for kind in ("state", "action"):
        dimensions = enumerate(plan.robot.dimensions(getattr(plan.robot, kind)))
        constant = [f"{position} ({dimension.name})" for position, dimension in dimensions if next(is_constant)]
        yield f"Constant {kind} dimensions: {', '.join(constant) or 'none'}"


def _alternatives(plan: Manifest, offers: Mapping[str, ScannedEpisode], record_bytes: float) -> list[str]:
    codecs = ("int4", "int8", "bf16", "fp32")
    strides = sorted({plan.settings.stride, *(s for s in OTHER_STRIDES if plan.settings.horizon % s == 0)})
    rows = [("whole store with", *(f"--codec {codec}" for codec in codecs))]
    for stride in strides:
        variant = plan.replace(settings=plan.settings.replace(stride=stride))
        counts = [count_frames(variant, shard, offers) for shard in plan.shards]
        rows.append(
            (f"--stride {stride}", *(readable_size(_total(variant, codec, counts, record_bytes)) for codec in codecs))
        )
    return [*table(rows), ""]


def _total(plan: Manifest, codec: str, counts: Sequence[tuple[int, int]], record_bytes: float) -> int:
    columns = {name: column.replace(codec=codec) for name, column in plan.columns.items()}
    recoded = plan.replace(columns=columns)
    return sum(tar_bytes(recoded, *count, record_bytes).total() for count in counts)


def _bandwidth(plan: Manifest, image_bytes: float) -> str:
    """The depth teacher is read for the present frame, and the 3D teacher for each key frame too."""
    roles = {name: column.teacher.role for name, column in plan.columns.items()}
    reads = {name: 1 if role == "depth" else 1 + len(plan.settings.key_frames) for name, role in roles.items()}
    features = sum(count * plan.packing(name).member_bytes for name, count in reads.items())
    per_sample = image_bytes + features / plan.settings.stride
    return (
        f"Training reads {readable_size(per_sample)} a sample on average: a bandwidth of "
        f"{readable_size(per_sample * SAMPLES_PER_SECOND)}/s at {SAMPLES_PER_SECOND} samples/s."
    )
