"""Turns the WHERE of `--weights NETWORK=WHERE` into a file on this machine.

WHERE is a Hub id, a checkpoint file, or a folder that holds the checkpoint file.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from huggingface_hub import hf_hub_download

from evoscene_schemas.errors import EvoSceneError, first_line
from evoscene_schemas.storage.hub import is_hub_id
from evoscene_schemas.storage.retry import retrying
from evoscene_teachers.weights.checkpoint import Checkpoint

WeightsOption = Mapping[str, str | Path]  # What the user gave: a WHERE for each network's name.


@dataclass(frozen=True)
class HubFile:
    """A file in a model repository of the Hugging Face Hub."""

    hub_id: str
    filename: str


@dataclass(frozen=True)
class WeightsLocation:
    """Says where one network's weights are. Either `hub_id` or `local_file` is set."""

    network: str
    official: HubFile  # Any other repository or folder must use the same file name.
    hub_id: str | None = None
    local_file: Path | None = None

    @classmethod
    def find(cls, network: str, official: HubFile, weights: WeightsOption) -> Self:
        """Locates the weights that the user named for a network, or else the official ones.

        It downloads nothing, and refuses a local path that holds no weights.
        """
        if network not in weights:
            return cls(network, official, hub_id=official.hub_id)
        path = local_path(network, weights[network])
        if path is None:
            return cls(network, official, hub_id=str(weights[network]))
        if not path.is_dir():
            return cls(network, official, local_file=path)
        file = path / official.filename
        if not file.is_file():
            raise EvoSceneError(
                f"The folder {path} holds no {official.filename}. "
                f"Pass the checkpoint file itself: --weights {network}=FILE."
            )
        return cls(network, official, local_file=file)

    @property
    def is_official(self) -> bool:
        """Whether these are the official weights on the Hub."""
        return self.hub_id == self.official.hub_id

    def open(self) -> Checkpoint:
        """Opens the checkpoint, after downloading it if it is on the Hub."""
        return Checkpoint.open(self.network, self.fetch())

    def fetch(self, sibling: str | None = None) -> Path:
        """Returns the path of the checkpoint, or of the file called `sibling` beside it.

        A file on the Hub is downloaded. Downloads are cached, and then work offline.
        """
        if self.local_file is None:
            return self._download(sibling or self.official.filename)
        if sibling:
            return self.local_file.with_name(sibling)
        return self.local_file

    def _download(self, filename: str) -> Path:
        download = partial(hf_hub_download, str(self.hub_id), filename)
        try:
            # When the Hub does not answer, its client has already tried several times.
            path = retrying(f"{self.hub_id}/{filename}", download, unanswered_tries=1)
            return Path(path).absolute()
        except Exception as error:  # The client raises its own errors, its HTTP library's and the system's.
            raise EvoSceneError(
                f"Cannot get the {self.network} weights: {self.hub_id} is no local path, and its "
                f"{filename} could not be downloaded from the Hugging Face Hub ({first_line(error)}). "
                "Check the name and the connection, and run `hf auth login` if the repository is "
                f"private or gated. Or run `hf download {self.hub_id} --local-dir FOLDER` on a machine "
                f"that reaches the Hub, and pass --weights {self.network}=FOLDER."
            ) from error


def local_path(network: str, where: str | Path) -> Path | None:
    """Returns the absolute path that WHERE names, or None if WHERE is a Hub id."""
    # Links are not resolved: the Hub's cache keeps a file's name only on its link.
    path = Path(where).expanduser().absolute()
    if path.exists():
        return path
    if isinstance(where, str) and is_hub_id(where):
        return None
    raise EvoSceneError(
        f"The {network} weights are not at {path}: there is no such file or folder. "
        f"Pass --weights {network}=WHERE with a path that exists, or with a Hub id of the form owner/name."
    )


def file_sha256(path: Path) -> str:
    """Hashes a file without holding it in memory."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
