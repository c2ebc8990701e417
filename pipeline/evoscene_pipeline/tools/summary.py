"""A store in a few lines of text, or as JSON."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
from jaxtyping import Bool

from evoscene_schemas.format.manifest import FORMAT_VERSION, FRAMES, Manifest
from evoscene_schemas.format.robot import Robot
from evoscene_schemas.reader.index import Index
from evoscene_schemas.storage.folder import Folder
from evoscene_schemas.text import listing, readable_size, table


def overview(manifest: Manifest) -> Iterator[str]:
    settings, robot = manifest.settings, manifest.robot
    episodes = manifest.kept_episodes
    frames = sum(episode.length for episode in episodes)
    formats = ", ".join(dict.fromkeys(source.format for source in manifest.sources))
    yield f"{len(episodes)} episodes, {frames} frames, {len(manifest.shards)} shards"
    yield f"Sources: {listing([source.name for source in manifest.sources])} ({formats})"
    if manifest.skipped:
        yield f"Skipped: {listing(manifest.skipped)}"
    if dropped := [episode.name for episode in manifest.episodes if episode.dropped]:
        yield f"Dropped, as removed from their source: {listing(dropped)}"
    if held_out := [episode.name for episode in episodes if episode.held_out]:
        yield f"In their source's test or validation split, and so never trained on: {listing(held_out)}"
    for view in settings.views:
        yield f"View {view}: {', '.join(dict.fromkeys(source.cameras[view] for source in manifest.sources))}"
    yield f"Frame rate: {', '.join(f'{rate:.3g}' for rate in manifest.rates) or 'not stated; give it with --fps'}"
    yield from dimension_lines(robot)
    yield f"Instruction: {settings.instruction} (of {', '.join(manifest.texts)})"
    yield (
        f"Images {settings.image_size} px ({settings.resize}){', with sensor depth' if settings.sensor_depth else ''}; "
        f"stride {settings.stride}; key frames {', '.join(map(str, settings.key_frames))}"
    )
    if stale := sum(shard.written_with is not None for shard in manifest.shards):
        yield f"The JSON members of {stale} shards hold earlier defaults. Read those through open_store or to_samples."


def dimension_lines(robot: Robot) -> Iterator[str]:
    """Each dimension's kind and the evidence for it, with a line for each run of like ones."""
    for title, keys in (("State", robot.state), ("Action", robot.action)):
        dimensions, rows = robot.dimensions(keys), []
        for (kind, evidence), run in groupby(enumerate(dimensions), lambda found: (found[1].kind, found[1].evidence)):
            members = list(run)
            ends = dict([members[0], members[-1]])
            names = " to ".join(dimension.name for dimension in ends.values())
            rows.append(("-".join(map(str, ends)), names, kind, evidence or "no evidence was recorded"))
        yield f"{title} ({len(dimensions)}): {', '.join(keys)}"
        yield from (f"  {line}" for line in table(rows))
    if any(dimension.kind == "unknown" for dimension in robot.dimensions(robot.action)):
        yield (
            "Past an episode's end, unknown dimensions carry no loss. Say what they are, now or later, with "
            "--kind DIMENSIONS=KIND or --velocities DIMENSIONS."
        )


def lost_columns(before: Manifest | None, after: Manifest) -> Iterator[str]:
    kept = {*after.robot.signals, *after.texts}
    if before and (lost := [key for key in (*before.robot.signals, *before.texts) if key not in kept]):
        yield f"note: the new episodes lack {listing(lost)}, so only the runs that have begun can go on using that."


def chunk_line(usable: Bool[np.ndarray, " rows"], starts: int) -> str:
    line = f"Training chunks can start at {starts} of {len(usable)} frames"
    if usable.all():
        return line
    return f"{line}: {(~usable).sum()} frames are unqualified, which excludes {len(usable) - starts} starts"


def facts(folder: Folder, manifest: Manifest) -> list[str]:
    index, found = Index(folder, manifest), folder.list()
    usable = np.concatenate([index.usable[index.rows_of(episode)] for episode in manifest.kept_episodes])
    lines = [*overview(manifest), chunk_line(usable, int(index.starts(manifest.settings.horizon).sum()))]
    if missing := [path for path, _ in manifest.files() if path not in found]:
        lines.append(f"INCOMPLETE: {listing(missing)} missing")
    return lines


def column_rows(manifest: Manifest) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [("column", "size", "features", "codec", "error", "licence")]
    rows.append((FRAMES, readable_size(manifest.column_bytes(FRAMES)), "", "lossless", "", ""))
    for name, column in manifest.columns.items():
        card, error = column.teacher, f"{manifest.codec_error(name):.2%}"
        shape = f"{card.grid[0]}x{card.grid[1]}x{card.width}"
        rows.append((name, readable_size(manifest.column_bytes(name)), shape, column.codec, error, card.licence))
    return rows


def as_text(folder: Folder, manifest: Manifest) -> str:
    return "\n".join([*facts(folder, manifest), "", *table(column_rows(manifest))])


def as_json(folder: Folder, manifest: Manifest) -> dict[str, Any]:
    index, found = Index(folder, manifest), folder.list()
    counts = Counter(episode.source for episode in manifest.kept_episodes)
    teachers = {
        name: {**column.model_dump(mode="json"), "error": manifest.codec_error(name)}
        for name, column in manifest.columns.items()
    }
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
        "columns": {c: {"bytes": manifest.column_bytes(c), **teachers.get(c, {})} for c in manifest.all_columns},
        "sources": [{**source.model_dump(mode="json"), "episodes": counts[source.name]} for source in manifest.sources],
        "skipped": manifest.skipped,
        "missing_files": [path for path, _ in manifest.files() if path not in found],
    }
