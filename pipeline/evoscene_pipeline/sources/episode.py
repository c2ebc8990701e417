"""Opens an episode with the user's options, and checks all that can be checked without decoding it."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import xxhash

from evoscene_pipeline.config.reading import ReadOptions
from evoscene_pipeline.sources.columns import map_cameras, map_signals, notes_on_unused
from evoscene_pipeline.sources.recording import BadInput, EpisodeRef, Recording, Track, is_blank, reading
from evoscene_schemas.format.images import encode_depth, encode_image, resize_depth, resize_image
from evoscene_schemas.format.manifest import Settings
from evoscene_schemas.writer.shards import Frame


@dataclass(frozen=True)
class OpenEpisode:
    """Holds an episode whose views, state and action are chosen, and decodes its frames."""

    recording: Recording  # With `state` and `action` settled.
    cameras: dict[str, str]  # The camera's key, by view.
    colours: Sequence[Track]  # One for each view.
    depths: Sequence[Track]  # One for each view with --sensor-depth, and otherwise none.
    settings: Settings
    treatments: tuple[str, ...]  # What is done to the frames that is not usual.

    @property
    def tracks(self) -> tuple[Track, ...]:
        """Lists the colour tracks, then the depth tracks."""
        return (*self.colours, *self.depths)

    @property
    def files(self) -> list[Path]:
        """Lists each file that holds frames, once."""
        files: list[Path] = []
        for track in self.tracks:
            files.extend(track.files)
        return list(dict.fromkeys(files))

    def fingerprint(self) -> str:
        """Hashes the rows and the files' sizes, which tells episodes apart without decoding them.

        Manifests hold this hash, so what goes into it must not change.
        """
        rows = self.recording.rows
        digest = xxhash.xxh3_128()
        for key, values in sorted(rows.signals.items()):
            digest.update(key.encode() + values.tobytes())
        for key, texts in sorted(rows.texts.items()):
            if key == "task" or texts != rows.texts["task"]:
                digest.update(ascii((key, _text_changes(texts))).encode())
        sizes = [file.stat().st_size for file in self.files]
        digest.update(rows.usable.tobytes())
        digest.update(ascii((self.cameras, sizes, *self.treatments)).encode())
        return digest.hexdigest()

    def image_sizes(self) -> list[tuple[int, int]]:
        """Returns the width and height of each view.

        It decodes the first frame of every track, which shows whether its type can be read.
        """
        sizes = []
        for track in self.tracks:
            first_frame = next(iter(track.read(range(1))))
            height, width = first_frame.shape[:2]
            sizes.append((width, height))
        return sizes[: len(self.colours)]

    def frames(self, rows: range) -> Iterator[Frame]:
        """Yields the frames of these rows one at a time, resized and encoded."""
        size = self.settings.image_size
        mode = self.settings.resize
        views = len(self.colours)
        readers = [track.read(rows) for track in self.tracks]
        for pictures in zip(*readers, strict=True):  # One row of every track.
            images = [encode_image(resize_image(rgb, size, mode)) for rgb in pictures[:views]]
            depths = [encode_depth(resize_depth(metres, size, mode)) for metres in pictures[views:]]
            yield Frame(images=images, depths=depths)


@dataclass(frozen=True)
class _RedBlueSwapped:
    """Reads another track with its red and blue channels exchanged."""

    track: Track

    @property
    def files(self) -> Sequence[Path]:
        return self.track.files

    def check(self) -> str:
        self.track.check()
        return "red and blue are exchanged"

    def read(self, rows: range) -> Iterator[np.ndarray]:
        return (pixels[..., ::-1] for pixels in self.track.read(rows))


def open_episode(ref: EpisodeRef, options: ReadOptions, settings: Settings) -> OpenEpisode:
    """Opens an episode and chooses its cameras and columns. It raises `BadInput` if it cannot be built."""
    recording = ref.open()
    cameras = map_cameras(recording, options)
    recording = replace(
        recording,
        rows=replace(recording.rows, usable=recording.rows.usable | options.keep_unqualified),
        state=map_signals("state", recording, options),
        action=map_signals("action", recording, options),
    )
    for topic, question in recording.questions.items():
        if not getattr(options, topic):
            raise BadInput(question)
    _check_signals(recording)
    _check_instruction(recording, settings.instruction)

    depths = _depth_tracks(recording, cameras) if settings.sensor_depth else []
    colours = [recording.cameras[key] for key in cameras.values()]
    if "red_blue" in recording.doubts and options.red_blue == "swap":
        colours = [_RedBlueSwapped(track) for track in colours]
    treatments = _check_tracks([*colours, *depths])

    notes = (
        *recording.notes,
        *treatments,
        *notes_on_unused(recording, cameras),
        *_notes_on_texts(recording, settings.instruction),
    )
    return OpenEpisode(replace(recording, notes=notes), cameras, colours, depths, settings, treatments)


def content_digest(files: Sequence[Path]) -> str:
    """Hashes every byte of these files. The workers do it, because they read the files anyway."""
    digest = xxhash.xxh3_128()
    for file in files:
        with reading(file):
            digest.update(_file_digest(file, file.stat().st_ctime_ns))
    return digest.hexdigest()


@lru_cache(maxsize=64)  # Many episodes, or pieces of one, can share a file.
def _file_digest(path: Path, _changed_at: int) -> bytes:
    """Hashes one file. `_changed_at` is only there so that a changed file misses the cache."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).digest()


