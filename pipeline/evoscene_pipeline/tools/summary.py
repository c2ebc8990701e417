"""Describes a store in a few lines of text, or as JSON."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from jaxtyping import Bool

from evoscene_schemas.format.manifest import FORMAT_VERSION, FRAMES, Manifest
from evoscene_schemas.format.robot import Dimension, Robot
from evoscene_schemas.reader.index import Index
from evoscene_schemas.storage.folder import Folder
from evoscene_schemas.text import listing, readable_size, table


def as_text(folder: Folder, manifest: Manifest) -> str:
    """Returns what `inspect` prints."""
    return "\n".join([*store_lines(folder, manifest), "", *table(column_rows(manifest))])


def as_json(folder: Folder, manifest: Manifest) -> dict[str, Any]:
    """Returns what `inspect --json` prints."""
    index = Index(folder, manifest)
    missing_files = _missing_files(folder, manifest)

    columns: dict[str, dict[str, Any]] = {FRAMES: {"bytes": manifest.column_bytes(FRAMES)}}
    for name, column in manifest.columns.items():
        columns[name] = {
            "bytes": manifest.column_bytes(name),
            **column.model_dump(mode="json"),
            "error": manifest.codec_error(name),
        }
    episode_counts = Counter(episode.source for episode in manifest.kept_episodes)
    sources = []
    for source in manifest.sources:
        sources.append({**source.model_dump(mode="json"), "episodes": episode_counts[source.name]})

    return {
        "format_version": FORMAT_VERSION,
        "episodes": len(manifest.kept_episodes),
        "fps": manifest.rates,
        "frames": index.rows,
        "unusable_frames": int((~index.usable).sum()),
        "usable_starts": int(index.starts(manifest.settings.horizon).sum()),
        "shards": len(manifest.shards),
        **manifest.settings.model_dump(mode="json"),
        "horizon": manifest.settings.horizon,
        "robot": manifest.robot.model_dump(mode="json"),
        "texts": manifest.texts,
        "columns": columns,
        "sources": sources,
        "skipped": manifest.skipped,
        "missing_files": missing_files,
    }


def store_lines(folder: Folder, manifest: Manifest) -> list[str]:
    """Describes a finished store: the overview, and then what only its index and its files can tell."""
    index = Index(folder, manifest)
    missing_files = _missing_files(folder, manifest)
    usable = np.concatenate([index.usable[index.rows_of(episode)] for episode in manifest.kept_episodes])
    starts = int(index.starts(manifest.settings.horizon).sum())
    lines = [*overview_lines(manifest), chunk_line(usable, starts)]
    if missing_files:
        lines.append(f"INCOMPLETE: {listing(missing_files)} missing")
    return lines


def overview_lines(manifest: Manifest) -> list[str]:
    """Describes a store from its manifest alone, so that it also works for a store that is only planned."""
    settings = manifest.settings
    lines = _episode_lines(manifest)
    for view in settings.views:
        lines.append(f"View {view}: {_join_distinct(source.cameras[view] for source in manifest.sources)}")
    lines.append(f"Frame rate: {frame_rates(manifest) or 'not stated; give it with --fps'}")
    lines += dimension_lines(manifest.robot)
    lines.append(f"Instruction: {settings.instruction} (of {', '.join(manifest.texts)})")

    images = f"Images {settings.image_size} px ({settings.resize})"
    if settings.sensor_depth:
        images += ", with sensor depth"
    lines.append(f"{images}; stride {settings.stride}; key frames {', '.join(map(str, settings.key_frames))}")

    stale_shards = sum(shard.written_with is not None for shard in manifest.shards)
    if stale_shards:
        lines.append(
            f"The JSON members of {stale_shards} shards hold earlier defaults. "
            "Read those through open_store or to_samples."
        )
    return lines


def _episode_lines(manifest: Manifest) -> list[str]:
    """Counts the episodes, and names their sources and the episodes that are never trained on."""
    episodes = manifest.kept_episodes
    frames = sum(episode.length for episode in episodes)
    source_names = [source.name for source in manifest.sources]
    formats = _join_distinct(source.format for source in manifest.sources)
    lines = [
        f"{len(episodes)} episodes, {frames} frames, {len(manifest.shards)} shards",
        f"Sources: {listing(source_names)} ({formats})",
    ]
    if manifest.skipped:
        lines.append(f"Skipped: {listing(manifest.skipped)}")
    dropped = [episode.name for episode in manifest.episodes if episode.dropped]
    if dropped:
        lines.append(f"Dropped, as removed from their source: {listing(dropped)}")
    held_out = [episode.name for episode in episodes if episode.held_out]
    if held_out:
        lines.append(f"In their source's test or validation split, and so never trained on: {listing(held_out)}")
    return lines


def frame_rates(manifest: Manifest) -> str:
    """Lists the store's frame rates. The text is empty if no source states one."""
    return ", ".join(f"{rate:.3g}" for rate in manifest.rates)


