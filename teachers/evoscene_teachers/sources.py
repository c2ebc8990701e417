"""Turns WHERE, a Hub id or a local file or folder, into a file on this machine."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download

from evoscene_schemas.errors import EvoSceneError, first_line
from evoscene_schemas.storage.hub import is_hub_id
from evoscene_schemas.storage.retry import retrying

Where = Mapping[str, str | Path]  # By network.


OFFICIAL = {
    "pi3": ("yyfz233/Pi3", "model.safetensors"),
    "pi3x": ("yyfz233/Pi3X", "model.safetensors"),
    "lingbot-depth": ("robbyant/lingbot-depth-pretrain-vitl-14-v0.5", "model.pt"),
    "moge": ("Ruicheng/moge-2-vitb-normal", "model.pt"),
    "dinov2": ("facebook/dinov2-small", "model.safetensors"),
}


@dataclass(frozen=True)
class WeightsLocation:
    """Where one network's weights are: either on the Hub or on this machine."""

    network: str
    hub_id: str | None = None
    local: Path | None = None

    @classmethod
    def find(cls, network: str, weights: Where) -> "WeightsLocation":
        """Uses no network, and refuses a local path that holds no weights."""
        official_id, filename = OFFICIAL[network]
        if network not in weights:
            return cls(network, hub_id=official_id)
        path = local_path(network, weights[network])
        if path is None:
            return cls(network, hub_id=str(weights[network]))
        if path.is_dir() and not (path / filename).is_file():
            raise EvoSceneError(
                f"The folder {path} holds no {filename}. Pass the checkpoint file itself: --weights {network}=FILE."
            )
        return cls(network, local=path / filename if path.is_dir() else path)

    @property
    def is_official(self) -> bool:
        return self.hub_id == OFFICIAL[self.network][0]

    def fetch(self, sibling: str | None = None) -> Path:
        """The checkpoint, or the file of that name beside it. Downloads are cached, and then work offline."""
        if self.local is not None:
            return self.local.with_name(sibling) if sibling else self.local
        filename = sibling or OFFICIAL[self.network][1]
        download = partial(hf_hub_download, str(self.hub_id), filename)
        try:
            # The client has tried a Hub that does not answer several times itself.
            return Path(retrying(f"{self.hub_id}/{filename}", download, unanswered_tries=1)).absolute()
        except Exception as error:  # The Hub client raises its own errors, its HTTP library's and the system's.
            cause = first_line(error)
            raise EvoSceneError(
                f"Cannot get the {self.network} weights: {self.hub_id} is no local path, and its {filename} could not "
                f"be downloaded from the Hugging Face Hub ({cause}). Check the name and the connection, and run "
                f"`hf auth login` if the repository is private or gated. Or run `hf download {self.hub_id} "
                f"--local-dir FOLDER` on a machine that reaches the Hub, and pass --weights {self.network}=FOLDER."
            ) from error


def local_path(network: str, where: str | Path) -> Path | None:
    """The absolute path that WHERE names, or None if it is a Hub id."""
    path = Path(where).expanduser().absolute()  # Links stay: the Hub's cache keeps a file's name only on its link.
    if path.exists():
        return path
    if isinstance(where, str) and is_hub_id(where):
        return None
    raise EvoSceneError(
        f"The {network} weights are not at {path}: there is no such file or folder. "
        f"Pass --weights {network}=WHERE with a path that exists, or with a Hub id of the form owner/name."
    )


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
