"""Checks whether the episodes of a store are still what their sources hold.

Files change for harmless reasons, as when a shared video gains an episode. So an episode whose files
differ is only a suspect, and its rows and pictures are then compared with the stored ones.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageChops

from evoscene_pipeline.config.reading import ReadOptions
from evoscene_pipeline.plan.scan import ScannedEpisode
from evoscene_pipeline.sources.episode import OpenEpisode, content_digest, open_episode
from evoscene_pipeline.sources.recording import BadInput, EpisodeRef
from evoscene_pipeline.utils.parallel import map_in_processes
from evoscene_schemas.format.images import decode_image
from evoscene_schemas.format.manifest import FRAMES, Episode, Manifest, Shard
from evoscene_schemas.format.members import Rows, frame_members
from evoscene_schemas.reader.index import Index
from evoscene_schemas.reader.tars import read_records
from evoscene_schemas.storage.folder import Folder
from evoscene_schemas.text import listing

# Encoding a video again moves the mean of no block of BLOCK x BLOCK pixels by SAME_PICTURE levels.
BLOCK = 8
SAME_PICTURE = 12


class _Suspect(NamedTuple):
    ref: EpisodeRef
    digest: str  # Of its files as they are now.
    has_other_bytes: bool


_ShardSuspects = dict[int, _Suspect]  # By the position of the piece in its shard.


@dataclass(frozen=True)
class Comparison:
    """Says which stored episodes differ from their sources."""

    plan: Manifest  # It knows the files that differ harmlessly, so that they are not compared again.
    changed: dict[str, str]  # The difference, by episode.


def committed_shards(plan: Manifest) -> set[int]:
    """Returns the numbers of the shards that a finished version of the store has."""
    numbers: set[int] = set()
    for part in plan.index:
        if part.column == FRAMES:
            numbers.update(part.shards)
    return numbers


def compare(
    folder: Folder, existing: Manifest, scanned: Mapping[str, ScannedEpisode], options: ReadOptions
) -> Comparison:
    """Compares each stored episode that is also among the scanned ones with its source."""
    changed, suspects = _compare_files(folder, existing, scanned)
    work = [(shard, suspects[shard.number]) for shard in existing.shards if shard.number in suspects]
    compare_shard = partial(_compare_contents, folder.address, existing, options)
    for differences in map_in_processes(compare_shard, work, worthwhile=2):
        changed |= differences

    episodes = []
    for episode in existing.episodes:
        current = scanned.get(episode.name)
        if current and current.episode.fingerprint not in episode.fingerprints:
            episode = episode.replace(later_fingerprint=current.episode.fingerprint)
        episodes.append(episode)
    shards = [_with_new_digests(shard, suspects.get(shard.number)) for shard in existing.shards]
    return Comparison(existing.replace(episodes=episodes, shards=shards), changed)


def _compare_files(
    folder: Folder, existing: Manifest, scanned: Mapping[str, ScannedEpisode]
) -> tuple[dict[str, str], dict[int, _ShardSuspects]]:
    """Returns how the episodes differ that surely do, and the suspects by shard number. It decodes nothing."""
    cameras_by_source = {source.name: source.cameras for source in existing.sources}
    tar_files = folder.list(FRAMES)
    committed = committed_shards(existing)
    changed = {}
    suspects: dict[int, _ShardSuspects] = defaultdict(dict)
    for shard in existing.shards:
        tar_file = tar_files.get(shard.path(FRAMES))
        for position, piece in enumerate(shard.pieces):
            current = scanned.get(piece.episode)
            if current is None:
                continue
            stored = existing.episode_by_name[piece.episode]
            difference = _obvious_difference(stored, cameras_by_source[stored.source], current)
            if difference:
                changed[stored.name] = difference
                continue
            if FRAMES not in shard.tars or tar_file is None:
                continue

            stored_digest = shard.tars[FRAMES].made_from[position]
            digest = _current_digest(current.scan.files, stored_digest, tar_file.mtime_ns)
            if digest == stored_digest and current.episode.fingerprint in stored.fingerprints:
                continue
            if shard.number in committed:
                suspects[shard.number][position] = _Suspect(current.entry, digest, digest != stored_digest)
            else:
                changed[stored.name] = "its files have changed"
    return changed, suspects


def _obvious_difference(stored: Episode, stored_cameras: dict[str, str], current: ScannedEpisode) -> str | None:
    if stored.length != current.episode.length:
        return f"it had {stored.length} rows and has {current.episode.length}"
    cameras = dict(current.scan.schema.cameras)
    if current.episode.fingerprint not in stored.fingerprints and cameras != stored_cameras:
        return f"its cameras were {stored_cameras} and are {cameras}"
    return None


def _current_digest(files: Sequence[Path], stored_digest: str, written_ns: int) -> str:
    """Hashes the files only if one was touched since the tar was written, as reading all would take long."""
    if any(file.stat().st_ctime_ns >= written_ns for file in files):
        return content_digest(files)
    return stored_digest


def _with_new_digests(shard: Shard, suspects: _ShardSuspects | None) -> Shard:
    if not suspects:
        return shard
    tar = shard.tars[FRAMES]
    digests = list(tar.made_from)
    for position, suspect in suspects.items():
        digests[position] = suspect.digest
    return shard.replace(tars=shard.tars | {FRAMES: tar.replace(made_from=digests)})


def _compare_contents(
    address: str, existing: Manifest, options: ReadOptions, work: tuple[Shard, _ShardSuspects]
) -> dict[str, str]:
    """Compares one shard's suspects with what it stores, and returns the differences by episode."""
    shard, suspects = work
    folder = Folder(address)
    records = read_records(folder, shard, FRAMES)
    rows_by_piece = Index(folder, existing).source_rows(shard)
    differences = {}
    for position, (piece, stored_rows) in enumerate(zip(shard.pieces, rows_by_piece, strict=True)):
        frames = existing.frames_of(piece)
        piece_records = islice(records, len(frames))
        if position in suspects:
            suspect = suspects[position]
            # The same bytes can still be read in another way, which the first frame shows.
            compared_frames = frames if suspect.has_other_bytes else frames[:1]
            try:
                episode = open_episode(suspect.ref, options, existing.settings)
                difference = _row_difference(stored_rows, episode.recording.rows, frames)
                if not difference:
                    difference = _picture_difference(piece_records, episode, compared_frames)
            except BadInput as problem:
                difference = str(problem)
            if difference:
                differences[piece.episode] = difference
        for _ in piece_records:  # The tar is read in order, so pass over the rest of this piece.
            pass
    return differences


