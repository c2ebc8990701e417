"""The cheap checks over all episodes, which run before any GPU work and report every problem at once."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, pairwise
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from tqdm import tqdm

from evoscene_pipeline.config.reading import ReadOptions
from evoscene_pipeline.sources import evidence
from evoscene_pipeline.sources.archives import stem
from evoscene_pipeline.sources.discovery import Found
from evoscene_pipeline.sources.episode import content_digest, open_episode
from evoscene_pipeline.sources.evidence import Signs
from evoscene_pipeline.sources.recording import BadInput, Dataset, EpisodeRef, Place
from evoscene_pipeline.utils.parallel import map_in_processes
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import FRAMES, Episode, Manifest, Settings, Source
from evoscene_schemas.format.robot import Dimension, Robot
from evoscene_schemas.text import listing

_FOLDERS = re.compile(r"""(?<![^\s'"(:])/(?:[^/'"\s]+/)+""")  # Of an absolute path in a library's message.
DATASETS_DECODED = 64


@dataclass(frozen=True)
class EpisodeSchema:
    """What an episode looks like. Thousands share one."""

    cameras: tuple[tuple[str, str], ...]
    robot_name: str | None
    signals: tuple[tuple[str, tuple[Dimension, ...]], ...] = field(hash=False)  # Hashing these would take long.
    state: tuple[str, ...]
    action: tuple[str, ...]
    texts: tuple[str, ...]

    @property
    def views(self) -> tuple[str, ...]:
        return tuple(view for view, _ in self.cameras)

    def robot(self) -> Robot:
        return Robot(name=self.robot_name, signals=dict(self.signals), state=self.state, action=self.action)


@dataclass(frozen=True)
class Scan:
    form: EpisodeSchema
    usable: Bool[np.ndarray, " frames"]
    bounds: Float[np.ndarray, "2 state+action"]  # The least and the greatest value of each dimension.
    fps: float | None
    fingerprint: str
    files: list[Path]
    notes: tuple[str, ...]
    questions: dict[str, str]  # Those that a flag has answered, by its name.
    signs: Signs | None  # Only some episodes of each dataset are looked at so closely ...
    image_sizes: list[tuple[int, int]] | None  # ... and only one is decoded.


class _Task(NamedTuple):
    entry: EpisodeRef
    gathers: bool = False
    decodes: bool = False


@dataclass(frozen=True)
class ScannedEpisode:
    """A good episode of the sources."""

    episode: Episode
    entry: EpisodeRef
    scan: Scan
    place: Place


@dataclass(frozen=True)
class Problem:
    for_user: str
    for_manifest: str  # With no local path.

    @classmethod
    def at(cls, place: Place, source: str, message: str) -> "Problem":
        return cls(place.reword(message), _FOLDERS.sub("", place.reword(message, source)))


@dataclass
class ScanResult:
    sources: dict[str, Source] = field(default_factory=dict)
    offers: dict[str, ScannedEpisode] = field(default_factory=dict)  # By episode name, in the sources' order.
    problems: dict[str, Problem] = field(default_factory=dict)
    opened: set[str] = field(default_factory=set)  # The names that its datasets would have had as problems.
    gone: set[str] = field(default_factory=set)  # Episodes of the store that their source no longer has.
    # By episode: whether each dataset that has it, or a copy of it, puts it in a test split.
    splits: dict[str, dict[str, bool]] = field(default_factory=lambda: defaultdict(dict))
    removal_questions: dict[str, str] = field(default_factory=dict)  # By source.
    notes: list[str] = field(default_factory=list)


def scan_sources(
    found: Found, selection: Container[int], choices: ReadOptions, settings: Settings, existing: Manifest | None
) -> ScanResult:
    scans = _scan_all(found.datasets, choices, settings)
    result, own_names = ScanResult(notes=list(found.notes)), _names(found.datasets)
    names = _as_stored(own_names, found.datasets, scans, existing) if existing else own_names
    for place, message in found.problems.items():
        name = "/".join(_public_parts(place.label.with_name(stem(place.label.name)))[-2:])
        result.problems[name] = Problem.at(place, place.label.name, message)
    numbers = {}
    for name, own_name, dataset, its_scans in zip(names, own_names, found.datasets, scans, strict=True):
        parts = _public_parts(dataset.place.label)
        result.opened |= {*parts[:1], *map("/".join, pairwise(parts))}
        if dataset.is_whole and existing:  # What strays it still has are named again below.
            result.opened |= {key for key in existing.skipped if key.startswith(f"{name}/") and "." in key[len(name) :]}
        _add_dataset(result, name, dataset, its_scans)
        for entry in dataset.entries:
            result.splits[f"{name}/episode{entry.number}"][own_name] = entry.held_out
        if dataset.removal_question:
            result.removal_questions[name] = dataset.place.reword(dataset.removal_question)
        for place, message in dataset.strays.items():
            result.problems[f"{name}/{place.path.relative_to(dataset.place.path)}"] = Problem.at(
                dataset.place, name, message
            )
        if dataset.is_whole:
            numbers[name] = {entry.number for entry in dataset.entries}
    for episode in existing.episodes if existing else ():
        if episode.number in selection and episode.number not in numbers.get(episode.source, [episode.number]):
            result.gone.add(episode.name)
    _leave_out_copies(result, existing)
    return result


def describe_problems(problems: Mapping[str, Problem]) -> str:
    """A line for each, or one line for many episodes with the same cause."""
    names = defaultdict(list)
    for name, problem in problems.items():
        names[problem.for_user].append(name)
    return "\n".join(
        f"  {found[0]}{f' and {len(found) - 1} more' if found[1:] else ''}: {cause}" for cause, found in names.items()
    )


def difference(views: Sequence[str], robot: Robot, other_views: Sequence[str], other: Robot) -> str | None:
    """Why two episodes cannot share a store, with the remedy."""
    if tuple(views) != tuple(other_views):
        return f"the views are {', '.join(views)}, not {', '.join(other_views)}. Choose the same ones with --camera"
    for kind in ("state", "action"):
        ours, theirs = (
            " + ".join(f"{key} ({len(owner.signals[key])})" for key in getattr(owner, kind)) for owner in (robot, other)
        )
        if ours != theirs:
            return f"the {kind} is {ours}, not {theirs}. Choose common columns with --{kind} or --arms-only"
    if robot.name and other.name and robot.name != other.name:
        return f"the robot is {robot.name}, not {other.name}. If they are the same, say so with --robot NAME"
    return None


def _scan_all(datasets: Sequence[Dataset], choices: ReadOptions, settings: Settings) -> list[list[Scan | str]]:
    def scan(tasks: Sequence[_Task]) -> list[Scan | str]:
        results = map_in_processes(partial(_scan, choices=choices, settings=settings), tasks, worthwhile=16)
        return list(tqdm(results, "checking", len(tasks), leave=False, unit="episode", disable=None, delay=1))

    decoded, tasks = set(evidence.spread_out(len(datasets), DATASETS_DECODED)), []
    for number, dataset in enumerate(datasets):
        sample = set(evidence.spread_out(len(dataset.entries)))
        for position, entry in enumerate(dataset.entries):
            tasks.append(_Task(entry, gathers=position in sample, decodes=position == 0 and number in decoded))
    results = iter(scan(tasks))
    scans = [list(islice(results, len(dataset.entries))) for dataset in datasets]
    for dataset, its_scans in zip(datasets, scans, strict=True):
        # A fault in the one that was decoded may be in the type of all the dataset's images.
        if isinstance(its_scans[0], str):
            sound = [position for position, found in enumerate(its_scans) if isinstance(found, Scan)]
            for position in sound:
                its_scans[position] = _scan(_Task(dataset.entries[position], True, True), choices, settings)
                if isinstance(its_scans[position], Scan):
                    break
    return scans


def _scan(task: _Task, choices: ReadOptions, settings: Settings) -> Scan | str:
    try:
        episode = open_episode(task.entry, choices, settings)
        image_sizes = episode.first_sizes() if task.decodes else None
    except BadInput as problem:
        return str(problem)
    recording, rows = episode.recording, episode.recording.rows
    values = rows.joined((*recording.state, *recording.action))
    cameras, signals = tuple(episode.cameras.items()), tuple(recording.dimensions.items())
    return Scan(
        form=EpisodeSchema(cameras, recording.robot, signals, recording.state, recording.action, tuple(rows.texts)),
        usable=rows.usable,
        bounds=np.stack([values.min(axis=0), values.max(axis=0)]),
        fps=recording.fps,
        fingerprint=episode.fingerprint(),
        files=episode.files,
        notes=recording.notes,
        questions=recording.questions,
        signs=evidence.gather(rows.signals, recording.dimensions, recording.state) if task.gathers else None,
        image_sizes=image_sizes,
    )


def _leave_out_copies(result: ScanResult, existing: Manifest | None) -> None:
    """An episode whose rows and files are those of an episode of another dataset is built once."""
    stored, digests = existing.episode_by_name if existing else {}, dict[str, str]()
    for shard in existing.shards if existing else ():
        if FRAMES in shard.tars:
            digests |= dict(zip((piece.episode for piece in shard.pieces), shard.tars[FRAMES].made_from, strict=True))

    def digest(name: str) -> str | None:
        return content_digest(result.offers[name].scan.files) if name in result.offers else digests.get(name)

    originals = {mark: episode for episode in stored.values() if not episode.dropped for mark in episode.fingerprints}
    copies = defaultdict(list)
    for name, offer in list(result.offers.items()):
        original = originals.setdefault(offer.episode.fingerprint, offer.episode)
        if name not in stored and original.source != offer.episode.source and digest(name) == digest(original.name):
            del result.offers[name]
            copies[original.source].append(name)
            result.splits[original.name] |= result.splits.pop(name)
    result.notes += [f"{listing(names)}: the same as in {source}, and built once" for source, names in copies.items()]


def _add_dataset(result: ScanResult, name: str, dataset: Dataset, scans: Sequence[Scan | str]) -> None:
    forms = Counter(scan.form for scan in scans if isinstance(scan, Scan))
    usual = max(forms, key=forms.__getitem__, default=None)
    odd = {
        form: difference(form.views, form.robot(), usual.views, usual.robot()) for form in forms if usual is not None
    }
    notes: Counter[str] = Counter()
    for entry, scan in zip(dataset.entries, scans, strict=True):
        episode_name = f"{name}/episode{entry.number}"
        if isinstance(scan, Scan) and (cause := odd[scan.form]):
            scan = f"{scan.files[0]} is unlike the other episodes: {cause}"
        if isinstance(scan, str):
            result.problems[episode_name] = Problem.at(dataset.place, name, scan)
            continue
        episode = Episode(
            name=episode_name,
            source=name,
            number=entry.number,
            length=len(scan.usable),
            fps=scan.fps,
            fingerprint=scan.fingerprint,
        )
        result.offers[episode_name] = ScannedEpisode(episode, entry, scan, dataset.place)
        notes.update(scan.notes)
    result.notes += [f"{name}: {note}" for note in dataset.notes]
    result.notes += [f"{name}, {count} of {len(scans)} episodes: {note}" for note, count in notes.items()]
    if usual is not None:
        source = Source(name=name, format=dataset.format, cameras=dict(usual.cameras))
        result.sources[name] = source.replace(hub_id=dataset.hub_id, licence=dataset.licence, archive=dataset.archive)


def _public_parts(label: PurePosixPath) -> list[str]:
    """Stores get published, so no user's name."""
    return [part for part in label.parts if part not in ("/", Path.home().name, os.environ.get("USER"))]


def _names(datasets: Sequence[Dataset]) -> list[str]:
    """The last parts of each path, as many as tell the datasets apart."""
    paths = [_public_parts(dataset.place.label) for dataset in datasets]
    counts = [dataset.name_parts for dataset in datasets]
    while True:
        names = ["/".join(path[-count:]) or "dataset" for path, count in zip(paths, counts, strict=True)]
        taken = Counter(names)
        clashes = [position for position, name in enumerate(names) if taken[name] > 1]
        if not clashes:
            return names
        if all(counts[position] >= len(paths[position]) for position in clashes):
            raise EvoSceneError(f"Two of the sources are both named {names[clashes[0]]}. Give only one of them.")
        for position in clashes:
            counts[position] += 1


def _as_stored(
    names: Sequence[str], datasets: Sequence[Dataset], scans: Sequence[Sequence[Scan | str]], existing: Manifest
) -> list[str]:
    """A dataset that was renamed or packed since the last build keeps its name, and is not stored twice."""
    stored = {(e.number, mark): e.source for e in existing.episodes for mark in e.fingerprints}
    result, taken = list(names), {*names}
    stored_names = set(stored.values())
    for position, (dataset, its_scans) in enumerate(zip(datasets, scans, strict=True)):
        sound = {e.number: scan for e, scan in zip(dataset.entries, its_scans, strict=True) if isinstance(scan, Scan)}
        matches = Counter(stored.get((number, scan.fingerprint)) for number, scan in sound.items())
        for earlier, _ in matches.most_common() if names[position] not in stored_names else ():
            if earlier and earlier not in taken and _continues(earlier, sound, existing):
                result[position] = earlier
                taken.add(earlier)
                break
    return result


def _continues(source: str, scans: Mapping[int, Scan], existing: Manifest) -> bool:
    """Whether no episode differs from the stored source's of the same number. If one does, they only overlap."""
    pairs = [(existing.episode_by_name.get(f"{source}/episode{number}"), scan) for number, scan in scans.items()]
    # A file that has gained an episode changes the fingerprints of the others in it.
    grown = {file for stored, scan in pairs if not stored for file in scan.files}
    return all(
        scan.fingerprint in stored.fingerprints or (len(scan.usable) == stored.length and grown & set(scan.files))
        for stored, scan in pairs
        if stored
    )
