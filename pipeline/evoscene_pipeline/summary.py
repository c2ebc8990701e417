"""A store in a few lines of text, or as JSON."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Bool

from evoscene_pipeline.planning import listing
from evoscene_pipeline.sizing import readable
from evoscene_schemas.folder import Folder
from evoscene_schemas.index import Index
from evoscene_schemas.manifest import FORMAT_VERSION, FRAMES, Manifest
from evoscene_schemas.text import table


def overview(manifest: Manifest) -> Iterator[str]:
    settings, robot = manifest.settings, manifest.robot
    frames = sum(episode.length for episode in manifest.episodes)
    formats = ", ".join(dict.fromkeys(source.format for source in manifest.sources))
    yield f"{len(manifest.episodes)} episodes, {frames} frames, {len(manifest.shards)} shards"
    yield f"Sources: {listing([source.name for source in manifest.sources])} ({formats})"
    if manifest.skipped:
        yield f"Skipped: {listing(manifest.skipped)}"
    for view in settings.views:
        yield f"View {view}: {', '.join(dict.fromkeys(source.cameras[view] for source in manifest.sources))}"
    for kind, keys in (("State", robot.state), ("Action", robot.action)):
        yield f"{kind} ({len(robot.dimensions(keys))}): {', '.join(keys)}"
    if moving := [str(position) for position, found in enumerate(robot.is_velocity(robot.action)) if found]:
        yield f"Action dimensions that become zero past an episode's end: {', '.join(moving)}"
    yield f"Instruction: {settings.instruction} (of {', '.join(manifest.texts)})"
    yield (
        f"Images {settings.image_size} px ({settings.resize}){', with sensor depth' if settings.sensor_depth else ''}; "
        f"stride {settings.stride}; key frames {', '.join(map(str, settings.key_frames))}"
    )


def chunk_line(usable: Bool[np.ndarray, " rows"], starts: int) -> str:
    line = f"Training chunks can start at {starts} of {len(usable)} frames"
    if usable.all():
        return line
    return f"{line}: {(~usable).sum()} frames are unqualified, which excludes {len(usable) - starts} starts"


def facts(folder: Folder, manifest: Manifest) -> list[str]:
    index, found = Index(folder, manifest), folder.list()
    lines = [*overview(manifest), chunk_line(index.usable, int(index.starts(manifest.settings.horizon).sum()))]
    if missing := [path for path, _ in manifest.files() if path not in found]:
        lines.append(f"INCOMPLETE: {listing(missing)} missing")
    return lines


def column_rows(manifest: Manifest) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [("column", "size", "features", "codec", "error", "licence")]
    rows.append((FRAMES, readable(manifest.column_bytes(FRAMES)), "", "lossless", "", ""))
    for name, column in manifest.columns.items():
        card, error = column.teacher, f"{manifest.codec_error(name):.2%}"
        shape = f"{card.grid[0]}x{card.grid[1]}x{card.width}"
        rows.append((name, readable(manifest.column_bytes(name)), shape, column.codec, error, card.licence))
    return rows


def as_text(folder: Folder, manifest: Manifest) -> str:
    return "\n".join([*facts(folder, manifest), "", *table(column_rows(manifest))])


def as_json(folder: Folder, manifest: Manifest) -> dict[str, Any]:
    index, found = Index(folder, manifest), folder.list()
    counts = Counter(episode.source for episode in manifest.episodes)
    teachers = {
        name: {**column.model_dump(mode="json"), "error": manifest.codec_error(name)}
        for name, column in manifest.columns.items()
    }
    return {
        "format_version": FORMAT_VERSION,
        "episodes": len(manifest.episodes),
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
