"""`publish`: uploads a store to a Hub dataset.

Readers follow the manifest, and the manifest is committed last, so they never see half an upload.
"""

import re
import sys
from collections.abc import Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import batched

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.utils import disable_progress_bars
from tqdm import tqdm

from evoscene_pipeline.tools.dataset_card import CARD, PREVIEW, dataset_card
from evoscene_pipeline.tools.pictures import draw_preview
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import FRAMES, MANIFEST, STORE_FILE, File, Manifest
from evoscene_schemas.reader.store import Store, open_store
from evoscene_schemas.reader.validate import known_columns, read_manifest
from evoscene_schemas.storage.checked import damaged
from evoscene_schemas.storage.folder import Folder, HubFolder
from evoscene_schemas.storage.hub import FIRST_CONTACT_TRIES, HubFile, HubPath, ask_hub
from evoscene_schemas.text import listing, readable_size

FILES_PER_COMMIT = 250  # The Hub limits commits per hour, and gives each a minute.
FILES_AT_ONCE = 8
FREE_PRIVATE_BYTES = 100 * 10**9

FileEntry = tuple[str, File]  # A path in the store, and what the manifest says about that file.


def publish(location: str, repo: str, public: bool, columns: Sequence[str], source_licence: str | None) -> str:
    """Uploads the files that the Hub dataset `repo` does not have yet, and returns a summary."""
    store = _open_columns(location, columns)
    sources = [source.replace(licence=source.licence or source_licence) for source in store.manifest.sources]
    manifest = store.manifest.with_columns(store.columns).replace(sources=sources)
    files = dict(manifest.files())
    repository = _Repository(_parse_repo_id(repo))
    print(_announcement(repository.id, files, public), file=sys.stderr)
    preview = draw_preview(store)

    is_private = repository.create(public)
    remote = HubPath(repository.id).pinned()
    remote_files = remote.files()
    published_files = _published_files(remote, remote_files, manifest)
    if public and is_private:  # Before the upload, which would count against the private quota.
        repository.make_public()

    to_upload = []
    for path, file in files.items():
        if not _is_uploaded(file, remote_files.get(path), published_files.get(path)):
            to_upload.append((path, file))
    additions = _upload_files(repository, store.folder, to_upload, published_files.keys())
    additions += _documents(manifest, repository.id, preview)
    obsolete = {path for path in remote_files.keys() - files.keys() if STORE_FILE.fullmatch(path)}
    revision = repository.commit(additions, "Publish the manifest", obsolete)
    return (
        f"Published {', '.join(manifest.all_columns)} {_visibility(public)}; {len(to_upload)} of "
        f"{len(files)} files were new. Train with:\n  evoscene-train {HubPath(repository.id, revision)} --out RUN"
    )


def _open_columns(location: str, columns: Sequence[str]) -> Store:
    """Opens the store with the frames and the chosen teachers, and checks that their files are all there."""
    whole_store = open_store(location)
    chosen = known_columns(whole_store.folder, whole_store.manifest, columns or whole_store.columns)
    store = open_store(location, [column for column in chosen if column != FRAMES])
    store.check_present(store.columns)
    return store


def _parse_repo_id(repo: str) -> str:
    repo_id = repo.removeprefix("hf://datasets/").rstrip("/")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo_id, re.ASCII):
        raise EvoSceneError(f"Cannot publish to {repo!r}. Give the dataset as OWNER/NAME.")
    return repo_id


def _visibility(public: bool) -> str:
    return "publicly" if public else "privately"


def _announcement(repo_id: str, files: Mapping[str, File], public: bool) -> str:
    size = sum(file.size for file in files.values())
    text = f"Publishing {readable_size(size)} in {len(files):,} files to {repo_id}, {_visibility(public)}."
    if not public and size > FREE_PRIVATE_BYTES:
        text += (
            f" A free account may hold {readable_size(FREE_PRIVATE_BYTES)} of private data, and others are billed "
            "beyond their quota. Check yours, or pass --public."
        )
    return text


def _published_files(remote: HubPath, remote_files: Mapping[str, HubFile], manifest: Manifest) -> dict[str, File]:
    """Returns the files of the manifest that is on the Hub now. Refuses to replace anything but an earlier version."""
    if MANIFEST not in remote_files:
        for path in remote_files:
            if not STORE_FILE.fullmatch(path) and path not in (CARD, ".gitattributes"):
                raise EvoSceneError(f"{remote.repo} holds other files, such as {path}. Publish to a new dataset.")
        return {}
    published = read_manifest(HubFolder(str(remote)))
    _check_nothing_is_lost(remote.repo, published, manifest)
    return dict(published.files())


