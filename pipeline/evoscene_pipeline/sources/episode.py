"""Opens an episode under the user's choices, and checks all that can be checked without decoding it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import xxhash

from evoscene_pipeline.config.reading import ReadOptions
from evoscene_pipeline.sources.columns import left_out, map_cameras, map_signals
from evoscene_pipeline.sources.recording import BadInput, EpisodeRef, Recording, Track, is_blank, reading
from evoscene_schemas.format.images import encode_depth, encode_image, resize_depth, resize_image
from evoscene_schemas.format.manifest import Settings
from evoscene_schemas.writer.shards import Frame


@dataclass(frozen=True)
class OpenEpisode:
    recording: Recording  # With `state` and `action` settled.
    cameras: dict[str, str]  # By view.
    colours: Sequence[Track]
    depths: Sequence[Track]
    settings: Settings
    treatments: tuple[str, ...]  # What is done to the frames that is not usual.

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys(file for track in (*self.colours, *self.depths) for file in track.files))

    def fingerprint(self) -> str:
        rows, digest = self.recording.rows, xxhash.xxh3_128()
        for key, values in sorted(rows.signals.items()):
            digest.update(key.encode() + values.tobytes())
        for key, texts in sorted(rows.texts.items()):
            if key != "task" and texts == rows.texts["task"]:
                continue
            changes = [(row, text) for row, text in enumerate(texts) if row == 0 or text != texts[row - 1]]
            digest.update(ascii((key, changes)).encode())
        sizes = [file.stat().st_size for file in self.files]
        digest.update(rows.usable.tobytes() + ascii((self.cameras, sizes, *self.treatments)).encode())
        return digest.hexdigest()

    def first_sizes(self) -> list[tuple[int, int]]:
        """The width and height of each view. It decodes the first frame, which shows whether its type can be read."""
        pictures = [next(iter(track.read(range(1)))) for track in (*self.colours, *self.depths)]
        return [(picture.shape[1], picture.shape[0]) for picture in pictures[: len(self.colours)]]

    def frames(self, rows: range) -> Iterator[Frame]:
        """Resized and encoded, one at a time."""
        size, mode, views = self.settings.image_size, self.settings.resize, len(self.colours)
        for pictures in zip(*(track.read(rows) for track in (*self.colours, *self.depths)), strict=True):
            yield Frame(
                images=[encode_image(resize_image(rgb, size, mode)) for rgb in pictures[:views]],
                depths=[encode_depth(resize_depth(metres, size, mode)) for metres in pictures[views:]],
            )


@dataclass(frozen=True)
class _Swapped:
    track: Track

    @property
    def files(self) -> Sequence[Path]:
        return self.track.files

    def check(self) -> str:
        self.track.check()
        return "red and blue are exchanged"

    def read(self, rows: range) -> Iterator[np.ndarray]:
        return (pixels[..., ::-1] for pixels in self.track.read(rows))


def open_episode(entry: EpisodeRef, choices: ReadOptions, settings: Settings) -> OpenEpisode:
    recording = entry.open()
    rows, cameras = recording.rows, map_cameras(recording, choices)
    recording = replace(
        recording,
        rows=replace(rows, usable=rows.usable | choices.keep_unqualified),
        state=map_signals("state", recording, choices),
        action=map_signals("action", recording, choices),
    )
    for topic, question in recording.questions.items():
        if not getattr(choices, topic):
            raise BadInput(question)
    for key in (*recording.state, *recording.action):
        if len(rows.signals[key]) != len(rows.usable):
            raise BadInput(
                f"{recording.file} has {len(rows.signals[key])} rows of {key} and {len(rows.usable)} actions"
            )
        with np.errstate(over="ignore"):
            broken = np.flatnonzero(~np.isfinite(rows.joined([key])).all(axis=1))
        if len(broken):
            raise BadInput(f"{recording.file} has a missing or non-finite value in {key} at row {broken[0]}")
    unusable = {key: cause for key, cause in recording.text_faults.items() if key not in rows.texts}
    if settings.instruction in unusable:
        raise BadInput(f"{unusable[settings.instruction]}. Or choose another --instruction: {', '.join(rows.texts)}")
    if settings.instruction not in rows.texts:
        raise BadInput(f"--instruction {settings.instruction} is not among the text columns: {', '.join(rows.texts)}")
    if settings.sensor_depth and (blind := [key for key in cameras.values() if key not in recording.depths]):
        raise BadInput(f"there is no depth for {', '.join(blind)}. Omit --sensor-depth, or choose views with --camera")

    colours = [recording.cameras[key] for key in cameras.values()]
    if "red_blue" in recording.doubts and choices.red_blue == "swap":
        colours = list(map(_Swapped, colours))
    depths = [recording.depths[key] for key in cameras.values() if settings.sensor_depth]
    treatments = tuple(dict.fromkeys(remark for track in (*colours, *depths) if (remark := track.check())))
    notes = (*recording.notes, *treatments, *left_out(recording, cameras))
    if unusable:
        notes += (f"these texts contradict themselves, and are left out: {', '.join(unusable)}",)
    if (texts := rows.texts[settings.instruction]) is not rows.texts["task"] and any(map(is_blank, set(texts))):
        notes += (f"rows with no {settings.instruction} have an empty instruction",)
    return OpenEpisode(replace(recording, notes=notes), cameras, colours, depths, settings, treatments)


def content_digest(files: Sequence[Path]) -> str:
    """Of every byte. Workers take it, because they read these files anyway."""
    digest = xxhash.xxh3_128()
    for file in files:
        with reading(file):
            digest.update(_file_digest(file, file.stat().st_ctime_ns))
    return digest.hexdigest()


@lru_cache(maxsize=64)  # Many episodes, or pieces of one, can share a file.
def _file_digest(path: Path, _changed: int) -> bytes:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.digest()