def _row_difference(stored: Rows, current: Rows, frames: range) -> str | None:
    """Compares the columns that both have. `stored` holds only `frames`, and `current` all rows."""
    piece = slice(frames.start, frames.stop)
    for key in sorted(stored.signals.keys() & current.signals.keys()):
        before = stored.signals[key].astype(float)
        now = current.signals[key][piece].astype(float)
        if not np.array_equal(before, now, equal_nan=True):
            return f"its column {key} has changed"
    for key in sorted(stored.texts.keys() & current.texts.keys()):
        if stored.texts[key] != list(current.texts[key][piece]):
            return f"its text {key} has changed"
    if not np.array_equal(stored.usable, current.usable[piece]):
        return "its quality labels or --keep-unqualified differ"
    return None


def _picture_difference(records: Iterator[dict[str, bytes]], episode: OpenEpisode, frames: range) -> str | None:
    picture_members = frame_members(episode.settings)[1:]  # The first member is the JSON.
    size = episode.settings.image_size
    for frame, record in zip(episode.frames(frames), records, strict=False):
        pictures = (*frame.images, *frame.depths)
        for member, track, picture in zip(picture_members, episode.tracks, pictures, strict=True):
            if picture == record[member]:
                continue
            is_colour = picture in frame.images
            if is_colour and _look_alike(record[member], picture, size):
                continue
            file_names = [file.name for file in track.files]
            return f"the contents of {listing(file_names)} have changed"
    return None


def _look_alike(before: bytes, now: bytes, size: int) -> bool:
    blocks_before = Image.fromarray(decode_image(before, size)).reduce(BLOCK)
    blocks_now = Image.fromarray(decode_image(now, size)).reduce(BLOCK)
    return np.asarray(ImageChops.difference(blocks_before, blocks_now)).max() <= SAME_PICTURE
