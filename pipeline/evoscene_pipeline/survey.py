"""The cheap checks over all episodes, which run before any GPU work and report every problem at once."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path, PurePosixPath

import numpy as np
from jaxtyping import Bool, Float
from tqdm import tqdm

from evoscene_pipeline.episodes import open_episode
from evoscene_pipeline.mapping import Choices
from evoscene_pipeline.parallel import map_in_processes
from evoscene_pipeline.sources.archives import stem
from evoscene_pipeline.sources.discovery import Found
from evoscene_pipeline.sources.recording import BadInput, Dataset, Entry, Place
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.manifest import Episode, Manifest, Settings, Source
from evoscene_schemas.robot import Dimension, Robot

_FOLDERS = re.compile(r"""(?<![^\s'"(:])/(?:[^/'"\s]+/)+""")  # Of an absolute path in a library's message.


@dataclass(frozen=True)
class Form:
    """What an episode looks like. Thousands share one."""

    cameras: tuple[tuple[str, str], ...]
    robot_name: str | None
    signals: tuple[tuple[str, tuple[Dimension, ...]], ...]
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
    form: Form
    usable: Bool[np.ndarray, " frames"]
    bounds: Float[np.ndarray, "2 state+action"]  # The least and the greatest value of each dimension.
    fps: float | None
    fingerprint: str
    files: list[Path]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Offer:
    """A good episode of the sources."""

    episode: Episode
    entry: Entry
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
class Survey:
    sources: dict[str, Source] = field(default_factory=dict)
    offers: dict[str, Offer] = field(default_factory=dict)  # By episode name, in the sources' order.
    problems: dict[str, Problem] = field(default_factory=dict)
    opened: set[str] = field(default_factory=set)  # The names that its datasets would have had as problems.
    notes: list[str] = field(default_factory=list)


def survey(found: Found, choices: Choices, settings: Settings, existing: Manifest | None) -> Survey:
    entries = [entry for dataset in found.datasets for entry in dataset.entries]
    results = map_in_processes(partial(_scan, choices=choices, settings=settings), entries, worthwhile=16)
    shown = iter(tqdm(results, "checking", len(entries), leave=False, unit="episode", disable=None, delay=1))
    scans = [[next(shown) for _ in dataset.entries] for dataset in found.datasets]
    results.close()

    result = Survey()
    names = _names(found.datasets, scans, existing)
    for place, message in found.problems.items():
        name = "/".join(_public_parts(place.label.with_name(stem(place.label.name)))[-2:])
        result.problems[name] = Problem.at(place, place.label.name, message)
    pairs = zip(found.datasets, scans, strict=True)
    unpacked = {scan.fingerprint for d, its in pairs if not d.archive for scan in its if isinstance(scan, Scan)}
    for name, dataset, its_scans in zip(names, found.datasets, scans, strict=True):
        parts = _public_parts(dataset.place.label)
        result.opened |= {*parts[:1], *map("/".join, pairwise(parts))}
        if dataset.archive and all(isinstance(scan, Scan) and scan.fingerprint in unpacked for scan in its_scans):
            result.notes.append(f"{name} is also among the sources unpacked, and is built once")
        else:
            _add_dataset(result, name, dataset, its_scans)
    rates = {offer.episode.fps: offer.episode.source for offer in result.offers.values() if offer.episode.fps}
    if len(rates) > 1:
        stated = ", ".join(f"{fps:.3g} in {source}" for fps, source in rates.items())
        result.notes.append(f"the sources state different frames/s ({stated}), and chunks are counted in frames")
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
        keys, other_keys = getattr(robot, kind), getattr(other, kind)
        ours, theirs = (
            " + ".join(f"{key} ({len(owner.signals[key])})" for key in getattr(owner, kind)) for owner in (robot, other)
        )
        if ours != theirs:
            return f"the {kind} is {ours}, not {theirs}. Choose common columns with --{kind} or --arms-only"
        names, other_names = ([d.name for d in r.dimensions(k)] for r, k in ((robot, keys), (other, other_keys)))
        if names != other_names and sorted(names) == sorted(other_names):
            return f"the {kind} has its dimensions in another order: {', '.join(names)}"
    if robot.is_velocity(robot.action) != other.is_velocity(other.action):
        return "other dimensions of the action are velocities. Mark the same ones with --velocities"
    if robot.name and other.name and robot.name != other.name:
        return f"the robot is {robot.name}, not {other.name}. If they are the same, say so with --robot NAME"
    return None


def _scan(entry: Entry, choices: Choices, settings: Settings) -> Scan | str:
    try:
        episode = open_episode(entry, choices, settings)
    except BadInput as problem:
        return str(problem)
    recording = episode.recording
    values = recording.rows.joined((*recording.state, *recording.action))
    cameras, signals = tuple(episode.cameras.items()), tuple(recording.dimensions.items())
    form = Form(cameras, recording.robot, signals, recording.state, recording.action, tuple(recording.rows.texts))
    bounds = np.stack([values.min(axis=0), values.max(axis=0)])
    return Scan(
        form, recording.rows.usable, bounds, recording.fps, episode.fingerprint(), episode.files, recording.notes
    )


def _add_dataset(result: Survey, name: str, dataset: Dataset, scans: Sequence[Scan | str]) -> None:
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
        result.offers[episode_name] = Offer(episode, entry, scan, dataset.place)
        notes.update(scan.notes)
    result.notes += [f"{name}: {note}" for note in dataset.notes]
    result.notes += [f"{name}, {count} of {len(scans)} episodes: {note}" for note, count in notes.items()]
    if usual is not None:
        origin = {"hub_id": dataset.hub_id, "licence": dataset.licence, "archive": dataset.archive}
        result.sources[name] = Source(name=name, format=dataset.format, cameras=dict(usual.cameras), **origin)


def _public_parts(label: PurePosixPath) -> list[str]:
    """Stores get published, so no user's name."""
    return [part for part in label.parts if part not in ("/", Path.home().name, os.environ.get("USER"))]


def _names(datasets: Sequence[Dataset], scans: Sequence[Sequence[Scan | str]], existing: Manifest | None) -> list[str]:
    """The last parts of each path, as many as tell the datasets apart."""
    paths = [_public_parts(dataset.place.label) for dataset in datasets]
    counts = [dataset.name_parts for dataset in datasets]
    while True:
        names = ["/".join(path[-count:]) or "dataset" for path, count in zip(paths, counts, strict=True)]
        taken = Counter(names)
        clashes = [position for position, name in enumerate(names) if taken[name] > 1]
        if not clashes:
            break
        if all(counts[position] >= len(paths[position]) for position in clashes):
            raise EvoSceneError(f"Two of the sources are both named {names[clashes[0]]}. Give only one of them.")
        for position in clashes:
            counts[position] += 1

    # A dataset that was renamed or packed since the last build keeps its name, and is not stored twice.
    stored = (
        {(episode.number, episode.fingerprint): episode.source for episode in existing.episodes} if existing else {}
    )
    stored_names = set(stored.values())
    for position, (dataset, its_scans) in enumerate(zip(datasets, scans, strict=True)):
        pairs = zip(dataset.entries, its_scans, strict=True)
        matches = (stored.get((entry.number, scan.fingerprint)) for entry, scan in pairs if isinstance(scan, Scan))
        earlier = next(filter(None, matches), None)
        if earlier and earlier not in names and names[position] not in stored_names:
            names[position] = earlier
    return names
