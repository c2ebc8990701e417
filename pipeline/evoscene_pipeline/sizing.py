"""How large a plan's tars will be. Feature sizes are exact; image sizes are measured on a sample of real frames."""

import tarfile
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from evoscene_pipeline.episodes import open_episode
from evoscene_pipeline.mapping import Choices
from evoscene_pipeline.parallel import map_in_processes
from evoscene_pipeline.sources.recording import BadInput, Entry
from evoscene_pipeline.survey import Offer
from evoscene_schemas.chunks import teacher_frames
from evoscene_schemas.manifest import FRAMES, Manifest, Settings, Shard
from evoscene_schemas.packing import NO_FEATURES
from evoscene_schemas.writer import frame_infos, frame_record

# For a frame of three views: CPU time as measured in the two stages, and the default teachers' time as modelled.
DECODING_CPU_SECONDS, FEEDING_CPU_SECONDS, H100_SECONDS = 9.6e-3, 12.7e-3, 6.4e-3


def sampled_record_bytes(offers: Sequence[Offer], choices: Choices, settings: Settings, samples: int) -> float:
    """The mean size of a `frames` record, from one random frame in each of `samples` equal stretches."""
    ends = np.cumsum([offer.episode.length for offer in offers])
    rows = (np.arange(samples) + np.random.default_rng(0).random(samples)) * ends[-1] / samples
    frames = defaultdict(list)
    for row in np.unique(rows.astype(int)):
        position = int(ends.searchsorted(row, side="right"))
        frames[position].append(int(row - ends[position] + offers[position].episode.length))
    work = [(offers[position].entry, offers[position].episode.name, chosen) for position, chosen in frames.items()]
    measure = partial(_record_sizes, choices=choices, settings=settings)
    sizes = [size for found in map_in_processes(measure, work, worthwhile=4) for size in found]
    return float(np.mean(sizes)) if sizes else 0.0


def count_frames(plan: Manifest, shard: Shard, offers: Mapping[str, Offer]) -> tuple[int, int]:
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


def readable(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5 or unit == "TB":
            break
        size /= 1000
    return f"{size:.3g} {unit}"


def _record_sizes(work: tuple[Entry, str, list[int]], choices: Choices, settings: Settings) -> list[int]:
    entry, name, frames = work
    try:
        episode = open_episode(entry, choices, settings)
        recording = episode.recording
        infos = frame_infos(name, recording.rows, recording.state, recording.action, settings, frames, stop=0)
        pictures = (frame for row in frames for frame in episode.frames(range(row, row + 1)))
        return [
            sum(_in_tar(len(member)) for member in frame_record(info, frame))
            for info, frame in zip(infos, pictures, strict=True)
        ]
    except BadInput:
        return []  # The build itself finds it again, and reports or skips it.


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
        f"{readable(written)}/s of writing. These are estimates."
    )
