"""Datasets on the Hugging Face Hub: `OWNER/NAME`, or `hf://datasets/OWNER/NAME[@REVISION][/PATH or GLOB]`."""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from evoscene_pipeline.sources import rlds
from evoscene_pipeline.sources.lerobot.layout import shared_files
from evoscene_pipeline.sources.lerobot.meta import read_meta
from evoscene_pipeline.sources.recording import Place
from evoscene_pipeline.sources.selection import Selection
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.hub import HubPath, hub_errors

DOWNLOADS_AT_ONCE = 8


@dataclass(frozen=True)
class Download:
    places: list[Place]
    hub_id: str
    licence: str | None


def names_a_dataset(source: str) -> bool:
    """A bare `OWNER/NAME` counts only if it cannot be a mistyped path below the current folder."""
    bare = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", source)
    return source.startswith("hf://") or bool(bare and not Path(bare[1]).exists())


def download(source: str, selection: Selection) -> Download:
    """Fetches into the Hub's own cache, at one revision, only the files of the episodes that were asked for."""
    from huggingface_hub import HfApi, hf_hub_download  # Slow to import, and most builds never need it.

    where = HubPath.parse(source if source.startswith("hf://") else f"hf://datasets/{source}")
    with hub_errors(source):
        info = HfApi().dataset_info(where.repo, revision=where.revision)
        listed = map(PurePosixPath, HfApi().list_repo_files(where.repo, repo_type="dataset", revision=info.sha))
    pattern = PurePosixPath(where.path).parts
    files = [
        path
        for path in listed
        if len(path.parts) >= len(pattern) and all(map(fnmatchcase, path.parts, pattern)) and selection.may_need(path)
    ]
    if not files:
        raise EvoSceneError(f"{source} matches no file of the dataset {where.repo}. Check the path after its name.")
    if all(rlds.is_part(path) or path.suffix in ("", ".md") for path in files):
        raise rlds.refusal(source)
    files = [path for path in files if not rlds.is_part(path)]

    def fetch(paths: Iterable[PurePosixPath]) -> None:
        def one(path: PurePosixPath) -> str:
            return str(hf_hub_download(where.repo, str(path), repo_type="dataset", revision=info.sha))

        with hub_errors(source), ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
            list(pool.map(one, paths))

    first = min(files, key=lambda path: path.suffix not in (".json", ".md"))
    with hub_errors(source):
        local = Path(hf_hub_download(where.repo, str(first), repo_type="dataset", revision=info.sha))
    root = Place(local.parents[len(first.parts) - 1], PurePosixPath(where.repo))

    # Only the metadata can tell which of LeRobot v3.0's numbered files hold which episodes.
    shared = {path for path in files if selection.spans and path.name.startswith("file-") and "meta" not in path.parts}
    fetch(path for path in files if path not in shared)
    for dataset in (path.parent.parent for path in files if shared and path.match("meta/info.json")):
        needed = {path.relative_to(root.path) for path in shared_files(read_meta(root / str(dataset)), selection)}
        fetch(shared & set(map(PurePosixPath, needed)))

    tops = sorted({"/".join(path.parts[: len(pattern)]) for path in files})
    licence = info.card_data and info.card_data.get("license")
    return Download([root / top for top in tops], where.repo, str(licence) if licence else None)
