"""Gives datasets and episodes the names that they have in a store, such as `pick/demo_clean/episode3`."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path, PurePosixPath

from evoscene_pipeline.plan.episode_scan import DatasetScans, EpisodeScan
from evoscene_pipeline.sources import archives
from evoscene_pipeline.sources.recording import Dataset, Place
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import Manifest


def episode_name(source: str, number: int) -> str:
    """Names an episode after its dataset and its number there."""
    return f"{source}/episode{number}"


def names_from_paths(datasets: Sequence[Dataset]) -> list[str]:
    """Names each dataset by the last parts of its path, with as many as tell the datasets apart."""
    paths = [_public_parts(dataset.place.label) for dataset in datasets]
    part_counts = [dataset.name_parts for dataset in datasets]
    while True:
        names = []
        for parts, count in zip(paths, part_counts, strict=True):
            names.append("/".join(parts[-count:]) or "dataset")
        uses = Counter(names)
        clashes = [position for position, name in enumerate(names) if uses[name] > 1]
        if not clashes:
            return names
        if all(part_counts[position] >= len(paths[position]) for position in clashes):
            raise EvoSceneError(f"Two of the sources are both named {names[clashes[0]]}. Give only one of them.")
        for position in clashes:
            part_counts[position] += 1


def names_in_store(
    path_names: Sequence[str], datasets: Sequence[Dataset], all_scans: Sequence[DatasetScans], existing: Manifest
) -> list[str]:
    """Gives a dataset that was renamed or packed its earlier name, so that it is not stored twice."""
    source_of: dict[tuple[int, str], str] = {}  # By an episode's number and fingerprint.
    for episode in existing.episodes:
        for fingerprint in episode.fingerprints:
            source_of[episode.number, fingerprint] = episode.source
    stored_names = set(source_of.values())

    names = list(path_names)
    taken = set(path_names)
    for position, dataset in enumerate(datasets):
        if names[position] in stored_names:
            continue
        scans = _good_scans_by_number(dataset, all_scans[position])
        matches = Counter(source_of.get((number, scan.fingerprint)) for number, scan in scans.items())
        for stored_name, _ in matches.most_common():
            if stored_name and stored_name not in taken and _is_same_dataset(stored_name, scans, existing):
                names[position] = stored_name
                taken.add(stored_name)
                break
    return names


def problem_name(place: Place) -> str:
    """Names a dataset or an archive that cannot be opened, for the manifest's list of what was skipped."""
    label = place.label.with_name(archives.stem(place.label.name))
    return "/".join(_public_parts(label)[-2:])


def possible_problem_names(dataset: Dataset) -> set[str]:
    """Returns each `problem_name` that this dataset, or a place above it, may have had in an earlier build."""
    parts = _public_parts(dataset.place.label)
    names = {f"{parent}/{child}" for parent, child in pairwise(parts)}
    names.update(parts[:1])
    return names


def _public_parts(label: PurePosixPath) -> list[str]:
    """Splits a path and leaves out the user's name, because stores get published."""
    private = ("/", Path.home().name, os.environ.get("USER"))
    return [part for part in label.parts if part not in private]


def _good_scans_by_number(dataset: Dataset, scans: DatasetScans) -> dict[int, EpisodeScan]:
    by_number = {}
    for ref, scan in zip(dataset.entries, scans, strict=True):
        if isinstance(scan, EpisodeScan):
            by_number[ref.number] = scan
    return by_number


def _is_same_dataset(source: str, scans: Mapping[int, EpisodeScan], existing: Manifest) -> bool:
    """Tells whether each episode equals the stored one of the same number. If not, they only overlap."""
    pairs = []
    grown_files: set[Path] = set()
    for number, scan in scans.items():
        stored = existing.episode_by_name.get(episode_name(source, number))
        if stored:
            pairs.append((stored, scan))
        else:
            grown_files.update(scan.files)

    for stored, scan in pairs:
        if scan.fingerprint in stored.fingerprints:
            continue
        # A file that has gained an episode changes the fingerprints of the others in it.
        if len(scan.usable) != stored.length or grown_files.isdisjoint(scan.files):
            return False
    return True
