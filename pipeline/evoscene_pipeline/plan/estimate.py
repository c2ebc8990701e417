"""Estimates how large a plan's tars will be, and how long they will take to build.

The sizes of features are exact. Those of images are measured on a sample of real frames.
"""

import tarfile
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from evoscene_pipeline.config.reading import ReadOptions
from evoscene_pipeline.plan.scan import ScannedEpisode
from evoscene_pipeline.sources.episode import open_episode
from evoscene_pipeline.sources.recording import BadInput, EpisodeRef
from evoscene_pipeline.utils.parallel import cpu_count, map_in_processes
from evoscene_schemas.format.chunks import teacher_frames
from evoscene_schemas.format.manifest import FRAMES, Defaults, Manifest, Settings, Shard
from evoscene_schemas.format.packing import NO_FEATURES
from evoscene_schemas.text import readable_size
from evoscene_schemas.writer.shards import frame_infos, frame_record

# For a frame of three views: the CPU time of the two stages as measured, and the default teachers'
# GPU time as modelled.
DECODING_CPU_SECONDS = 9.6e-3
FEEDING_CPU_SECONDS = 12.7e-3
H100_SECONDS = 6.4e-3
DECODING_CPU_SECONDS_PER_PIXEL = 4e-9

# The built-in teachers' arithmetic for one view, and how much a core and an H100 do in a second.
TEACHER_GFLOP = {"pi3": 421, "pi3x": 421, "lingbot-depth": 415, "dinov2": 12}
CORE_GFLOPS = 65
H100_GFLOPS = 3 * (TEACHER_GFLOP["pi3"] + TEACHER_GFLOP["lingbot-depth"]) / H100_SECONDS

_END_OF_TAR = 2 * tarfile.BLOCKSIZE


class RecordSample(NamedTuple):
    """Holds what was learned from encoding some real frames."""

    mean_bytes: float  # Of one record in the `frames` tar.
    problems: dict[str, str]  # Why an episode could not be decoded, by its name.


class _Task(NamedTuple):
    ref: EpisodeRef
    name: str
    rows: list[int]


def sample_records(
    episodes: Sequence[ScannedEpisode], options: ReadOptions, settings: Settings, samples: int
) -> RecordSample:
    """Encodes about `samples` frames of these episodes, and measures their records."""
    if not episodes:
        return RecordSample(0, {})
    tasks = _pick_rows(episodes, samples)
    measure = partial(_record_sizes, options=options, settings=settings)
    sizes: list[int] = []
    problems = {}
    for task, result in zip(tasks, map_in_processes(measure, tasks, worthwhile=4), strict=True):
        if isinstance(result, str):
            problems[task.name] = result
        else:
            sizes += result
    mean_bytes = float(np.mean(sizes)) if sizes else 0
    return RecordSample(mean_bytes, problems)


def count_frames(plan: Manifest, shard: Shard, scanned: Mapping[str, ScannedEpisode]) -> tuple[int, int]:
    """Counts a shard's records, and those among them that get features."""
    records = 0
    with_features = 0
    for piece in shard.pieces:
        if piece.episode in scanned:
            usable = scanned[piece.episode].scan.usable
        else:
            usable = np.ones(plan.episode_by_name[piece.episode].length, bool)
        gets_features = teacher_frames(usable, plan.settings.stride, plan.settings.horizon)
        frames = plan.frames_of(piece)
        records += len(frames)
        with_features += int(gets_features[frames.start : frames.stop].sum())
    return records, with_features


def tar_bytes(plan: Manifest, records: int, with_features: int, record_bytes: float) -> Counter[str]:
    """Returns the size of each of one shard's tars, by column."""
    sizes = Counter({FRAMES: round(records * record_bytes) + _END_OF_TAR})
    placeholder_bytes = (records - with_features) * _size_in_tar(len(NO_FEATURES))
    for column in plan.columns:
        feature_bytes = with_features * _size_in_tar(plan.packing(column).member_bytes)
        sizes[column] = feature_bytes + placeholder_bytes + _END_OF_TAR
    return sizes


