"""How large a plan's tars will be. Feature sizes are exact; image sizes are measured on a sample of real frames."""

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

# For a frame of three views: CPU time as measured in the two stages, and the default teachers' time as modelled.
DECODING_CPU_SECONDS, FEEDING_CPU_SECONDS, H100_SECONDS = 9.6e-3, 12.7e-3, 6.4e-3
# For one view. Our own teachers' arithmetic, and what a core and an H100 get through.
TEACHER_GFLOP = {"pi3": 421, "pi3x": 421, "lingbot-depth": 415, "dinov2": 12}
CORE_GFLOPS, H100_GFLOPS = 65, 3 * (421 + 415) / H100_SECONDS
DECODING_CPU_SECONDS_PER_PIXEL = 4e-9


class Sampled(NamedTuple):
    mean_bytes: float
    problems: dict[str, str]  # The cause, by episode.


def sample_records(offers: Sequence[ScannedEpisode], choices: ReadOptions, settings: Settings, samples: int) -> Sampled:
    """Makes the `frames` record of one random frame in each of `samples` equal stretches."""
    if not offers:
        return Sampled(0, {})
    ends = np.cumsum([offer.episode.length for offer in offers])
    rows = (np.arange(samples) + np.random.default_rng(0).random(samples)) * ends[-1] / samples
    frames = defaultdict(list)
    for row in np.unique(rows.astype(int)):
        position = int(ends.searchsorted(row, side="right"))
        frames[position].append(int(row - ends[position] + offers[position].episode.length))
    work = [(offers[position].entry, offers[position].episode.name, chosen) for position, chosen in frames.items()]
    measure = partial(_record_sizes, choices=choices, settings=settings)
    sizes, problems = list[int](), {}
    for (_, name, _), found in zip(work, map_in_processes(measure, work, worthwhile=4), strict=True):
        if isinstance(found, str):
            problems[name] = found
        else:
            sizes += found
    return Sampled(float(np.mean(sizes)) if sizes else 0, problems)


def count_frames(plan: Manifest, shard: Shard, offers: Mapping[str, ScannedEpisode]) -> tuple[int, int]:
    """A shard's records, and those among them that get features."""
    settings, records, taught = plan.settings, 0, 0
    for piece in shard.pieces:
        frames, offer = plan.frames_of(piece), offers.get(piece.episode)
        usable = offer.scan.usable if offer else np.ones(plan.episode_by_name[piece.episode].length, bool)
        records += len(frames)
        taught += int(teacher_frames(usable, settings.stride, settings.horizon)[frames.start : frames.stop].sum())
    return records, taught


def tar_bytes(plan: Manifest, records: int, taught: int, record_bytes: float) -> Counter[str]:
    """By column."""
    sizes = {FRAMES: round(records * record_bytes)}
    for column in plan.columns:
        sizes[column] = taught * _in_tar(plan.packing(column).member_bytes) + (records - taught) * _in_tar(
            len(NO_FEATURES)
        )
    return Counter({column: size + 2 * tarfile.BLOCKSIZE for column, size in sizes.items()})


def _record_sizes(work: tuple[EpisodeRef, str, list[int]], choices: ReadOptions, settings: Settings) -> list[int] | str:
    entry, name, frames = work
    try:
        episode = open_episode(entry, choices, settings)
        recording = episode.recording
        defaults = Defaults(state=recording.state, action=recording.action, instruction=settings.instruction)
        infos = frame_infos(name, recording.rows, defaults, settings, frames, stop=0)
        pictures = (frame for row in frames for frame in episode.frames(range(row, row + 1)))
        return [
            sum(_in_tar(len(member)) for member in frame_record(info, frame))
            for info, frame in zip(infos, pictures, strict=True)
        ]
    except BadInput as problem:
        return str(problem)


def _in_tar(size: int) -> int:
    return tarfile.BLOCKSIZE + size + -size % tarfile.BLOCKSIZE


def cores_per_gpu(stride: int) -> float:
    """Every frame is decoded, but only one in `stride` takes the GPU's time."""
    return (stride * DECODING_CPU_SECONDS + FEEDING_CPU_SECONDS) / H100_SECONDS


def gpu_needs(plan: Manifest) -> str:
    written = sum(plan.packing(column).member_bytes for column in plan.columns) / H100_SECONDS
    cores = cores_per_gpu(plan.settings.stride)
    return (
        f"At the pace of Pi3 and LingBot-Depth on an H100, each GPU needs about {cores:.1f} CPU cores and "
        f"{readable_size(written)}/s of writing. These are estimates."
    )


def time_estimate(plan: Manifest, offers: Mapping[str, ScannedEpisode], pixels: float) -> str:
    """For the work that is left. `pixels` is the size of one view in the sources."""
    decoded, gflop, unknown, views = 0, 0, set(), len(plan.settings.views)
    for shard in plan.shards:
        records, taught = count_frames(plan, shard, offers)
        decoded += 0 if FRAMES in shard.tars else records * views
        for column in plan.columns.keys() - shard.tars.keys():
            gflop += taught * views * TEACHER_GFLOP.get(column, 0)
            unknown |= {column} - TEACHER_GFLOP.keys()
    decoding = decoded * (DECODING_CPU_SECONDS / 3 + pixels * DECODING_CPU_SECONDS_PER_PIXEL) / cpu_count()
    on_cpu, on_gpu = decoding + gflop / CORE_GFLOPS / cpu_count(), max(decoding, gflop / H100_GFLOPS)
    uncounted = f", without {', '.join(sorted(unknown))}" if unknown else ""
    return (
        f"Time, as a rough estimate{uncounted}: {_duration(on_gpu)} with one H100 and these {cpu_count()} cores, or "
        f"{_duration(on_cpu)} on the cores alone."
    )


def _duration(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    return f"{minutes} min" if minutes < 90 else f"{minutes / 60:,.1f} h"
