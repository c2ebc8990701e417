"""Runs the cheap checks over all episodes before any GPU work, and collects every problem at once."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from evoscene_pipeline.config.reading import ReadOptions
from evoscene_pipeline.plan import naming
from evoscene_pipeline.plan.episode_scan import DatasetScans, EpisodeScan, scan_datasets, why_incompatible
from evoscene_pipeline.sources.discovery import SearchResult
from evoscene_pipeline.sources.episode import content_digest
from evoscene_pipeline.sources.recording import Dataset, EpisodeRef, Place
from evoscene_schemas.format.manifest import FRAMES, Episode, Manifest, Settings, Source
from evoscene_schemas.text import listing

# The folders of an absolute path in a library's message.
_FOLDERS = re.compile(r"""(?<![^\s'"(:])/(?:[^/'"\s]+/)+""")


@dataclass(frozen=True)
class ScannedEpisode:
    """Holds an episode of the sources that has passed the checks."""

    episode: Episode  # As the manifest will record it.
    entry: EpisodeRef
    scan: EpisodeScan
    place: Place  # Of its dataset.


@dataclass(frozen=True)
class Problem:
    """Says why an episode or a dataset cannot be built."""

    for_user: str
    for_manifest: str  # With no local path.

    @classmethod
    def at(cls, place: Place, source: str, message: str) -> Self:
        """Words a message about the dataset that lies at `place` and is named `source`."""
        for_manifest = _FOLDERS.sub("", place.reword(message, source))
        return cls(place.reword(message), for_manifest)


@dataclass
class ScanResult:
    """Holds all that the sources offer, and all that is wrong with them."""

    sources: dict[str, Source] = field(default_factory=dict)
    episodes: dict[str, ScannedEpisode] = field(default_factory=dict)  # By name, in the sources' order.
    problems: dict[str, Problem] = field(default_factory=dict)
    # Names under which an earlier build may have skipped something that has now been looked at again.
    rechecked: set[str] = field(default_factory=set)
    gone: set[str] = field(default_factory=set)  # Episodes of the store that their source no longer has.
    # By episode: whether each dataset that has it, or a copy of it, puts it in a test split.
    splits: dict[str, dict[str, bool]] = field(default_factory=lambda: defaultdict(dict))
    removal_questions: dict[str, str] = field(default_factory=dict)  # By source.
    notes: list[str] = field(default_factory=list)


def scan_sources(
    search: SearchResult,
    selection: Container[int],
    options: ReadOptions,
    settings: Settings,
    existing: Manifest | None,
) -> ScanResult:
    """Checks and names every episode that was found. `existing` is the store that they will join."""
    datasets = search.datasets
    all_scans = scan_datasets(datasets, options, settings)
    path_names = naming.names_from_paths(datasets)
    names = path_names
    if existing:
        names = naming.names_in_store(path_names, datasets, all_scans, existing)

    result = ScanResult(notes=list(search.notes))
    for place, message in search.problems.items():
        result.problems[naming.problem_name(place)] = Problem.at(place, place.label.name, message)
    for name, path_name, dataset, scans in zip(names, path_names, datasets, all_scans, strict=True):
        _add_dataset(result, name, dataset, scans)
        result.rechecked |= _rechecked_names(name, dataset, existing)
        for ref in dataset.entries:
            result.splits[naming.episode_name(name, ref.number)][path_name] = ref.held_out
    if existing:
        result.gone = _gone_episodes(existing, names, datasets, selection)
    _leave_out_copies(result, existing)
    return result


def describe_problems(problems: Mapping[str, Problem]) -> str:
    """Writes a line for each problem. Episodes with the same cause share one line."""
    names_by_cause = defaultdict(list)
    for name, problem in problems.items():
        names_by_cause[problem.for_user].append(name)
    lines = []
    for cause, names in names_by_cause.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        lines.append(f"  {names[0]}{others}: {cause}")
    return "\n".join(lines)


def _add_dataset(result: ScanResult, name: str, dataset: Dataset, scans: DatasetScans) -> None:
    """Records one dataset's good episodes, its problems and its notes."""
    schemas = Counter(scan.schema for scan in scans if isinstance(scan, EpisodeScan))
    mismatches = {}  # By schema: why it cannot share a store with the dataset's most common one.
    if schemas:
        usual, _ = schemas.most_common(1)[0]
        for schema in schemas:
            mismatches[schema] = why_incompatible(schema.views, schema.robot(), usual.views, usual.robot())
        result.sources[name] = Source(
            name=name,
            format=dataset.format,
            cameras=dict(usual.cameras),
            hub_id=dataset.hub_id,
            licence=dataset.licence,
            archive=dataset.archive,
        )

    episode_notes: Counter[str] = Counter()
    for ref, scan in zip(dataset.entries, scans, strict=True):
        episode_name = naming.episode_name(name, ref.number)
        if isinstance(scan, str):
            result.problems[episode_name] = Problem.at(dataset.place, name, scan)
            continue
        mismatch = mismatches[scan.schema]
        if mismatch:
            message = f"{scan.files[0]} is unlike the other episodes: {mismatch}"
            result.problems[episode_name] = Problem.at(dataset.place, name, message)
            continue
        episode = Episode(
            name=episode_name,
            source=name,
            number=ref.number,
            length=len(scan.usable),
            fps=scan.fps,
            fingerprint=scan.fingerprint,
        )
        result.episodes[episode_name] = ScannedEpisode(episode, ref, scan, dataset.place)
        episode_notes.update(scan.notes)

    for note in dataset.notes:
        result.notes.append(f"{name}: {note}")
    for note, count in episode_notes.items():
        result.notes.append(f"{name}, {count} of {len(scans)} episodes: {note}")
    if dataset.removal_question:
        result.removal_questions[name] = dataset.place.reword(dataset.removal_question)
    for stray, message in dataset.strays.items():
        stray_name = f"{name}/{stray.path.relative_to(dataset.place.path)}"
        result.problems[stray_name] = Problem.at(dataset.place, name, message)


def _rechecked_names(name: str, dataset: Dataset, existing: Manifest | None) -> set[str]:
    rechecked = naming.possible_problem_names(dataset)
    if existing and dataset.is_whole:
        # The stray files that it still has are among the problems again.
        for skipped in existing.skipped:
            is_stray_file = skipped.startswith(f"{name}/") and "." in skipped.removeprefix(name)
            if is_stray_file:
                rechecked.add(skipped)
    return rechecked


def _gone_episodes(
    existing: Manifest, names: Sequence[str], datasets: Sequence[Dataset], selection: Container[int]
) -> set[str]:
    """Names the stored episodes that were asked for, and that their source no longer has."""
    numbers_by_source = {}
    for name, dataset in zip(names, datasets, strict=True):
        if dataset.is_whole:
            numbers_by_source[name] = {ref.number for ref in dataset.entries}

    gone = set()
    for episode in existing.episodes:
        numbers = numbers_by_source.get(episode.source)
        if numbers is not None and episode.number in selection and episode.number not in numbers:
            gone.add(episode.name)
    return gone


def _leave_out_copies(result: ScanResult, existing: Manifest | None) -> None:
    """Drops each new episode whose rows and files are those of an episode of another dataset."""
    stored = existing.episode_by_name if existing else {}
    stored_digests = _stored_digests(existing) if existing else {}

    def digest(name: str) -> str | None:
        if name in result.episodes:
            return content_digest(result.episodes[name].scan.files)
        return stored_digests.get(name)

    originals: dict[str, Episode] = {}  # By fingerprint.
    for episode in stored.values():
        if not episode.dropped:
            for fingerprint in episode.fingerprints:
                originals[fingerprint] = episode

    copies_by_source = defaultdict(list)
    for name, scanned in list(result.episodes.items()):
        original = originals.setdefault(scanned.episode.fingerprint, scanned.episode)
        if name in stored or original.source == scanned.episode.source:
            continue
        if digest(name) == digest(original.name):
            del result.episodes[name]
            copies_by_source[original.source].append(name)
            result.splits[original.name] |= result.splits.pop(name)
    for source, names in copies_by_source.items():
        result.notes.append(f"{listing(names)}: the same as in {source}, and built once")


def _stored_digests(existing: Manifest) -> dict[str, str]:
    """Returns the hash of each stored episode's source files, by its name."""
    digests = {}
    for shard in existing.shards:
        if FRAMES in shard.tars:
            for piece, digest in zip(shard.pieces, shard.tars[FRAMES].made_from, strict=True):
                digests[piece.episode] = digest
    return digests
