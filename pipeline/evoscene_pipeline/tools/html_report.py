"""`inspect --html`: one self-contained page for a store."""

import base64
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np
from jaxtyping import Float, UInt8

from evoscene_pipeline.tools import summary
from evoscene_pipeline.tools.pictures import Shown, choose_starts, encoded, show
from evoscene_schemas.format.manifest import FRAMES
from evoscene_schemas.format.members import phrasings
from evoscene_schemas.reader.store import Store

EPISODES_SHOWN, SAMPLES_SHOWN = 12, 24
BARS = 24
DARK, FLAT = 8, 2  # In levels of 255.


@dataclass(frozen=True)
class Range:
    name: str
    kind: str
    low: float
    high: float
    bar: tuple[float, float]  # Where the 1st and the 99th percentile lie between the two, in percent.


def write_page(store: Store, path: Path) -> None:
    episodes = min(EPISODES_SHOWN, len(store.episodes))
    samples = [show(store, *start) for start in choose_starts(store, episodes, SAMPLES_SHOWN // episodes)]
    codes, texts = store.index.texts(store.settings.instruction)
    lengths = [episode.length for episode in store.episodes]
    counts, edges = np.histogram(lengths, min(BARS, max(lengths) - min(lengths) + 1))

    environment = jinja2.Environment(loader=jinja2.PackageLoader("evoscene_pipeline.tools", ""), autoescape=True)
    environment.filters["picture"] = _data_url
    page = environment.get_template("html_report.html").render(
        title=Path(store.folder.root).name,
        store=store,
        overview=summary.facts(store.folder, store.manifest),
        columns=summary.column_rows(store.manifest),
        lengths=lengths,
        histogram=list(zip(counts.tolist(), edges, edges[1:], strict=False)),
        ranges={kind: _ranges(store, getattr(store.robot, kind)) for kind in ("action", "state")},
        samples=samples,
        instructions=[phrasings(texts[codes[store.index.first_row[s.episode.name] + s.frames[0]]])[0] for s in samples],
        warnings=_warnings(store, samples),
        FRAMES=FRAMES,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8")


def _data_url(picture: UInt8[np.ndarray, "height width 3"], kind: str) -> str:
    return f"data:image/{kind.lower()};base64,{base64.b64encode(encoded(picture, kind)).decode()}"


def _ranges(store: Store, keys: tuple[str, ...]) -> list[Range]:
    values: Float[np.ndarray, "rows width"] = store.index.signals(keys)
    ranges = []
    for dimension, column in zip(store.robot.dimensions(keys), values.T, strict=True):
        low, first, last, high = np.quantile(column, [0, 0.01, 0.99, 1]).tolist()
        scale = 100 / (high - low) if high > low else 0
        ranges.append(Range(dimension.name, dimension.kind, low, high, ((first - low) * scale, (last - low) * scale)))
    return ranges


def _warnings(store: Store, samples: list[Shown]) -> list[str]:
    """What a glance at one sample could miss."""
    warnings = []
    for position, view in enumerate(store.views):
        for sample in samples:
            images = sample.pictures[FRAMES][:, position]
            twins = [
                store.views[other]
                for other in range(position)
                if np.array_equal(images, sample.pictures[FRAMES][:, other])
            ]
            if images.mean() < DARK or images.std(axis=(1, 2)).max() < FLAT:
                warnings.append(f"{view} is black or blank in {sample.episode.name}.")
            elif twins:
                warnings.append(f"{view} shows the same pictures as {twins[0]} in {sample.episode.name}.")
    return list(dict.fromkeys(warnings))
