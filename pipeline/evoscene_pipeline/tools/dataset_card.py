"""Writes the dataset card of a published store. It is made from the manifest alone, which holds no local path."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import yaml

from evoscene_pipeline.tools.summary import column_rows, frame_rates
from evoscene_schemas.format.manifest import FORMAT_VERSION, FRAMES, Manifest

CARD = "README.md"
PREVIEW = "preview.jpg"
SOURCES_LISTED = 100
_NOT_RECORDED = "not recorded"
_MARKUP = re.compile(
    r"[\\`*\[\]<>|&!~$#@]"  # Characters that Markdown, HTML or the Hub give a meaning.
    r"|(?<![^\W_])_|_(?![^\W_])"  # An underscore, unless it stands inside a word.
    r"|:(?=/)|(?<=www)\."  # What would turn an address into a link.
)

Row = Sequence[str]


def dataset_card(manifest: Manifest, repo: str, has_preview: bool) -> str:
    """Returns the README.md, in Markdown, for a store that is published as the Hub dataset `repo`."""
    name = repo.partition("/")[2]
    episodes = manifest.kept_episodes
    frames = sum(episode.length for episode in episodes)
    column_headings, *columns = column_rows(manifest)

    paragraphs = [
        _front_matter(manifest, name),
        f"# {_escape(name)}",
        f"An EvoScene store (format version {FORMAT_VERSION}): {len(episodes):,} robot episodes and "
        f"{frames:,} frames, with the features of frozen teachers, in {len(manifest.shards):,} WebDataset shards.",
    ]
    if has_preview:
        paragraphs.append(f"![Cameras, and the principal components of each teacher's features]({PREVIEW})")
    paragraphs += [
        _table(("", ""), _fact_rows(manifest)),
        "## Columns",
        _table(column_headings, columns),
        "Error is ‖decoded - x‖ / ‖x - mean‖, measured on every frame while building.",
        _table(("column", "weights", "SHA-256"), _weight_rows(manifest)),
        "## Use",
        _usage(manifest, repo),
        "## Sources",
        _table(("dataset", "format", "episodes", "licence"), _source_rows(manifest)),
        "## Licences",
        *_licence_paragraphs(manifest),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _front_matter(manifest: Manifest, name: str) -> str:
    """Returns the YAML header from which the Hub learns the dataset's tags and files."""
    # The index stays out: beside a tar config, a Parquet one would be opened as a tar.
    configs = []
    for column in manifest.all_columns:
        data_files = [{"split": "train", "path": f"{column}/*/*.tar"}]
        config: dict[str, Any] = {"config_name": column, "data_files": data_files}
        if column == FRAMES:
            config["default"] = True
        configs.append(config)
    header = {
        "license": "other",
        "license_name": "per-column",
        "pretty_name": name,
        "task_categories": ["robotics"],
        "tags": ["evoscene", "webdataset", "robotics"],
        "configs": configs,
    }
    return f"---\n{yaml.safe_dump(header, sort_keys=False, allow_unicode=True)}---"


def _fact_rows(manifest: Manifest) -> list[Row]:
    settings = manifest.settings
    robot = manifest.robot
    return [
        ("Robot", robot.name or _NOT_RECORDED),
        ("Frames/s", frame_rates(manifest) or _NOT_RECORDED),
        ("Views", f"{', '.join(settings.views)}; {settings.image_size} px, {settings.resize}, lossless"),
        ("State", f"{len(robot.dimensions(robot.state))} values: {', '.join(robot.state)}"),
        ("Action", f"{len(robot.dimensions(robot.action))} values: {', '.join(robot.action)}"),
        ("Features", f"every {settings.stride} frames, and the last" if settings.stride > 1 else "every frame"),
        ("Key frames", ", ".join(map(str, settings.key_frames))),
        ("Skipped episodes", f"{len(manifest.skipped)}, with the reasons in manifest.json"),
    ]


def _weight_rows(manifest: Manifest) -> list[Row]:
    rows: list[Row] = []
    for name, column in manifest.columns.items():
        for network, weights in column.teacher.weights.items():
            origin = weights.hub_id or f"{network}, from a local file"
            rows.append((name, origin, weights.sha256))
    return rows


def _source_rows(manifest: Manifest) -> list[Row]:
    episode_counts = Counter(episode.source for episode in manifest.kept_episodes)
    rows: list[Row] = []
    for source in manifest.sources[:SOURCES_LISTED]:
        name = f"{source.name} ({source.hub_id})" if source.hub_id else source.name
        rows.append((name, source.format, f"{episode_counts[source.name]:,}", source.licence or _NOT_RECORDED))

    unlisted = manifest.sources[SOURCES_LISTED:]
    if unlisted:
        episodes = sum(episode_counts[source.name] for source in unlisted)
        licences = sorted({source.licence or _NOT_RECORDED for source in unlisted})
        rows.append((f"{len(unlisted)} more, in manifest.json", "", f"{episodes:,}", ", ".join(licences)))
    return rows


def _usage(manifest: Manifest, repo: str) -> str:
    lines = [
        "```sh",
        f"evoscene-train hf://datasets/{repo} --out RUN",
        "```",
        "",
        "```python",
        "import evoscene_schemas",
        "",
        f'store = evoscene_schemas.open_store("hf://datasets/{repo}")',
        "sample = store.sample(store.episodes[0].name, 0)",
        "sample.images, sample.state, sample.actions",
    ]
    for name in manifest.columns:
        lines.append(f'sample.targets["{name}"]  # now, then each key frame')
    lines.append("```")
    return "\n".join(lines)


def _licence_paragraphs(manifest: Manifest) -> list[str]:
    paragraphs = [
        "The sources' terms apply to every column, also where they are not recorded above. Each teacher's own licence "
        "applies to its column as well; the table of columns names it."
    ]
    for name, column in manifest.columns.items():
        if column.teacher.is_non_commercial:
            paragraphs.append(
                f"The teacher of {_escape(name)} is for non-commercial use only ({_escape(column.teacher.licence)}). "
                "Treat its features, and any model trained on them, as non-commercial too."
            )
    if "pi3" in manifest.columns or "pi3x" in manifest.columns:
        paragraphs.append("Credit [Pi3](https://github.com/yyfz/Pi3) for its features.")
    return paragraphs


def _table(headings: Row, rows: Sequence[Row]) -> str:
    lines = [_table_line(headings), _table_line(["---"] * len(headings))]
    for row in rows:
        lines.append(_table_line([_escape(cell) for cell in row]))
    return "\n".join(lines)


def _table_line(cells: Row) -> str:
    return f"| {' | '.join(cells)} |"


def _escape(text: str) -> str:
    """Makes text from a dataset safe to show: no markup, link or line break survives."""
    one_line = " ".join(text.split())
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", one_line)
