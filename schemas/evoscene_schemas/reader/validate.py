"""Checks that a folder is a finished store, and that it has what a reader asks for."""

from collections.abc import Iterable

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import MANIFEST, SPARE_MANIFEST, WORKSPACE, Manifest
from evoscene_schemas.storage.checked import damaged
from evoscene_schemas.storage.folder import Folder


def read_manifest(folder: Folder) -> Manifest:
    """Reads the manifest of a finished store, or says why there is none."""
    if not folder.exists(MANIFEST):
        raise EvoSceneError(_explain_missing_manifest(folder))
    manifest = Manifest.from_bytes(folder.read(MANIFEST), f"{folder}/{MANIFEST}")
    columns = set(manifest.all_columns)
    has_gaps = any(shard.tars.keys() != columns for shard in manifest.shards)
    if has_gaps or not manifest.shards:
        raise EvoSceneError(f"{folder}/{MANIFEST} does not list every tar. Restore it from a copy.")
    return manifest


def _explain_missing_manifest(folder: Folder) -> str:
    if folder.exists(SPARE_MANIFEST) and not folder.exists(WORKSPACE):
        return f"{folder} has lost its {MANIFEST}. Run `evoscene-pipeline verify --repair` on it."
    if folder.exists(WORKSPACE):
        return (
            f"The build of {folder} has not finished. Let it finish, or run its "
            "`evoscene-pipeline build-teachers` command again."
        )
    return (
        f"{folder} is not a store: there is no {MANIFEST} in it. Give the --out of `evoscene-pipeline build-teachers`."
    )


def known_columns(folder: Folder, manifest: Manifest, names: Iterable[str]) -> list[str]:
    """Returns these column names without repeats, and refuses one that the store lacks."""
    unique_names = list(dict.fromkeys(names))
    for name in unique_names:
        if name not in manifest.all_columns:
            raise EvoSceneError(
                f"{folder} has no column {name!r}. It has {', '.join(manifest.columns)}; add another with "
                "`evoscene-pipeline build-teachers STORE --out STORE --teacher NAME`."
            )
    return unique_names


def check_tars_present(folder: Folder, manifest: Manifest, column: str) -> None:
    """Checks from one listing that each tar of a column exists and has the right size."""
    files = folder.list(column)
    for shard in manifest.shards:
        path = shard.path(column)
        size = shard.tars[column].size
        if path not in files:
            raise damaged(folder, path, "is missing")
        if files[path].size != size:
            raise damaged(folder, path, f"has {files[path].size} bytes and should have {size}")
