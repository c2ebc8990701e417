"""From what the user typed (paths, globs, archives, Hub datasets) to the datasets that lie there."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

import xxhash
from tqdm import tqdm

from evoscene_pipeline.sources import FORMATS, archives, hub
from evoscene_pipeline.sources.recording import BadInput, Dataset, EpisodeRef, Place, missing, reading
from evoscene_pipeline.utils.selection import Selection
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import MANIFEST, WORKSPACE, Removed
from evoscene_schemas.text import listing

MAX_DEPTH = 8
UNPACKS_AT_ONCE = 4


@dataclass
class Found:
    datasets: list[Dataset] = field(default_factory=list)
    problems: dict[Place, str] = field(default_factory=dict)  # Datasets that cannot be opened at all.
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Finder:
    selection: Selection
    scratch: Path
    options: str = ""  # Whatever else decides what an archive yields.
    stored_archives: Container[str] = ()  # Fingerprints of those that need not be unpacked again.
    removed: Removed | None = None  # What to do about episodes that were removed in one place and are in another.

    def find(self, sources: Sequence[str]) -> Found:
        found = Found()
        for source in sources:
            if url := hub.address(source):
                fetched = hub.download(url, self.selection)
                found.notes += fetched.notes
                self._search(source, fetched.places, found, hub_id=fetched.hub_id, licence=_card_licence(fetched.root))
            else:
                self._search(source, _local_places(source), found)
        # Overlapping sources, or links, can lead to one dataset twice; single files each add their episode to it.
        parts = defaultdict(list)
        for dataset in found.datasets:
            parts[dataset.place.path.resolve()].append(dataset)
        merged = [self._merged(datasets) for datasets in parts.values()]
        if merged and not any(dataset.entries for dataset in merged):
            numbers = [entry.number for dataset in found.datasets for entry in dataset.entries] or [0]
            raise EvoSceneError(
                f"--episodes matches no episode. Those found are numbered from {min(numbers)} to {max(numbers)}."
            )
        return replace(found, datasets=[dataset for dataset in merged if dataset.entries])

    def _merged(self, parts: Sequence[Dataset]) -> Dataset:
        dataset, by_number = parts[0], _by_number(entry for part in parts for entry in part.entries)
        entries = [by_number[number] for number in sorted(by_number) if number in self.selection]
        question = next((part.removal_question for part in parts if part.removal_question), None)
        disputed = defaultdict(list)
        for entry in entries:
            if entry.dispute:
                disputed[entry.dispute].append(f"episode{entry.number}")
        if disputed:
            fact = "its files hold " + ", and ".join(f"{listing(names)}, {how}" for how, names in disputed.items())
            asked = (
                f"{dataset.place.label} contradicts itself: {fact}. To leave that out, pass --removed-episodes drop. "
                "To build all as it is, pass --removed-episodes keep."
            )
            question = " ".join(filter(None, [asked, question]))
            if self.removed == "drop":
                entries = [entry for entry in entries if not entry.dispute]
                dataset = replace(dataset, notes=(*dataset.notes, f"{fact}. That is left out"))
        if question and self.removed is None:
            raise EvoSceneError(dataset.place.reword(question))
        strays = {place: cause for part in parts if part.place == dataset.place for place, cause in part.strays.items()}
        is_whole = any(part.is_whole for part in parts)
        return replace(dataset, entries=entries, strays=strays, is_whole=is_whole, removal_question=question)

    def _search(self, source: str, places: Sequence[Place], found: Found, **origin: str | None) -> None:
        items = [item for place in places for item in _walk(place, MAX_DEPTH, self.removed)]
        if not items:
            raise EvoSceneError(
                f"Found no episodes in {source}. Give a LeRobot dataset (the folder with meta/info.json), RoboTwin "
                "HDF5 files or zarr, a zip or tar.gz of those, or a folder above them."
            )
        packed = sum(isinstance(item, _Packed) for _, item in items)
        with (
            ThreadPoolExecutor(UNPACKS_AT_ONCE) as pool,
            tqdm(total=packed, desc="unpacking", unit="archive", disable=None if packed else True, leave=False) as bar,
        ):
            for contents in pool.map(lambda item: self._opened(item[0], item[1], bar), items):
                for place, item in contents:
                    if isinstance(item, Dataset):
                        found.datasets.append(_with_origin(item, origin))
                    else:
                        found.problems[place] = str(item)

    def _opened(self, place: Place, item: "_Item", bar: tqdm) -> list[tuple[Place, "_Item"]]:
        if not isinstance(item, _Packed):
            return [(place, item)]
        try:
            unpacked = archives.fingerprint(place, self.selection)
            key = xxhash.xxh3_128_hexdigest(f"{unpacked} {self.options}".encode())
            if key in self.stored_archives or not (
                top := archives.unpack(place, self.scratch / unpacked, self.selection)
            ):
                return []
            inside = _walk(top, MAX_DEPTH, self.removed)
            contents: list[tuple[Place, _Item]] = [
                (where, _from_archive(what, place, key, item) if isinstance(what, Dataset) else what)
                for where, what in inside
                if not isinstance(what, _Packed)
            ]
            return contents or [(place, BadInput(f"{place.path} holds no episodes in a format that can be read"))]
        except BadInput as problem:
            return [(place, problem)]
        finally:
            bar.update()


@dataclass(frozen=True)
class _Packed:
    """An archive that has not been unpacked yet."""

    removal_question: str | None = None


_Item = Dataset | BadInput | _Packed


def _by_number(entries: Iterable[EpisodeRef]) -> dict[int, EpisodeRef]:
    found: dict[int, EpisodeRef] = {}
    for entry in entries:
        first = found.setdefault(entry.number, entry)
        if first.file and entry.file and first.file.resolve() != entry.file.resolve():
            raise EvoSceneError(f"{first.file} and {entry.file} are both episode {entry.number}. Move one elsewhere.")
    return found


def _from_archive(dataset: Dataset, archive: Place, key: str, packed: _Packed) -> Dataset:
    """Its name reaches up to the archive's, since two archives often hold folders of the same name."""
    depth = len(dataset.place.label.parts) - len(archive.label.parent.parts)
    question = dataset.removal_question or packed.removal_question
    return replace(dataset, archive=key, name_parts=max(dataset.name_parts, depth), removal_question=question)