def cores_per_gpu(stride: int) -> float:
    """Returns how many CPU cores keep one GPU busy."""
    # Every frame is decoded, but only one in `stride` takes the GPU's time.
    return (stride * DECODING_CPU_SECONDS + FEEDING_CPU_SECONDS) / H100_SECONDS


def gpu_needs(plan: Manifest) -> str:
    """Says how many cores and how fast a disk each GPU needs."""
    bytes_per_frame = sum(plan.packing(column).member_bytes for column in plan.columns)
    cores = cores_per_gpu(plan.settings.stride)
    return (
        f"At the pace of Pi3 and LingBot-Depth on an H100, each GPU needs about {cores:.1f} CPU cores "
        f"and {readable_size(bytes_per_frame / H100_SECONDS)}/s of writing. These are estimates."
    )


def time_estimate(plan: Manifest, scanned: Mapping[str, ScannedEpisode], pixels: float) -> str:
    """Says how long the work that is left will take. `pixels` is the size of one view in the sources."""
    views = len(plan.settings.views)
    images_to_decode = 0
    gflop = 0
    unknown_teachers = set()
    for shard in plan.shards:
        records, with_features = count_frames(plan, shard, scanned)
        if FRAMES not in shard.tars:
            images_to_decode += records * views
        for column in plan.columns.keys() - shard.tars.keys():
            if column in TEACHER_GFLOP:
                gflop += with_features * views * TEACHER_GFLOP[column]
            else:
                unknown_teachers.add(column)

    cores = cpu_count()
    seconds_per_image = DECODING_CPU_SECONDS / 3 + pixels * DECODING_CPU_SECONDS_PER_PIXEL
    decoding_seconds = images_to_decode * seconds_per_image / cores
    on_cpu = decoding_seconds + gflop / CORE_GFLOPS / cores
    on_gpu = max(decoding_seconds, gflop / H100_GFLOPS)
    uncounted = f", without {', '.join(sorted(unknown_teachers))}" if unknown_teachers else ""
    return (
        f"Time, as a rough estimate{uncounted}: {_duration(on_gpu)} with one H100 and these {cores} "
        f"cores, or {_duration(on_cpu)} on the cores alone."
    )


def _pick_rows(episodes: Sequence[ScannedEpisode], samples: int) -> list[_Task]:
    """Lays the episodes end to end, and picks a random row in each of `samples` equal stretches."""
    ends = np.cumsum([scanned.episode.length for scanned in episodes])
    offsets = np.random.default_rng(0).random(samples)
    picked = (np.arange(samples) + offsets) * ends[-1] / samples

    rows_by_position = defaultdict(list)
    for row in np.unique(picked.astype(int)):
        position = int(ends.searchsorted(row, side="right"))
        start = ends[position] - episodes[position].episode.length
        rows_by_position[position].append(int(row - start))

    tasks = []
    for position, rows in rows_by_position.items():
        scanned = episodes[position]
        tasks.append(_Task(scanned.entry, scanned.episode.name, rows))
    return tasks


def _record_sizes(task: _Task, options: ReadOptions, settings: Settings) -> list[int] | str:
    """Returns the size of each row's record, or why the episode is bad."""
    try:
        episode = open_episode(task.ref, options, settings)
        recording = episode.recording
        defaults = Defaults(state=recording.state, action=recording.action, instruction=settings.instruction)
        infos = frame_infos(task.name, recording.rows, defaults, settings, task.rows, stop=0)
        sizes = []
        for row, info in zip(task.rows, infos, strict=True):
            (frame,) = episode.frames(range(row, row + 1))
            members = frame_record(info, frame)
            sizes.append(sum(_size_in_tar(len(member)) for member in members))
    except BadInput as problem:
        return str(problem)
    return sizes


def _size_in_tar(size: int) -> int:
    """Adds a member's header, and the padding that fills its last block."""
    padding = -size % tarfile.BLOCKSIZE
    return tarfile.BLOCKSIZE + size + padding


def _duration(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    return f"{minutes} min" if minutes < 90 else f"{minutes / 60:,.1f} h"
