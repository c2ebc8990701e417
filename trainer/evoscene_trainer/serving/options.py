"""What the user of `serve` has said about the server and its clients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from evoscene_schemas.errors import EvoSceneError

MEGABYTE = 10**6


@dataclass(frozen=True, kw_only=True)
class Options:
    api_key: str | None = None
    max_bytes: int = 64 * MEGABYTE
    instruction: str | None = None  # For requests that bring none.
    seed: int = 0
    cameras: Mapping[str, str] = field(default_factory=dict)  # The clients' key for a view.
    whole_chunks: bool = False  # Clients execute every action, and connect anew or reset for each episode.
    reset_prior: bool = False

    def __post_init__(self) -> None:
        key = self.api_key
        if key is not None and not (key and key.isascii() and key == "".join(key.split())):
            raise EvoSceneError("The API key is empty, or has spaces or characters beyond ASCII. Choose another.")
        if self.whole_chunks and self.reset_prior:
            raise EvoSceneError("--whole-chunks carries the prior, and --reset-prior drops it. Give only one of them.")


def parse_cameras(pairs: Sequence[str]) -> dict[str, str]:
    cameras: dict[str, str] = {}
    for pair in pairs:
        view, _, key = pair.partition("=")
        if not (view and key):
            raise EvoSceneError(f"--camera {pair} is not VIEW=KEY. Write it as in --camera head=observation/image.")
        if view in cameras or key in cameras.values():
            raise EvoSceneError(f"--camera {pair} repeats a view or a key. Give each of them once.")
        cameras[view] = key
    return cameras
