"""Downloads source datasets from the Hugging Face Hub.

They are given as `OWNER/NAME`, or as `hf://datasets/OWNER/NAME[@REVISION][/PATH or GLOB]`.
"""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from tqdm import tqdm

from evoscene_pipeline.sources import rlds
from evoscene_pipeline.sources.lerobot.layout import shared_files
from evoscene_pipeline.sources.lerobot.meta import read_meta
from evoscene_pipeline.sources.media.json_files import read_json
from evoscene_pipeline.sources.recording import Place, reading
from evoscene_pipeline.utils.parallel import map_ahead
from evoscene_pipeline.utils.selection import Selection
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.storage.hub import HubPath, is_hub_id

DOWNLOADS_AT_ONCE = 8
_CARD = PurePosixPath("README.md")
_LEROBOT_INFO = PurePosixPath("meta/info.json")


@dataclass(frozen=True)
class Download:
    """Says where a Hub dataset's files lie in the local cache."""

    places: list[Place]  # The files or folders that the address matched.
    root: Path  # The top of the whole repository.
    hub_id: str
    notes: tuple[str, ...] = ()


def address(source: str) -> str | None:
    """Returns the `hf://` address of a source on the Hub, or None for any other source."""
    if is_hub_id(source):
        return f"hf://datasets/{source}"
    return source if source.startswith("hf://") else None


def is_offline() -> bool:
    """Tells whether HF_HUB_OFFLINE forbids downloads."""
    from huggingface_hub import constants  # Slow to import, and local work never needs it.

    return constants.HF_HUB_OFFLINE


def download(url: str, selection: Selection) -> Download:
    """Fetches the files of the selected episodes into the Hub's own cache, all at one revision."""
    requested = HubPath.parse(url)
    if is_offline():
        return _from_cache(requested)

    remote = requested.pinned()
    all_files = _list_files(remote)
    notes = []
    if not requested.revision and _LEROBOT_INFO in all_files:
        tagged = _lerobot_tag(remote)
        if tagged:
            notes.append(
                f"{remote.repo} is read at its tag {tagged.revision}, as LeRobot reads it. "
                "Add @main for its newest files"
            )
            remote = tagged.pinned()
            all_files = _list_files(remote)

    files = _wanted_files(url, remote, all_files, selection)
    root = _fetch_dataset(remote, files, selection, with_card=_CARD in all_files)
    depth = len(PurePosixPath(remote.path).parts)
    matches = {"/".join(path.parts[:depth]) for path in files}
    places = [root / match for match in sorted(matches)]
    return Download(places, root.path, remote.repo, tuple(notes))


def _list_files(remote: HubPath) -> list[PurePosixPath]:
    return [PurePosixPath(name) for name in remote.files()]


def _lerobot_tag(head: HubPath) -> HubPath | None:
    """Returns the tag that is named after the dataset's format version, unless it is the head."""
    path = head.download(str(_LEROBOT_INFO))
    with reading(path):
        version = str(read_json(path).get("codebase_version"))
    tags = head.tags()
    if version not in tags or tags[version] == head.revision:
        return None
    return replace(head, revision=version)


def _wanted_files(
    url: str, remote: HubPath, all_files: Sequence[PurePosixPath], selection: Selection
) -> list[PurePosixPath]:
    """Returns the files that the address matches, without those named after unselected episodes."""
    pattern = PurePosixPath(remote.path).parts
    matched = [path for path in all_files if _starts_with(path.parts, pattern)]
    files = [path for path in matched if selection.may_need(path) and not rlds.is_part(path)]
    has_only_documents = all(path.suffix in ("", ".md") for path in files)
    if has_only_documents and any(map(rlds.is_part, matched)):
        raise rlds.refusal(url)
    if selection.leaves_no_episode(matched):
        raise EvoSceneError(f"--episodes matches no episode of {url}. Check its numbering.")
    if not files:
        raise EvoSceneError(f"{url} matches no file of the dataset {remote.repo}. Check the path after its name.")
    return files


def _starts_with(parts: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    """Tells whether the first parts of a path match a glob, part by part."""
    return len(parts) >= len(pattern) and all(map(fnmatchcase, parts, pattern))


def _fetch_dataset(remote: HubPath, files: Sequence[PurePosixPath], selection: Selection, with_card: bool) -> Place:
    """Downloads those of the files that the selection needs, and returns the repository's top.

    Only the metadata can tell which of LeRobot v3.0's numbered files hold which episodes, so those
    files wait for a second round.
    """
    deferred = set(filter(_is_numbered_file, files)) if selection.spans else set()
    first_round = [path for path in files if path not in deferred]
    if with_card and _CARD not in first_round:
        first_round.append(_CARD)
    if not first_round:
        first_round = list(files)
    local_paths = _fetch(remote, first_round)
    folders_below_top = len(first_round[0].parts) - 1
    root = Place(local_paths[0].parents[folders_below_top], PurePosixPath(remote.repo))

    for path in files:
        if deferred and path.match(str(_LEROBOT_INFO)):
            meta = read_meta(root / str(path.parent.parent))
            needed = {PurePosixPath(file.relative_to(root.path)) for file in shared_files(meta, selection)}
            _fetch(remote, deferred & needed)
    return root


def _is_numbered_file(path: PurePosixPath) -> bool:
    return path.name.startswith("file-") and "meta" not in path.parts


def _fetch(remote: HubPath, paths: Collection[PurePosixPath]) -> list[Path]:
    with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
        local_paths = map_ahead(pool, remote.download, map(str, paths), 4 * DOWNLOADS_AT_ONCE)
        return list(tqdm(local_paths, "downloading", len(paths), leave=False, unit="file", disable=None))


def _from_cache(requested: HubPath) -> Download:
    """Returns whatever was downloaded before."""
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, f"datasets--{requested.repo.replace('/', '--')}")
    commits = sorted(path.name for path in folder.glob("snapshots/*"))
    reference = folder / "refs" / (requested.revision or "main")
    commit = reference.read_text().strip() if reference.is_file() else requested.revision
    # We download by commit, which leaves the cache no record of the branch.
    if requested.revision is None and len(commits) == 1:
        commit = commits[0]

    root = Place(folder / "snapshots" / str(commit), PurePosixPath(requested.repo))
    matches = sorted(root.path.glob(requested.path)) if requested.path else [root.path]
    if commit not in commits or not matches:
        remedy = "Download"
        if commits:
            remedy = f"Add @COMMIT for one that it has: {', '.join(commits)}. Or download"
        raise EvoSceneError(
            f"HF_HUB_OFFLINE is set, and the cache lacks {requested}. {remedy} it once without that setting."
        )
    places = [root / str(match.relative_to(root.path)) for match in matches]
    note = f"{requested.repo} is read offline, so only the files that were downloaded before are found"
    return Download(places, root.path, requested.repo, (note,))