def _check_nothing_is_lost(repo_id: str, published: Manifest, manifest: Manifest) -> None:
    episodes = {(episode.name, episode.fingerprint) for episode in manifest.episodes}
    lost_episodes = []
    for episode in published.episodes:
        if (episode.name, episode.fingerprint) not in episodes:
            lost_episodes.append(episode.name)
    if lost_episodes:
        raise EvoSceneError(f"{repo_id} holds another store, with {listing(lost_episodes)}. Publish to a new dataset.")

    lost_columns = [name for name, column in published.columns.items() if manifest.columns.get(name) != column]
    if lost_columns:
        raise EvoSceneError(
            f"{repo_id} would lose its {listing(lost_columns)}. Publish that too, or use a new dataset."
        )
    if published.settings.replace(instruction=manifest.settings.instruction) != manifest.settings:
        raise EvoSceneError(f"{repo_id} holds a store with other settings. Publish to a new dataset.")


def _is_uploaded(file: File, listed: HubFile | None, published: File | None) -> bool:
    """Says whether the Hub has this very file, from the Hub's listing and from the published manifest."""
    if listed is None or listed.size != file.size:
        return False
    if listed.sha256:
        return listed.sha256 == file.sha256
    # A repository of Xet V2 lists no SHA-256, but the manifest that was published with a file has it.
    return published is not None and published.sha256 == file.sha256


def _upload_files(
    repository: "_Repository", folder: Folder, entries: Sequence[FileEntry], published_paths: Set[str]
) -> list[CommitOperationAdd]:
    """Uploads the files and commits the new ones. Returns the replacements, which are not committed yet.

    A file that the published manifest names may change only in the same commit as the manifest.
    """
    new_files = [(path, file) for path, file in entries if path not in published_paths]
    replacements = [(path, file) for path, file in entries if path in published_paths]
    disable_progress_bars()
    total_bytes = sum(file.size for _, file in entries)
    with tqdm(desc="uploading", total=total_bytes, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        for batch in batched(new_files, FILES_PER_COMMIT):
            additions = repository.upload(folder, batch, bar)
            repository.commit(additions, "Add shards")
        return repository.upload(folder, replacements, bar)


def _documents(manifest: Manifest, repo_id: str, preview: bytes | None) -> list[CommitOperationAdd]:
    """Returns the operations that add the preview, the dataset card and the manifest."""
    card = dataset_card(manifest, repo_id, has_preview=preview is not None)
    additions = []
    if preview:
        additions.append(CommitOperationAdd(PREVIEW, preview))
    additions.append(CommitOperationAdd(CARD, card.encode()))
    additions.append(CommitOperationAdd(MANIFEST, manifest.to_bytes()))
    return additions


@dataclass(frozen=True)
class _Repository:
    """A dataset on the Hub. Every request goes through `ask_hub`, which waits out faults and rate limits."""

    id: str

    def create(self, public: bool) -> bool:
        """Creates the dataset unless it exists, and says whether it is private."""
        create = partial(HfApi().create_repo, self.id, repo_type="dataset", private=not public, exist_ok=True)
        ask_hub(self.id, create, FIRST_CONTACT_TRIES)
        info = ask_hub(self.id, partial(HfApi().dataset_info, self.id, expand=["private"]))
        if not info.private and not public:
            raise EvoSceneError(f"{self.id} exists and is public. Pass --public to publish there, or name a new one.")
        return bool(info.private)

    def make_public(self) -> None:
        ask_hub(self.id, partial(HfApi().update_repo_settings, self.id, repo_type="dataset", private=False))

    def upload(self, folder: Folder, entries: Sequence[FileEntry], bar: tqdm) -> list[CommitOperationAdd]:
        """Sends the files' bytes. They stay out of sight until the returned operations are committed."""
        all_additions = []
        for batch in batched(entries, FILES_AT_ONCE):
            with ExitStack() as local_copies, ThreadPoolExecutor(FILES_AT_ONCE) as pool:
                additions = list(pool.map(partial(_checked_addition, folder, local_copies), batch))
                ask_hub(self.id, partial(HfApi().preupload_lfs_files, self.id, additions, repo_type="dataset"))
            all_additions += additions
            bar.update(sum(file.size for _, file in batch))
        return all_additions

    def commit(self, additions: Sequence[CommitOperationAdd], message: str, obsolete: Set[str] = frozenset()) -> str:
        """Commits the additions, deletes the obsolete paths in the same commit, and returns its revision."""

        def try_commit() -> str:
            operations: list[CommitOperation] = []
            if obsolete:
                # A try whose reply was lost has deleted them already, and the Hub refuses to delete what is not there.
                for path in obsolete & HubPath(self.id).files().keys():
                    operations.append(CommitOperationDelete(path))
            operations += additions
            return HfApi().create_commit(self.id, operations, commit_message=message, repo_type="dataset").oid

        return ask_hub(self.id, try_commit)


def _checked_addition(folder: Folder, local_copies: ExitStack, entry: FileEntry) -> CommitOperationAdd:
    """Prepares a file for upload and checks its checksum. A remote file is copied, until `local_copies` closes."""
    path, expected = entry
    local_path = local_copies.enter_context(folder.on_disk(path))
    addition = CommitOperationAdd(path, local_path)
    if addition.upload_info.sha256.hex() != expected.sha256:
        raise damaged(folder, path, "does not match its checksum")
    return addition
