"""Datasets on the Hugging Face Hub: `OWNER/NAME`, or `hf://datasets/OWNER/NAME[@REVISION][/PATH or GLOB]`."""

import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from tqdm import tqdm

from evoscene_pipeline.parallel import map_ahead
from evoscene_pipeline.sources import rlds
from evoscene_pipeline.sources.lerobot.layout import shared_files
from evoscene_pipeline.sources.lerobot.meta import read_meta
from evoscene_pipeline.sources.recording import Place
from evoscene_pipeline.sources.selection import Selection
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.hub import HubPath

DOWNLOADS_AT_ONCE = 8
_CARD = PurePosixPath("README.md")


@dataclass(frozen=True)
class Download:
    places: list[Place]
    root: Path
    hub_id: str


def address(source: str) -> str | None:
    """A bare `OWNER/NAME` counts only if it cannot be a mistyped path below the current folder."""
    bare = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", source)
    if bare and not Path(bare[1]).exists():
        return f"hf://datasets/{source}"
    return source if source.startswith("hf://") else None


def download(url: str, selection: Selection) -> Download:
    """Fetches into the Hub's own cache, at one revision, only the files of the episodes that were asked for."""
    where = HubPath.parse(url).pinned()
    listed, pattern = list(map(PurePosixPath, where.files())), PurePosixPath(where.path).parts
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
    return Download([root / top for top in tops], root.path, where.repo)


def _matches(parts: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    return len(parts) >= len(pattern) and all(map(fnmatchcase, parts, pattern))


def _fetch(where: HubPath, paths: Collection[PurePosixPath]) -> list[Path]:
    with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
        fetched = map_ahead(pool, where.download, map(str, paths), 4 * DOWNLOADS_AT_ONCE)
        return list(tqdm(fetched, "downloading", len(paths), leave=False, unit="file", disable=None))