def _text_changes(texts: Sequence[str]) -> list[tuple[int, str]]:
    """Lists the rows at which a new text starts, each with that text."""
    changes = []
    for row, text in enumerate(texts):
        if row == 0 or text != texts[row - 1]:
            changes.append((row, text))
    return changes


def _check_signals(recording: Recording) -> None:
    """Refuses a state or an action that lacks a finite value in some row."""
    rows = recording.rows
    length = len(rows.usable)
    for key in (*recording.state, *recording.action):
        if len(rows.signals[key]) != length:
            raise BadInput(f"{recording.file} has {len(rows.signals[key])} rows of {key} and {length} actions")
        with np.errstate(over="ignore"):
            is_finite = np.isfinite(rows.joined([key])).all(axis=1)
        bad_rows = np.flatnonzero(~is_finite)
        if len(bad_rows):
            raise BadInput(f"{recording.file} has a missing or non-finite value in {key} at row {bad_rows[0]}")


def _check_instruction(recording: Recording, instruction: str) -> None:
    if instruction in recording.rows.texts:
        return
    available = ", ".join(recording.rows.texts)
    if instruction in recording.text_faults:
        raise BadInput(f"{recording.text_faults[instruction]}. Or choose another --instruction: {available}")
    raise BadInput(f"--instruction {instruction} is not among the text columns: {available}")


def _depth_tracks(recording: Recording, cameras: dict[str, str]) -> list[Track]:
    lacking = [key for key in cameras.values() if key not in recording.depths]
    if lacking:
        raise BadInput(
            f"there is no depth for {', '.join(lacking)}. Omit --sensor-depth, or choose views with --camera"
        )
    return [recording.depths[key] for key in cameras.values()]


def _check_tracks(tracks: Sequence[Track]) -> tuple[str, ...]:
    """Checks each track, and returns what is done to their frames that is not usual."""
    treatments = []
    for track in tracks:
        treatment = track.check()
        if treatment and treatment not in treatments:
            treatments.append(treatment)
    return tuple(treatments)


def _notes_on_texts(recording: Recording, instruction: str) -> Iterator[str]:
    texts = recording.rows.texts
    left_out = [key for key in recording.text_faults if key not in texts]
    if left_out:
        yield f"these texts contradict themselves, and are left out: {', '.join(left_out)}"
    is_the_task = texts[instruction] is texts["task"]
    if not is_the_task and any(map(is_blank, set(texts[instruction]))):
        yield f"rows with no {instruction} have an empty instruction"
