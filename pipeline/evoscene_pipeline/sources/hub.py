"""Datasets on the Hugging Face Hub: `OWNER/NAME`, or `hf://datasets/OWNER/NAME[@REVISION][/PATH or GLOB]`."""

from collections.abc import Collection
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
_CARD, _INFO = PurePosixPath("README.md"), PurePosixPath("meta/info.json")


@dataclass(frozen=True)
class Download:
    places: list[Place]
    root: Path
    hub_id: str
    notes: tuple[str, ...] = ()


def address(source: str) -> str | None:
    """The address of a source on the Hub, or None for any other."""
    if is_hub_id(source):
        return f"hf://datasets/{source}"
    return source if source.startswith("hf://") else None


def is_offline() -> bool:
    from huggingface_hub import constants  # Slow to import, and local work never needs it.

    return constants.HF_HUB_OFFLINE


def download(url: str, selection: Selection) -> Download:
    """Fetches into the Hub's own cache, at one revision, only the files of the episodes that were asked for."""
    asked = HubPath.parse(url)
    if is_offline():
        return _from_cache(asked)
    where, notes = asked.pinned(), tuple[str, ...]()
    listed = list(map(PurePosixPath, where.files()))
    if not asked.revision and _INFO in listed and (tagged := _lerobots_revision(where)):
        notes = (
            f"{where.repo} is read at its tag {tagged.revision}, as LeRobot reads it. Add @main for its newest files",
        )
        where = tagged.pinned()
        listed = list(map(PurePosixPath, where.files()))
    pattern = PurePosixPath(where.path).parts
    matched = [path for path in listed if _matches(path.parts, pattern)]
    files = [path for path in matched if selection.may_need(path) and not rlds.is_part(path)]
    if any(map(rlds.is_part, matched)) and all(path.suffix in ("", ".md") for path in files):
        raise rlds.refusal(url)
    if selection.leaves_no_episode(matched):
        raise EvoSceneError(f"--episodes matches no episode of {url}. Check its numbering.")
    if not files:
        raise EvoSceneError(f"{url} matches no file of the dataset {where.repo}. Check the path after its name.")

    # Only the metadata can tell which of LeRobot v3.0's numbered files hold which episodes.
    shared = {path for path in files if selection.spans and path.name.startswith("file-") and "meta" not in path.parts}
    first = list(dict.fromkeys(path for path in (*files, *{_CARD} & set(listed)) if path not in shared)) or files
    root = Place(_fetch(where, first)[0].parents[len(first[0].parts) - 1], PurePosixPath(where.repo))
    for dataset in (path.parent.parent for path in files if shared and path.match("meta/info.json")):
        needed = {path.relative_to(root.path) for path in shared_files(read_meta(root / str(dataset)), selection)}
        _fetch(where, shared & set(map(PurePosixPath, needed)))

    tops = sorted({"/".join(path.parts[: len(pattern)]) for path in files})
    return Download([root / top for top in tops], root.path, where.repo, notes)


def _lerobots_revision(head: HubPath) -> HubPath | None:
    """The tag that is named after the dataset's format, if it is not the head."""
    with reading(path := head.download(str(_INFO))):
        version = str(read_json(path).get("codebase_version"))
    return None if head.tags().get(version, head.revision) == head.revision else replace(head, revision=version)


def _from_cache(asked: HubPath) -> Download:
    """Whatever was downloaded before. We download by commit, which leaves the cache no record of the branch."""
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, f"datasets--{asked.repo.replace('/', '--')}")
    commits = sorted(path.name for path in folder.glob("snapshots/*"))
    reference = folder / "refs" / (asked.revision or "main")
    commit = reference.read_text().strip() if reference.is_file() else asked.revision
    if asked.revision is None and len(commits) == 1:
        commit = commits[0]
    root = Place(folder / "snapshots" / str(commit), PurePosixPath(asked.repo))
    tops = sorted(root.path.glob(asked.path)) if asked.path else [root.path]
    if commit not in commits or not tops:
        held = f"Add @COMMIT for one that it has: {', '.join(commits)}. Or download" if commits else "Download"
        raise EvoSceneError(f"HF_HUB_OFFLINE is set, and the cache lacks {asked}. {held} it once without that setting.")
    note = f"{asked.repo} is read offline, so only the files that were downloaded before are found"
    return Download([root / str(top.relative_to(root.path)) for top in tops], root.path, asked.repo, (note,))


def _matches(parts: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    return len(parts) >= len(pattern) and all(map(fnmatchcase, parts, pattern))


def _fetch(where: HubPath, paths: Collection[PurePosixPath]) -> list[Path]:
    with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
        fetched = map_ahead(pool, where.download, map(str, paths), 4 * DOWNLOADS_AT_ONCE)
        return list(tqdm(fetched, "downloading", len(paths), leave=False, unit="file", disable=None))
