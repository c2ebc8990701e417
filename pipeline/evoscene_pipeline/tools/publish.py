"""`publish`: uploads a store to a Hub dataset. Readers follow the manifest, and that is committed last."""

import re
import sys
from collections.abc import Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.utils import disable_progress_bars
from tqdm import tqdm

from evoscene_pipeline.tools.dataset_card import CARD, PREVIEW, dataset_card
from evoscene_pipeline.tools.pictures import preview
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import FRAMES, MANIFEST, STORE_FILE, File, Manifest
from evoscene_schemas.reader.store import open_store
from evoscene_schemas.reader.validate import known_columns, read_manifest
from evoscene_schemas.storage.checked import damaged
from evoscene_schemas.storage.folder import Folder, HubFolder
from evoscene_schemas.storage.hub import FIRST_CONTACT_TRIES, HubFile, HubPath, ask_hub
from evoscene_schemas.text import listing, readable_size

FILES_PER_COMMIT = 250  # The Hub limits commits per hour, and gives each a minute.
FILES_AT_ONCE = 8
FREE_PRIVATE_BYTES = 100 * 10**9

Entry = tuple[str, File]


def publish(location: str, repo: str, public: bool, columns: Sequence[str], source_licence: str | None) -> str:
    whole = open_store(location)
    chosen = known_columns(whole.folder, whole.manifest, columns or whole.columns)
    store = open_store(location, [column for column in chosen if column != FRAMES])
    store.check_present(store.columns)
    sources = [source.replace(licence=source.licence or source_licence) for source in store.manifest.sources]
    manifest = store.manifest.with_columns(store.columns).replace(sources=sources)
    files = dict(manifest.files())
    repository = _Repository(_repo_id(repo))
    print(_announcement(repository.id, files, public), file=sys.stderr)
    picture = preview(store)

    is_private = repository.create(public)
    remote = HubPath(repository.id).pinned()
    found = remote.files()
    live = _published_files(remote, found, manifest)
    if public and is_private:  # Before the upload, which would count against the private quota.
        repository.make_public()
    needed = [(path, file) for path, file in files.items() if not _is_there(file, found.get(path), live.get(path))]
    # A file that the published manifest names may change only together with it.
    early, late = ([entry for entry in needed if (entry[0] in live) == is_live] for is_live in (False, True))

    disable_progress_bars()
    total = sum(file.size for _, file in needed)
    with tqdm(desc="uploading", total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        for batch in _batches(early, FILES_PER_COMMIT):
            repository.commit(repository.upload(store.folder, batch, bar), "Add shards")
        additions = repository.upload(store.folder, late, bar)
    card = dataset_card(manifest, repository.id, picture is not None).encode()
    documents = {**({PREVIEW: picture} if picture else {}), CARD: card, MANIFEST: manifest.to_bytes()}
    additions += [CommitOperationAdd(path, data) for path, data in documents.items()]
    obsolete = {path for path in found.keys() - files.keys() if STORE_FILE.fullmatch(path)}
    revision = repository.commit(additions, "Publish the manifest", obsolete)
    return (
        f"Published {', '.join(manifest.all_columns)} {'publicly' if public else 'privately'}; {len(needed)} of "
        f"{len(files)} files were new. Train with:\n  evoscene-train {HubPath(repository.id, revision)} --out RUN"
    )


def _repo_id(repo: str) -> str:
    name = repo.removeprefix("hf://datasets/").rstrip("/")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII):
        raise EvoSceneError(f"Cannot publish to {repo!r}. Give the dataset as OWNER/NAME.")
    return name


def _announcement(repo: str, files: dict[str, File], public: bool) -> str:
    size = sum(file.size for file in files.values())
    text = (
        f"Publishing {readable_size(size)} in {len(files):,} files to {repo}, {'publicly' if public else 'privately'}."
    )
    if not public and size > FREE_PRIVATE_BYTES:
        text += (
            f" A free account may hold {readable_size(FREE_PRIVATE_BYTES)} of private data, and others are billed beyond "
            "their quota. Check yours, or pass --public."
        )
    return text


