"""Walks a tree of folders, and asks each format at each place whether a dataset lies there."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from evoscene_pipeline.sources import FORMATS, archives
from evoscene_pipeline.sources.recording import BadInput, Dataset, Place, missing, reading
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import FRAMES, MANIFEST, WORKSPACE, Removed
from evoscene_schemas.text import listing

MAX_DEPTH = 8


@dataclass(frozen=True)
class PackedArchive:
    """Stands for an archive that has not been unpacked yet."""

    removal_question: str | None = None


Content = Dataset | BadInput | PackedArchive  # What can lie at a place.
Hit = tuple[Place, Content]


def walk(place: Place, removed: Removed | None, depth: int = MAX_DEPTH) -> Iterator[Hit]:
    """Yields each dataset, archive and problem at this place or below it.

    `removed` is the value of --removed-episodes.
    """
    if place.path.is_symlink() and not place.path.exists():
        yield place, BadInput(missing(place.path))
        return
    if archives.is_archive(place.path):
        yield place, PackedArchive()
        return
    try:
        dataset = _find_dataset(place)
    except BadInput as problem:
        yield place, problem
        return
    if dataset:
        yield place, dataset

    if _is_store(place.path) or depth == 0 or not place.path.is_dir():
        return
    # Loose episode files can have further datasets in the folders beside them.
    if not dataset or _has_loose_files(dataset, place.path):
        yield from _walk_children(place, removed, depth - 1)


def natural_order(path: Path) -> list[int | str]:
    """Gives a sort key that puts `episode2` before `episode10`."""
    parts = re.split(r"(\d+)", str(path))
    return [int(part) if part.isdecimal() else part for part in parts]


def _find_dataset(place: Place) -> Dataset | None:
    for find in FORMATS:
        dataset = find(place)
        if dataset:
            return dataset
    return None


def _is_store(folder: Path) -> bool:
    if (folder / WORKSPACE).exists():
        return True
    return (folder / MANIFEST).exists() and (folder / FRAMES).is_dir()


def _has_loose_files(dataset: Dataset, folder: Path) -> bool:
    if not dataset.entries:
        return False
    file = dataset.entries[0].file
    return file is not None and file.parent == folder


def _walk_children(place: Place, removed: Removed | None, depth: int) -> Iterator[Hit]:
    with reading(place.path):
        visible = [path for path in place.path.iterdir() if not archives.is_hidden(path.name)]
    children = [path for path in visible if not path.is_file() or archives.is_archive(path)]
    hits: dict[Path, list[Hit]] = {}
    for child in sorted(children, key=natural_order):
        hits[child] = list(walk(place / child.name, removed, depth))

    # An archive and its unpacked folder would add every episode twice, so only one of them stays.
    for archive in filter(archives.is_archive, children):
        folder = archive.with_name(archives.stem(archive.name))
        if not hits.get(folder) or not archive.exists():
            continue
        try:
            question = _unpacking_question(archive, folder, removed)
        except BadInput as problem:
            hits[archive] = [] if removed == "drop" else [(place / archive.name, problem)]
            continue
        if question and removed == "keep":
            hits[archive] = _with_question(hits[archive], question)
            hits[folder] = []
        else:
            hits[folder] = _with_question(hits[folder], question)
            hits[archive] = []

    for child_hits in hits.values():
        yield from child_hits


def _with_question(hits: list[Hit], question: str | None) -> list[Hit]:
    marked = []
    for place, content in hits:
        if question and not isinstance(content, BadInput):
            content = replace(content, removal_question=question)
        marked.append((place, content))
    return marked


def _unpacking_question(archive: Path, folder: Path, removed: Removed | None) -> str | None:
    """Returns the question to ask if the archive has files that its folder lacks.

    The question is raised as an error unless `removed` answers it.
    """
    only_packed, only_unpacked = archives.compare(archive, folder)
    if not only_packed:
        return None
    if only_unpacked:
        question = (
            f"{archive} and {folder} each have files that the other lacks. Finish unpacking it, or "
            "pass --removed-episodes drop to build the folder alone."
        )
        is_answered = removed == "drop"
    else:
        question = (
            f"{archive} has files that {folder} beside it lacks: {listing(only_packed)}. If "
            "unpacking did not finish, pass --removed-episodes keep to build the archive. If you "
            "removed them, pass --removed-episodes drop."
        )
        is_answered = removed is not None
    if not is_answered:
        raise EvoSceneError(question)
    return question
