"""Finds the datasets behind what the user typed: paths, globs, archives and Hub datasets."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath

from tqdm import tqdm

from evoscene_pipeline.sources import DESCRIPTIONS, archives, hub
from evoscene_pipeline.sources.recording import BadInput, Dataset, EpisodeRef, Place
from evoscene_pipeline.sources.walk import Hit, PackedArchive, natural_order, walk
from evoscene_pipeline.utils.selection import Selection
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import Removed
from evoscene_schemas.text import listing

UNPACKS_AT_ONCE = 4
# The first licence in a dataset card's header, where it can be one value or a list.
_LICENCE = re.compile(r"""^license:\s*(?:- )?["']?([\w.+-]+)(?!\w*:)""", re.MULTILINE)


@dataclass
class SearchResult:
    """Holds the datasets of all sources, and what to tell the user about them."""

    datasets: list[Dataset] = field(default_factory=list)
    problems: dict[Place, str] = field(default_factory=dict)  # Datasets that cannot be opened at all.
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Finder:
    """Searches sources for datasets, and downloads and unpacks them as needed."""

    selection: Selection
    scratch: Path  # Archives are unpacked here.
    options: str = ""  # Whatever else decides what an archive yields. It goes into the fingerprint.
    stored_archives: Container[str] = ()  # Fingerprints of those that need not be unpacked again.
    # What to do about episodes that were removed in one place and are still in another.
    removed: Removed | None = None

    def find(self, sources: Sequence[str]) -> SearchResult:
        """Returns each dataset of these sources once, with only its selected episodes."""
        result = SearchResult()
        for source in sources:
            self._add_source(result, source)

        # Overlapping sources, or links, can lead to one dataset twice. Single files each add their
        # episode to the dataset of their folder.
        parts_by_path = defaultdict(list)
        for dataset in result.datasets:
            parts_by_path[dataset.place.path.resolve()].append(dataset)
        merged = [self._merge(parts) for parts in parts_by_path.values()]
        selected = [dataset for dataset in merged if dataset.entries]
        if merged and not selected:
            raise _nothing_selected_error(result.datasets)
        return replace(result, datasets=selected)

    def _add_source(self, result: SearchResult, source: str) -> None:
        hub_id = None
        hub_licence = None
        url = hub.address(source)
        if url:
            download = hub.download(url, self.selection)
            result.notes += download.notes
            places = download.places
            hub_id = download.hub_id
            hub_licence = _card_licence(download.root)
        else:
            places = _local_places(source)

        hits: list[Hit] = []
        for place in places:
            hits.extend(walk(place, self.removed))
        if not hits:
            raise EvoSceneError(
                f"Found no episodes in {source}. Give {', '.join(DESCRIPTIONS)}, a zip or tar.gz of "
                "those, or a folder above them."
            )

        for place, content in self._unpack_all(hits):
            if isinstance(content, Dataset):
                licence = hub_licence or _card_licence(content.place.path)
                result.datasets.append(replace(content, hub_id=hub_id, licence=licence))
            else:
                result.problems[place] = str(content)

    def _unpack_all(self, hits: Sequence[Hit]) -> list[Hit]:
        """Replaces each archive among the hits by what it holds."""
        count = sum(isinstance(content, PackedArchive) for _, content in hits)
        disable = None if count else True  # With None, tqdm shows the bar only on a terminal.
        unpacked: list[Hit] = []
        with (
            ThreadPoolExecutor(UNPACKS_AT_ONCE) as pool,
            tqdm(total=count, desc="unpacking", unit="archive", disable=disable, leave=False) as bar,
        ):
            for inner_hits in pool.map(partial(self._unpack_if_archive, bar=bar), hits):
                unpacked += inner_hits
        return unpacked

    def _unpack_if_archive(self, hit: Hit, bar: tqdm) -> list[Hit]:
        place, content = hit
        if not isinstance(content, PackedArchive):
            return [hit]
        try:
            return self._search_archive(place, content)
        except BadInput as problem:
            return [(place, problem)]
        finally:
            bar.update()

    def _search_archive(self, archive: Place, packed: PackedArchive) -> list[Hit]:
        fingerprints = archives.fingerprints(archive, self.selection, self.options)
        if fingerprints.stored in self.stored_archives:
            return []
        top = archives.unpack(archive, self.scratch / fingerprints.unpacked, self.selection)
        if top is None:
            return []

        hits: list[Hit] = []
        for place, content in walk(top, self.removed):
            if isinstance(content, Dataset):
                content = _from_archive(content, archive, fingerprints.stored, packed)
            if not isinstance(content, PackedArchive):  # An archive inside an archive stays packed.
                hits.append((place, content))
        if not hits:
            raise BadInput(f"{archive.path} holds no episodes in a format that can be read")
        return hits

    def _merge(self, parts: Sequence[Dataset]) -> Dataset:
        """Joins the parts of one dataset, and keeps the episodes that are to be built."""
        first = parts[0]
        refs = [ref for ref in _distinct_episodes(parts) if ref.number in self.selection]
        notes = first.notes
        questions = [part.removal_question for part in parts if part.removal_question]
        question = questions[0] if questions else None

        disputes = _describe_disputes(refs)
        if disputes:
            dispute_question = (
                f"{first.place.label} contradicts itself: {disputes}. To leave that out, pass "
                "--removed-episodes drop. To build all as it is, pass --removed-episodes keep."
            )
            question = f"{dispute_question} {question}" if question else dispute_question
            if self.removed == "drop":
                refs = [ref for ref in refs if not ref.dispute]
                notes = (*notes, f"{disputes}. That is left out")
        if question and self.removed is None:
            raise EvoSceneError(first.place.reword(question))

        strays: dict[Place, str] = {}
        for part in parts:
            if part.place == first.place:
                strays |= part.strays
        is_whole = any(part.is_whole for part in parts)
        return replace(first, entries=refs, notes=notes, strays=strays, is_whole=is_whole, removal_question=question)