def _local_places(source: str) -> list[Place]:
    typed = Path(source).expanduser()
    paths = (
        [typed]
        if typed.exists(follow_symlinks=False)
        else sorted(map(Path, glob.glob(str(typed), recursive=True)), key=_natural)  # noqa: PTH207
    )
    if not paths:
        raise EvoSceneError(
            f"There is no file or folder {source}. Check the path; a Hub dataset is hf://datasets/OWNER/NAME."
        )
    # Links are not resolved, so that a link can give a dataset another name.
    absolute = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100
    return [Place(path, PurePosixPath(path)) for path in absolute]


def _walk(place: Place, depth: int, removed: Removed | None) -> Iterator[tuple[Place, _Item]]:
    if place.path.is_symlink() and not place.path.exists():
        yield place, BadInput(missing(place.path))
        return
    if archives.is_archive(place.path):
        yield place, _Packed()
        return
    try:
        dataset = next(filter(None, (find(place) for find in FORMATS)), None)
    except BadInput as problem:
        yield place, problem
        return
    if dataset:
        yield place, dataset
    is_store = (place.path / WORKSPACE).exists() or (
        (place.path / MANIFEST).exists() and (place.path / "frames").is_dir()
    )
    # Loose episode files can have further datasets in the folders beside them.
    is_loose = not dataset or any(entry.file and entry.file.parent == place.path for entry in dataset.entries[:1])
    if depth and place.path.is_dir() and not is_store and is_loose:
        yield from _walk_children(place, depth, removed)


def _walk_children(place: Place, depth: int, removed: Removed | None) -> Iterator[tuple[Place, _Item]]:
    with reading(place.path):
        children = [path for path in place.path.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    worth_a_look = [path for path in children if not path.is_file() or archives.is_archive(path)]
    found = {path: list(_walk(place / path.name, depth - 1, removed)) for path in sorted(worth_a_look, key=_natural)}
    for archive in filter(archives.is_archive, worth_a_look):
        folder = archive.with_name(archives.stem(archive.name))
        if found.get(folder) and archive.exists():  # Together, the two would add every episode twice.
            try:
                question = _unpacking_question(archive, folder, removed)
            except BadInput as problem:
                found[archive] = [] if removed == "drop" else [(place / archive.name, problem)]
                continue
            taken, left = (archive, folder) if question and removed == "keep" else (folder, archive)
            found[left] = []
            for position, (where, item) in enumerate(found[taken]):
                if question and not isinstance(item, BadInput):
                    found[taken][position] = where, replace(item, removal_question=question)
    for items in found.values():
        yield from items


def _unpacking_question(archive: Path, folder: Path, removed: Removed | None) -> str | None:
    """If the archive has files that the folder lacks. It is raised unless `removed` answers it."""
    only_packed, only_unpacked = archives.compare(archive, folder)
    if not only_packed:
        return None
    if only_unpacked:
        question = (
            f"{archive} and {folder} each have files that the other lacks. Finish unpacking it, or pass "
            "--removed-episodes drop to build the folder alone."
        )
    else:
        question = (
            f"{archive} has files that {folder} beside it lacks: {listing(only_packed)}. If unpacking did not finish, "
            "pass --removed-episodes keep to build the archive. If you removed them, pass --removed-episodes drop."
        )
    if removed is None or (only_unpacked and removed == "keep"):
        raise EvoSceneError(question)
    return question


def _natural(path: Path) -> list[int | str]:
    return [int(part) if position % 2 else part for position, part in enumerate(re.split(r"(\d+)", str(path)))]


def _with_origin(dataset: Dataset, origin: dict[str, str | None]) -> Dataset:
    return replace(
        dataset, hub_id=origin.get("hub_id"), licence=origin.get("licence") or _card_licence(dataset.place.path)
    )


def _card_licence(folder: Path) -> str | None:
    """From the dataset card that comes with a download."""
    card = folder / "README.md"
    text = card.read_text(encoding="utf-8-sig", errors="replace") if card.is_file() else ""
    match = re.search(r"""^license:\s*(?:- )?["']?([\w.+-]+)(?!\w*:)""", text.partition("\n---")[0], re.MULTILINE)
    return match[1] if match else None
