"""Datasets on the Hugging Face Hub: their addresses, their files, and plain messages for what goes wrong there."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypeVar
from urllib.parse import unquote

from evoscene_schemas.errors import EvoSceneError, first_line
from evoscene_schemas.storage.retry import TRIES, disk_errno, retrying

T = TypeVar("T")
FIRST_CONTACT_TRIES = 5  # A machine with no network should hear so within seconds.
_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")
_DATA_SUFFIXES = (".json", ".hdf5", ".h5", ".zip", ".tar", ".tar.gz", ".tgz")
_HUB_ID = r"\w[\w.-]*/\w[\w.-]*"
_REVISION = r"refs/(?:pr|convert)/[^/]+|[^/]+"
_ADDRESS = re.compile(rf"hf://datasets/(?P<repo>{_HUB_ID})(?:@(?P<revision>{_REVISION}))?(?:/(?P<path>.*))?")
_COMMIT_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class MissingFile(FileNotFoundError):
    """Reports that the store itself lacks a file.

    Any other FileNotFoundError of a download is about the local copy.
    """


def is_hub_id(text: str) -> bool:
    """Says whether a text is OWNER/NAME on the Hub, and cannot be a mistyped path.

    `runs/polcy` beside a folder `runs` is a mistyped path, and so is a name that ends like a file's.
    """
    if not re.fullmatch(_HUB_ID, text):
        return False
    if text.endswith(_WEIGHT_SUFFIXES + _DATA_SUFFIXES):
        return False
    return not Path(text).parent.exists()


@dataclass(frozen=True)
class HubPath:
    """Names a dataset on the Hub, and optionally a revision and a path in it."""

    repo: str
    revision: str | None = None
    path: str = ""

    @classmethod
    def parse(cls, url: str) -> Self:
        """Parses `hf://datasets/OWNER/NAME[@REVISION][/PATH]`."""
        match = _ADDRESS.fullmatch(url)
        if not match:
            raise EvoSceneError(f"Cannot read the address {url}. Write it as hf://datasets/OWNER/NAME[@REVISION].")
        revision = unquote(match["revision"]) if match["revision"] else None
        path = match["path"] or ""
        return cls(match["repo"], revision, path.strip("/"))

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"hf://datasets/{self.repo}{revision}/{self.path}".rstrip("/")

    def pinned(self) -> Self:
        """Returns this path at the commit that its revision names now.

        A later upload then changes nothing under a reader.
        """
        if _COMMIT_HASH.fullmatch(self.revision or ""):
            return self
        from huggingface_hub import HfApi  # Slow to import, and local work never needs it.

        def ask() -> str | None:
            return HfApi().dataset_info(self.repo, revision=self.revision, expand=["sha"]).sha

        commit = ask_hub(str(self), ask, FIRST_CONTACT_TRIES)
        return replace(self, revision=commit)

    def tags(self) -> dict[str, str]:
        """Returns the commit of each of the repository's tags."""
        from huggingface_hub import HfApi

        refs = ask_hub(str(self), lambda: HfApi().list_repo_refs(self.repo, repo_type="dataset"))
        return {tag.name: tag.target_commit for tag in refs.tags}

    def files(self) -> dict[str, "HubFile"]:
        """Lists the files of the whole repository, by their path from its root."""
        from huggingface_hub import HfApi, RepoFile

        def ask() -> list:
            tree = HfApi().list_repo_tree(self.repo, recursive=True, repo_type="dataset", revision=self.revision)
            return list(tree)  # The requests are made only now.

        files = {}
        for entry in ask_hub(str(self), ask):
            if isinstance(entry, RepoFile):
                sha256 = entry.lfs.sha256 if entry.lfs else None
                files[entry.path] = HubFile(entry.size, sha256)
        return files

    def download(self, path: str, into: Path | None = None) -> Path:
        """Downloads a file below `into`, or by default into the Hub's own cache, and returns the copy's path.

        `path` starts at the repository's root.
        """
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars("huggingface_hub.http_get")
        disable_progress_bars("huggingface_hub.xet_get")

        def ask() -> Path:
            return Path(hf_hub_download(self.repo, path, repo_type="dataset", revision=self.revision, local_dir=into))

        return ask_hub(str(replace(self, path=path)), ask)


@dataclass(frozen=True)
class HubFile:
    """Holds what the Hub lists for one file."""

    size: int
    sha256: str | None  # The Hub knows it only for large files, and not at all in a repository of Xet V2.


def ask_hub(what: str, request: Callable[[], T], unanswered_tries: int = TRIES) -> T:
    """Makes a request to the Hub with retries, and turns a failure into a plain message about `what`."""
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx

    try:
        return retrying(what, request, unanswered_tries)
    except errors.RemoteEntryNotFoundError:
        raise MissingFile(f"{what} is missing") from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        raise EvoSceneError(
            f"The Hub has no dataset {what} that you may use. Check the name, or the path if you meant a folder. "
            "For a private or gated one, accept its terms and run `hf auth login`."
        ) from None
    except (httpx.HTTPError, OSError, RuntimeError) as error:  # Xet raises the last two.
        number = disk_errno(error)
        if number:
            raise OSError(number, f"Cannot transfer {what} on this machine: {first_line(error)}") from None
        cause: BaseException = error
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            cause = error.__cause__  # Only that one has the HTTP status.
        raise EvoSceneError(
            f"The Hub refused or did not answer for {what} ({first_line(cause)}). Check the name, your login "
            "(`hf auth login`) and the connection, then run the command again: finished transfers are kept."
        ) from None