def dimension_lines(robot: Robot) -> list[str]:
    """Lists the dimensions of the state and the action, with the kind of each and the evidence for that kind."""
    lines = []
    for title, keys in (("State", robot.state), ("Action", robot.action)):
        dimensions = robot.dimensions(keys)
        lines.append(f"{title} ({len(dimensions)}): {', '.join(keys)}")
        for line in table(_dimension_rows(dimensions)):
            lines.append(f"  {line}")
    if any(dimension.kind == "unknown" for dimension in robot.dimensions(robot.action)):
        lines.append(
            "Past an episode's end, unknown dimensions carry no loss. Say what they are, now or later, with "
            "--kind DIMENSIONS=KIND or --velocities DIMENSIONS."
        )
    return lines


def _dimension_rows(dimensions: Sequence[Dimension]) -> list[tuple[str, ...]]:
    """Makes one row for each run of neighbouring dimensions that have the same kind and evidence."""
    rows: list[tuple[str, ...]] = []
    first = 0
    for (kind, evidence), run in groupby(dimensions, key=lambda dimension: (dimension.kind, dimension.evidence)):
        last = first + len(list(run)) - 1
        positions = str(first)
        names = dimensions[first].name
        if last > first:
            positions += f"-{last}"
            names += f" to {dimensions[last].name}"
        rows.append((positions, names, kind, evidence or "no evidence was recorded"))
        first = last + 1
    return rows


def lost_column_lines(before: Manifest | None, after: Manifest) -> list[str]:
    """Returns a note if added episodes lack a signal or a text that the store had, and otherwise no line."""
    if before is None:
        return []
    kept = {*after.robot.signals, *after.texts}
    lost = [key for key in (*before.robot.signals, *before.texts) if key not in kept]
    if not lost:
        return []
    return [f"note: the new episodes lack {listing(lost)}, so only the runs that have begun can go on using that."]


def chunk_line(usable: Bool[np.ndarray, " rows"], starts: int) -> str:
    """Says at how many frames a training chunk can start, and why not at the others."""
    line = f"Training chunks can start at {starts} of {len(usable)} frames"
    if usable.all():
        return line
    return f"{line}: {(~usable).sum()} frames are unqualified, which excludes {len(usable) - starts} starts"


def column_rows(manifest: Manifest) -> list[tuple[str, ...]]:
    """Returns the table of the store's columns, with its headings as the first row."""
    rows: list[tuple[str, ...]] = [
        ("column", "size", "features", "codec", "error", "licence"),
        (FRAMES, readable_size(manifest.column_bytes(FRAMES)), "", "lossless", "", ""),
    ]
    for name, column in manifest.columns.items():
        card = column.teacher
        size = readable_size(manifest.column_bytes(name))
        shape = f"{card.grid[0]}x{card.grid[1]}x{card.width}"
        error = f"{manifest.codec_error(name):.2%}"
        rows.append((name, size, shape, column.codec, error, card.licence))
    return rows


def _missing_files(folder: Folder, manifest: Manifest) -> list[str]:
    present = folder.list()
    return [path for path, _ in manifest.files() if path not in present]


def _join_distinct(texts: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(texts))
