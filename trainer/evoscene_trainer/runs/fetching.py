"""Finds weights, a tokenizer or a policy: a local path, or OWNER/NAME[@REVISION] on the Hub."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from evoscene_schemas.errors import EvoSceneError, first_line
from evoscene_schemas.storage.hub import is_hub_id
from evoscene_schemas.storage.retry import retrying


def fetch(where: str, files: Sequence[str], remedy: str) -> Path:
    """Returns the local path, after downloading these `files` if `where` is on the Hub."""
    path = Path(where).expanduser()
    if path.exists():
        return path
    repo, _, revision = where.partition("@")
    if not is_hub_id(repo):
        raise EvoSceneError(f"{where} does not exist. {remedy}.")
    from huggingface_hub import snapshot_download  # Slow to import.

    download = partial(snapshot_download, repo, revision=revision or None, allow_patterns=list(files))
    try:
        return Path(retrying(where, download, unanswered_tries=1))  # The client has tried several times itself.
    except Exception as error:  # The Hub client and its HTTP library share no base class.
        raise EvoSceneError(
            f"There is no folder {where}, and the Hub gave no such model ({first_line(error)}). {remedy}. A private "
            f"model needs `hf auth login`. Offline, run `hf download {repo}` on a machine with the same HF_HOME."
        ) from None
