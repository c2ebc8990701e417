"""Whether the episodes of a store are still what their sources hold.

Files change for harmless reasons, as when a shared video gains an episode. So where they differ, the rows and the
pictures themselves are compared.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageChops

from evoscene_pipeline.config.reading import ReadOptions
from evoscene_pipeline.plan.scan import ScannedEpisode
from evoscene_pipeline.sources.episode import OpenEpisode, content_digest, open_episode
from evoscene_pipeline.sources.recording import BadInput, EpisodeRef
from evoscene_pipeline.utils.parallel import map_in_processes
from evoscene_schemas.format.images import decode_image
from evoscene_schemas.format.manifest import FRAMES, Manifest, Shard
from evoscene_schemas.format.members import Rows, frame_members
from evoscene_schemas.reader.index import Index
from evoscene_schemas.reader.tars import read_records
from evoscene_schemas.storage.folder import Folder
from evoscene_schemas.text import listing

# Encoding a video again moves the mean of no block of pixels by this many levels.
BLOCK, SAME_PICTURE = 8, 12


class _Suspect(NamedTuple):
    entry: EpisodeRef
    digest: str
    has_other_bytes: bool


@dataclass
class Comparison:
    plan: Manifest  # It knows the files that differ harmlessly, so that they are not compared again.
    changed: dict[str, str] = field(default_factory=dict)  # The difference, by episode.


def released_shards(plan: Manifest) -> set[int]:
    """Those that a finished version of the store has."""
    return {number for part in plan.index if part.column == FRAMES for number in part.shards}


def compare(folder: Folder, base: Manifest, offers: Mapping[str, ScannedEpisode], choices: ReadOptions) -> Comparison:
    result, suspects = Comparison(base), dict[int, dict[int, _Suspect]]()
    cameras, written = {source.name: source.cameras for source in base.sources}, folder.list(FRAMES)
    released = released_shards(base)
    for shard in base.shards:
        for position, piece in enumerate(shard.pieces):
            stored, offer = base.episode_by_name[piece.episode], offers.get(piece.episode)
            if offer is None:
                continue
            looks_same, now = offer.episode.fingerprint in stored.fingerprints, dict(offer.scan.form.cameras)
            if stored.length != offer.episode.length:
                result.changed[stored.name] = f"it had {stored.length} rows and has {offer.episode.length}"
            elif not looks_same and cameras[stored.source] != now:
                result.changed[stored.name] = f"its cameras were {cameras[stored.source]} and are {now}"
            elif FRAMES in shard.tars and shard.path(FRAMES) in written:
                # Reading every source again would take long, so only files touched since are hashed.
                files, digest = offer.scan.files, shard.tars[FRAMES].made_from[position]
                touched = any(file.stat().st_ctime_ns >= written[shard.path(FRAMES)].mtime_ns for file in files)
                latest = content_digest(files) if touched else digest
                if shard.number not in released and not (looks_same and latest == digest):
                    result.changed[stored.name] = "its files have changed"
                elif not looks_same or latest != digest:
                    suspects.setdefault(shard.number, {})[position] = _Suspect(offer.entry, latest, latest != digest)

    work = [(shard, suspects[shard.number]) for shard in base.shards if shard.number in suspects]
    for differences in map_in_processes(partial(_differences, folder.address, base, choices), work, worthwhile=2):
        result.changed |= differences
    episodes = [
        episode.replace(later_fingerprint=offers[episode.name].episode.fingerprint)
        if episode.name in offers and offers[episode.name].episode.fingerprint not in episode.fingerprints
        else episode
        for episode in base.episodes
    ]
    shards = [
        _with_digests(shard, suspects[shard.number]) if shard.number in suspects else shard for shard in base.shards
    ]
    result.plan = base.replace(episodes=episodes, shards=shards)
    return result


def _with_digests(shard: Shard, suspects: Mapping[int, _Suspect]) -> Shard:
    tar = shard.tars[FRAMES]
    digests = [suspects[position].digest if position in suspects else old for position, old in enumerate(tar.made_from)]
    return shard.replace(tars=shard.tars | {FRAMES: tar.replace(made_from=digests)})


def _differences(
    address: str, base: Manifest, choices: ReadOptions, work: tuple[Shard, Mapping[int, _Suspect]]
) -> dict[str, str]:
    (shard, suspects), folder = work, Folder(address)
    records, found = read_records(folder, shard, FRAMES), {}
    for position, (piece, stored) in enumerate(zip(shard.pieces, Index(folder, base).source_rows(shard), strict=True)):
        frames = base.frames_of(piece)
        own = islice(records, len(frames))
        if suspect := suspects.get(position):
            try:
                episode = open_episode(suspect.entry, choices, base.settings)
                # The same bytes can still be read in another way, which the first frame shows.
                shown = frames if suspect.has_other_bytes else frames[:1]
                if cause := _other_rows(stored, episode.recording.rows, frames) or _other_pictures(own, episode, shown):
                    found[piece.episode] = cause
            except BadInput as problem:
                found[piece.episode] = str(problem)
        for _ in own:
            pass
    return found


def _other_rows(stored: Rows, rows: Rows, frames: range) -> str | None:
    """Compares the columns that both have."""
    held = slice(frames.start, frames.stop)
    for key in sorted(stored.signals.keys() & rows.signals.keys()):
        if not np.array_equal(stored.signals[key].astype(float), rows.signals[key][held].astype(float), equal_nan=True):
            return f"its column {key} has changed"
    for key in sorted(stored.texts.keys() & rows.texts.keys()):
        if stored.texts[key] != list(rows.texts[key][held]):
            return f"its text {key} has changed"
    return (
        None if np.array_equal(stored.usable, rows.usable[held]) else "its quality labels or --keep-unqualified differ"
    )


def _other_pictures(records: Iterator[dict[str, bytes]], episode: OpenEpisode, frames: range) -> str | None:
    settings, size = episode.settings, episode.settings.image_size
    members, tracks = frame_members(settings)[1:], (*episode.colours, *episode.depths)
    for frame, record in zip(episode.frames(frames), records, strict=False):
        for member, track, encoded in zip(members, tracks, (*frame.images, *frame.depths), strict=True):
            if encoded == record[member]:
                continue
            if encoded in frame.images:
                before, now = (
                    Image.fromarray(decode_image(data, size)).reduce(BLOCK) for data in (record[member], encoded)
                )
                if np.asarray(ImageChops.difference(before, now)).max() <= SAME_PICTURE:
                    continue
            return f"the contents of {listing([file.name for file in track.files])} have changed"
    return None
