"""Addresses of Hub datasets, and plain messages for what goes wrong there."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import unquote

from evoscene_schemas.errors import EvoSceneError


@dataclass(frozen=True)
class HubPath:
    repo: str
    revision: str | None
    path: str

    @classmethod
    def parse(cls, url: str) -> "HubPath":
        match = re.fullmatch(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?", url)
        if not match:
            raise EvoSceneError(f"Cannot read the address {url}. Write it as hf://datasets/OWNER/NAME[@REVISION].")
        return cls(match[1], match[2] and unquote(match[2]), (match[3] or "").strip("/"))


@contextmanager
def hub_errors(what: str) -> Iterator[None]:
    from huggingface_hub import errors  # Slow to import, and local work never needs it.
    from huggingface_hub.utils import httpx

    try:
        yield
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise EvoSceneError(
            f"The Hub has no dataset {what} that you may read. Check the name, or the path if you meant a folder. "
            "For a private or gated one, accept its terms and run `hf auth login`."
        ) from None
    except (httpx.HTTPError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise EvoSceneError(
            f"The Hub did not answer for {what} ({cause}). Check the name, your login and the connection, and run "
            "the command again: finished transfers are kept."
        ) from None
