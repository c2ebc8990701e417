"""`inspect --html`: writes one self-contained page about a store, from the template html_report.html."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np
from jaxtyping import Float, UInt8

from evoscene_pipeline.tools import summary
from evoscene_pipeline.tools.pictures import SamplePictures, choose_starts, draw_sample, encode_picture
from evoscene_schemas.format.manifest import FRAMES
from evoscene_schemas.format.members import phrasings
from evoscene_schemas.reader.store import Store

EPISODES_SHOWN = 12
SAMPLES_SHOWN = 24
HISTOGRAM_BARS = 24
# In levels of 255. A camera that stays below either of these shows nothing.
DARK_MEAN = 8
FLAT_DEVIATION = 2


@dataclass(frozen=True)
class DimensionRange:
    """The values that one dimension of the state or the action takes."""

    name: str
    kind: str
    low: float
    high: float
    bar: tuple[float, float]  # Where the 1st and the 99th percentile lie between `low` and `high`, in percent.


def write_page(store: Store, path: Path) -> None:
    """Writes the page, with its pictures inside it, to `path`."""
    episodes = min(EPISODES_SHOWN, len(store.episodes))
    starts = choose_starts(store, episodes, per_episode=SAMPLES_SHOWN // episodes)
    samples = [draw_sample(store, episode, start) for episode, start in starts]
    lengths = [episode.length for episode in store.episodes]

    environment = jinja2.Environment(loader=jinja2.PackageLoader("evoscene_pipeline.tools", ""), autoescape=True)
    environment.filters["picture"] = _data_url
    page = environment.get_template("html_report.html").render(
        title=Path(store.folder.root).name,
        store=store,
        overview=summary.store_lines(store.folder, store.manifest),
        columns=summary.column_rows(store.manifest),
        lengths=lengths,
        histogram=_histogram(lengths),
        ranges={"action": _ranges(store, store.robot.action), "state": _ranges(store, store.robot.state)},
        samples=samples,
        instructions=_instructions(store, samples),
        warnings=_camera_warnings(store.views, samples),
        FRAMES=FRAMES,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8")


def _data_url(picture: UInt8[np.ndarray, "height width 3"], file_format: str) -> str:
    text = base64.b64encode(encode_picture(picture, file_format)).decode()
    return f"data:image/{file_format.lower()};base64,{text}"


def _histogram(lengths: Sequence[int]) -> list[tuple[int, float, float]]:
    """Returns each bar's count of episodes, and the least and the greatest length that it covers."""
    bars = min(HISTOGRAM_BARS, max(lengths) - min(lengths) + 1)
    counts, edges = np.histogram(lengths, bars)
    return list(zip(counts.tolist(), edges[:-1], edges[1:], strict=True))


def _instructions(store: Store, samples: Sequence[SamplePictures]) -> list[str]:
    codes, texts = store.index.texts(store.settings.instruction)
    instructions = []
    for sample in samples:
        row = store.index.first_row[sample.episode.name] + sample.frames[0]
        instructions.append(phrasings(texts[codes[row]])[0])
    return instructions


def _ranges(store: Store, keys: tuple[str, ...]) -> list[DimensionRange]:
    values: Float[np.ndarray, "rows width"] = store.index.signals(keys)
    ranges = []
    for dimension, its_values in zip(store.robot.dimensions(keys), values.T, strict=True):
        low, percentile_1, percentile_99, high = np.quantile(its_values, [0, 0.01, 0.99, 1]).tolist()
        scale = 100 / (high - low) if high > low else 0
        bar = ((percentile_1 - low) * scale, (percentile_99 - low) * scale)
        ranges.append(DimensionRange(dimension.name, dimension.kind, low, high, bar))
    return ranges


def _camera_warnings(views: Sequence[str], samples: Sequence[SamplePictures]) -> list[str]:
    """Finds blank and duplicated cameras in all the samples, which a glance at one sample could miss."""
    warnings = []
    for position in range(len(views)):
        for sample in samples:
            warning = _camera_warning(views, position, sample)
            if warning and warning not in warnings:
                warnings.append(warning)
    return warnings


def _camera_warning(views: Sequence[str], position: int, sample: SamplePictures) -> str | None:
    all_images = sample.pictures[FRAMES]
    images = all_images[:, position]
    if images.mean() < DARK_MEAN or images.std(axis=(1, 2)).max() < FLAT_DEVIATION:
        return f"{views[position]} is black or blank in {sample.episode.name}."
    for earlier in range(position):
        if np.array_equal(images, all_images[:, earlier]):
            return f"{views[position]} shows the same pictures as {views[earlier]} in {sample.episode.name}."
    return None