def _is_there(file: File, listed: HubFile | None, published: File | None) -> bool:
    """A repository of Xet V2 lists no SHA-256, but the manifest that was published with a file has it."""
    if listed is None or listed.size != file.size:
        return False
    return file.sha256 == (listed.sha256 or (published and published.sha256))


def _published_files(remote: HubPath, found: dict[str, HubFile], manifest: Manifest) -> dict[str, File]:
    """Refuses a repository in which publishing would replace something else."""
    if MANIFEST not in found:
        if others := [
            path for path in found if not STORE_FILE.fullmatch(path) and path not in (CARD, ".gitattributes")
        ]:
            raise EvoSceneError(f"{remote.repo} holds other files, such as {others[0]}. Publish to a new dataset.")
        return {}
    published = read_manifest(HubFolder(str(remote)))
    kept = {(episode.name, episode.fingerprint) for episode in manifest.episodes}
    if lost := [episode.name for episode in published.episodes if (episode.name, episode.fingerprint) not in kept]:
        raise EvoSceneError(f"{remote.repo} holds another store, with {listing(lost)}. Publish to a new dataset.")
    if lost := [name for name, column in published.columns.items() if manifest.columns.get(name) != column]:
        raise EvoSceneError(f"{remote.repo} would lose its {listing(lost)}. Publish that too, or use a new dataset.")
    if published.settings.replace(instruction=manifest.settings.instruction) != manifest.settings:
        raise EvoSceneError(f"{remote.repo} holds a store with other settings. Publish to a new dataset.")
    return dict(published.files())


def _batches(entries: Sequence[Entry], size: int) -> Iterator[Sequence[Entry]]:
    return (entries[first : first + size] for first in range(0, len(entries), size))


@dataclass(frozen=True)
class _Repository:
    id: str

    def create(self, public: bool) -> bool:
        """Says whether it is private, which one that existed already may be."""
        create = partial(HfApi().create_repo, self.id, repo_type="dataset", private=not public, exist_ok=True)
        ask_hub(self.id, create, FIRST_CONTACT_TRIES)
        is_private = bool(ask_hub(self.id, partial(HfApi().dataset_info, self.id, expand=["private"])).private)
        if not is_private and not public:
            raise EvoSceneError(f"{self.id} exists and is public. Pass --public to publish there, or name a new one.")
        return is_private

    def make_public(self) -> None:
        ask_hub(self.id, partial(HfApi().update_repo_settings, self.id, repo_type="dataset", private=False))

    def upload(self, folder: Folder, entries: Sequence[Entry], bar: tqdm) -> list[CommitOperationAdd]:
        """Sends the bytes. They stay out of sight until a commit names them."""
        operations = []
        for batch in _batches(entries, FILES_AT_ONCE):
            with ExitStack() as copies, ThreadPoolExecutor(FILES_AT_ONCE) as pool:
                checked = list(pool.map(partial(_checked, folder, copies), batch))
                ask_hub(self.id, partial(HfApi().preupload_lfs_files, self.id, checked, repo_type="dataset"))
            operations += checked
            bar.update(sum(file.size for _, file in batch))
        return operations

    def commit(self, additions: Sequence[CommitOperationAdd], message: str, obsolete: Set[str] = frozenset()) -> str:
        def commit() -> str:
            # A try whose reply was lost has deleted them already, and the Hub refuses to delete what is not there.
            left = obsolete and obsolete & HubPath(self.id).files().keys()
            operations: list[CommitOperation] = [*map(CommitOperationDelete, left), *additions]
            return HfApi().create_commit(self.id, operations, commit_message=message, repo_type="dataset").oid

        return ask_hub(self.id, commit)


def _checked(folder: Folder, copies: ExitStack, entry: Entry) -> CommitOperationAdd:
    path, expected = entry
    operation = CommitOperationAdd(path, copies.enter_context(folder.on_disk(path)))
    if operation.upload_info.sha256.hex() != expected.sha256:
        raise damaged(folder, path, "does not match its checksum")
    return operation
