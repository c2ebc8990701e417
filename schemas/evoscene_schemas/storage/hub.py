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
_FILE_SUFFIXES = (
    ".safetensors",
    ".pt",
    ".pth",
    ".ckpt",
    ".bin",
    ".json",
    ".hdf5",
    ".h5",
    ".zip",
    ".tar",
    ".tar.gz",
    ".tgz",
)


class MissingFile(FileNotFoundError):
    """The store itself lacks a file. Any other FileNotFoundError of a download is about the local copy."""


def is_hub_id(text: str) -> bool:
    """Whether it is OWNER/NAME, and cannot be a mistyped path: `runs/polcy` beside a folder `runs` is one."""
    has_form = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text) and not text.endswith(_FILE_SUFFIXES)
    return bool(has_form) and not Path(text).parent.exists()


@dataclass(frozen=True)
class HubPath:
    repo: str
    revision: str | None = None
    path: str = ""

    @classmethod
    def parse(cls, url: str) -> Self:
        revision = r"refs/(?:pr|convert)/[^/]+|[^/]+"
        match = re.fullmatch(rf"hf://datasets/(\w[\w.-]*/\w[\w.-]*)(?:@({revision}))?(?:/(.*))?", url)
        if not match:
            raise EvoSceneError(f"Cannot read the address {url}. Write it as hf://datasets/OWNER/NAME[@REVISION].")
        return cls(match[1], match[2] and unquote(match[2]), (match[3] or "").strip("/"))

    def __str__(self) -> str:
        return f"hf://datasets/{self.repo}{f'@{self.revision}' if self.revision else ''}/{self.path}".rstrip("/")

    def pinned(self) -> Self:
        """At the commit that its revision names now, so that a later upload changes nothing under a reader."""
        if re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", self.revision or ""):
            return self
        from huggingface_hub import HfApi  # Slow to import, and local work never needs it.

        def ask() -> str | None:
            return HfApi().dataset_info(self.repo, revision=self.revision, expand=["sha"]).sha

        return replace(self, revision=ask_hub(str(self), ask, FIRST_CONTACT_TRIES))

    def tags(self) -> dict[str, str]:
        """The commit of each tag."""
        from huggingface_hub import HfApi

        refs = ask_hub(str(self), lambda: HfApi().list_repo_refs(self.repo, repo_type="dataset"))
        return {tag.name: tag.target_commit for tag in refs.tags}

    def files(self) -> dict[str, "HubFile"]:
        """Of the whole repository."""
        from huggingface_hub import HfApi, RepoFile

        def ask() -> list:
            return list(HfApi().list_repo_tree(self.repo, recursive=True, repo_type="dataset", revision=self.revision))

        found = (entry for entry in ask_hub(str(self), ask) if isinstance(entry, RepoFile))
        return {entry.path: HubFile(entry.size, entry.lfs.sha256 if entry.lfs else None) for entry in found}

    def download(self, path: str, into: Path | None = None) -> Path:
        """`path` is from the repository's root. By default the file goes to the Hub's own cache."""
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars("huggingface_hub.http_get")
        disable_progress_bars("huggingface_hub.xet_get")

        def ask() -> Path:
            return Path(hf_hub_download(self.repo, path, repo_type="dataset", revision=self.revision, local_dir=into))

        return ask_hub(str(replace(self, path=path)), ask)


@dataclass(frozen=True)
class HubFile:
    size: int
    sha256: str | None  # The Hub knows it only for large files, and not at all in a repository of Xet V2.


def ask_hub(what: str, request: Callable[[], T], unanswered_tries: int = TRIES) -> T:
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
        if number := disk_errno(error):
            raise OSError(number, f"Cannot transfer {what} on this machine: {first_line(error)}") from None
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None  # It has the status.
        raise EvoSceneError(
            f"The Hub refused or did not answer for {what} ({first_line(cause or error)}). Check the name, your login "
            "(`hf auth login`) and the connection, then run the command again: finished transfers are kept."
        ) from None
