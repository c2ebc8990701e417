"""Finds a store's manifest, or says why there is none."""

from collections.abc import Iterable

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import MANIFEST, SPARE_MANIFEST, WORKSPACE, Manifest
from evoscene_schemas.storage.folder import Folder


def read_manifest(folder: Folder) -> Manifest:
    if not folder.exists(MANIFEST):
        if folder.exists(SPARE_MANIFEST) and not folder.exists(WORKSPACE):
            raise EvoSceneError(f"{folder} has lost its {MANIFEST}. Run `evoscene-pipeline verify --repair` on it.")
        if folder.exists(WORKSPACE):
            raise EvoSceneError(
                f"The build of {folder} has not finished. Let it finish, or run its `evoscene-pipeline "
                "build-teachers` command again."
            )
        raise EvoSceneError(
            f"{folder} is not a store: there is no {MANIFEST} in it. Give the --out of `evoscene-pipeline "
            "build-teachers`."
        )
    manifest = Manifest.from_bytes(folder.read(MANIFEST), f"{folder}/{MANIFEST}")
    if not manifest.shards or any(shard.tars.keys() != set(manifest.all_columns) for shard in manifest.shards):
        raise EvoSceneError(f"{folder}/{MANIFEST} does not list every tar. Restore it from a copy.")
    return manifest


def known_columns(folder: Folder, manifest: Manifest, names: Iterable[str]) -> list[str]:
    names = list(dict.fromkeys(names))
    if unknown := [name for name in names if name not in manifest.all_columns]:
        raise EvoSceneError(
            f"{folder} has no column {unknown[0]!r}. It has {', '.join(manifest.columns)}; add another with "
            "`evoscene-pipeline build-teachers STORE --out STORE --teacher NAME`."
        )
    return names