def _distinct_episodes(parts: Sequence[Dataset]) -> list[EpisodeRef]:
    """Lists each episode once, in order. It refuses two different files with the same number."""
    by_number: dict[int, EpisodeRef] = {}
    for part in parts:
        for ref in part.entries:
            first = by_number.setdefault(ref.number, ref)
            if first.file and ref.file and first.file.resolve() != ref.file.resolve():
                raise EvoSceneError(f"{first.file} and {ref.file} are both episode {ref.number}. Move one elsewhere.")
    return [by_number[number] for number in sorted(by_number)]


def _describe_disputes(refs: Sequence[EpisodeRef]) -> str | None:
    """Says which episodes the dataset's own list of episodes contradicts, if any."""
    names_by_dispute = defaultdict(list)
    for ref in refs:
        if ref.dispute:
            names_by_dispute[ref.dispute].append(f"episode{ref.number}")
    if not names_by_dispute:
        return None
    clauses = [f"{listing(names)}, {dispute}" for dispute, names in names_by_dispute.items()]
    return "its files hold " + ", and ".join(clauses)


def _nothing_selected_error(datasets: Sequence[Dataset]) -> EvoSceneError:
    numbers = []
    for dataset in datasets:
        numbers += [ref.number for ref in dataset.entries]
    first = min(numbers, default=0)
    last = max(numbers, default=0)
    return EvoSceneError(f"--episodes matches no episode. Those found are numbered from {first} to {last}.")


def _from_archive(dataset: Dataset, archive: Place, fingerprint: str, packed: PackedArchive) -> Dataset:
    """Marks a dataset as one that came out of this archive."""
    # Its name reaches up to the archive's, since two archives often hold folders of the same name.
    depth = len(dataset.place.label.parts) - len(archive.label.parent.parts)
    return replace(
        dataset,
        archive=fingerprint,
        name_parts=max(dataset.name_parts, depth),
        removal_question=dataset.removal_question or packed.removal_question,
    )


def _local_places(source: str) -> list[Place]:
    """Returns the file or folder at this path, or else all that it matches as a glob."""
    given = Path(source).expanduser()
    if given.exists(follow_symlinks=False):
        paths = [given]
    else:
        matches = glob.glob(str(given), recursive=True)  # noqa: PTH207
        paths = sorted(map(Path, matches), key=natural_order)
    if not paths:
        raise EvoSceneError(
            f"There is no file or folder {source}. Check the path; a Hub dataset is hf://datasets/OWNER/NAME."
        )

    places = []
    for path in paths:
        # Links are not resolved, so that a link can give a dataset another name.
        absolute = os.path.abspath(path)  # noqa: PTH100
        places.append(Place(Path(absolute), PurePosixPath(absolute)))
    return places


def _card_licence(folder: Path) -> str | None:
    """Reads the licence from the dataset card that comes with a download.

    A pattern does it, because `huggingface_hub` is slow to import and refuses a card with bad YAML.
    """
    card = folder / "README.md"
    if not card.is_file():
        return None
    text = card.read_text(encoding="utf-8-sig", errors="replace")
    header = text.partition("\n---")[0]
    match = _LICENCE.search(header)
    return match[1] if match else None
