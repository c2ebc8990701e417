"""The dataset card of a published store. It is made from the manifest alone, which holds no local path."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import yaml

from evoscene_pipeline.tools.summary import column_rows
from evoscene_schemas.format.manifest import FORMAT_VERSION, FRAMES, Manifest

CARD, PREVIEW = "README.md", "preview.jpg"
SOURCES_LISTED = 100
_PI3_CREDIT = "Credit [Pi3](https://github.com/yyfz/Pi3) for its features."


def dataset_card(manifest: Manifest, repo: str, has_preview: bool) -> str:
    settings, robot = manifest.settings, manifest.robot
    header = {
        "license": "other",
        "license_name": "per-column",
        "pretty_name": repo.partition("/")[2],
        "task_categories": ["robotics"],
        "tags": ["evoscene", "webdataset", "robotics"],
        # The index stays out: beside a tar config, a Parquet one would be opened as a tar.
        "configs": [
            {"config_name": column, "data_files": [{"split": "train", "path": f"{column}/*/*.tar"}]}
            | ({"default": True} if column == FRAMES else {})
            for column in manifest.all_columns
        ],
    }
    frames = sum(episode.length for episode in manifest.kept_episodes)
    facts = [
        ("Robot", robot.name or "not recorded"),
        ("Frames/s", ", ".join(f"{rate:.3g}" for rate in manifest.rates) or "not recorded"),
        ("Views", f"{', '.join(settings.views)}; {settings.image_size} px, {settings.resize}, lossless"),
        *(
            (kind, f"{len(robot.dimensions(keys))} values: {', '.join(keys)}")
            for kind, keys in (("State", robot.state), ("Action", robot.action))
        ),
        ("Features", f"every {settings.stride} frames, and the last" if settings.stride > 1 else "every frame"),
        ("Key frames", ", ".join(map(str, settings.key_frames))),
        ("Skipped episodes", f"{len(manifest.skipped)}, with the reasons in manifest.json"),
    ]
    columns = column_rows(manifest)
    sections = [
        f"---\n{yaml.safe_dump(header, sort_keys=False, allow_unicode=True)}---",
        f"# {_text(repo.partition('/')[2])}",
        f"An EvoScene store (format version {FORMAT_VERSION}): {len(manifest.kept_episodes):,} robot episodes and "
        f"{frames:,} frames, with the features of frozen teachers, in {len(manifest.shards):,} WebDataset shards.",
        f"![Cameras, and the principal components of each teacher's features]({PREVIEW})" if has_preview else "",
        _table(("", ""), facts),
        "## Columns",
        _table(columns[0], columns[1:]),
        "Error is ‖decoded - x‖ / ‖x - mean‖, measured on every frame while building.",
        _table(("column", "weights", "SHA-256"), _weights(manifest)),
        "## Use",
        _usage(manifest, repo),
        "## Sources",
        _table(("dataset", "format", "episodes", "licence"), _sources(manifest)),
        "## Licences",
        "The sources' terms apply to every column, also where they are not recorded above. Each teacher's own licence "
        "applies to its column as well; the table of columns names it.",
        *_non_commercial_terms(manifest),
        _PI3_CREDIT if {"pi3", "pi3x"} & manifest.columns.keys() else "",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _non_commercial_terms(manifest: Manifest) -> Iterable[str]:
    for name, column in manifest.columns.items():
        if column.teacher.is_non_commercial:
            yield (
                f"The teacher of {_text(name)} is for non-commercial use only ({_text(column.teacher.licence)}). Treat "
                "its features, and any model trained on them, as non-commercial too."
            )


def _weights(manifest: Manifest) -> Iterable[Sequence[str]]:
    for name, column in manifest.columns.items():
        for network, weights in column.teacher.weights.items():
            yield name, weights.hub_id or f"{network}, from a local file", weights.sha256


def _sources(manifest: Manifest) -> Iterable[Sequence[str]]:
    counts = Counter(episode.source for episode in manifest.kept_episodes)
    for source in manifest.sources[:SOURCES_LISTED]:
        name = f"{source.name} ({source.hub_id})" if source.hub_id else source.name
        yield name, source.format, f"{counts[source.name]:,}", source.licence or "not recorded"
    if rest := manifest.sources[SOURCES_LISTED:]:
        licences = ", ".join(sorted({source.licence or "not recorded" for source in rest}))
        yield f"{len(rest)} more, in manifest.json", "", f"{sum(counts[source.name] for source in rest):,}", licences


def _usage(manifest: Manifest, repo: str) -> str:
    targets = "".join(f'\nsample.targets["{name}"]  # now, then each key frame' for name in manifest.columns)
    return (
        f"```sh\nevoscene-train hf://datasets/{repo} --out RUN\n```\n\n"
        f'```python\nimport evoscene_schemas\n\nstore = evoscene_schemas.open_store("hf://datasets/{repo}")\n'
        f"sample = store.sample(store.episodes[0].name, 0)\nsample.images, sample.state, sample.actions{targets}\n```"
    )


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *(map(_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _text(value: str) -> str:
    """Dataset text stays text: no markup, link or line break survives."""
    return re.sub(
        r"[\\`*\[\]<>|&!~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=/)|(?<=www)\.",
        lambda m: f"&#{ord(m[0])};",
        " ".join(value.split()),
    )
