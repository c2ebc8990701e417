"""The options of `evoscene-policy serve`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from evoscene_schemas.errors import EvoSceneError

MEGABYTE = 10**6


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """What the user has said about the server and its clients."""

    api_key: str | None = None
    max_bytes: int = 64 * MEGABYTE  # The largest request.
    instruction: str | None = None  # For requests that bring none.
    seed: int = 0
    cameras: Mapping[str, str] = field(default_factory=dict)  # The clients' key for a view.
    # Clients execute every action, and connect anew or reset for each episode.
    whole_chunks: bool = False
    reset_prior: bool = False  # No prior is ever carried.

    def __post_init__(self) -> None:
        if self.api_key is not None and not _is_valid_key(self.api_key):
            raise EvoSceneError("The API key is empty, or has spaces or characters beyond ASCII. Choose another.")
        if self.whole_chunks and self.reset_prior:
            raise EvoSceneError("--whole-chunks carries the prior, and --reset-prior drops it. Give only one of them.")


def parse_cameras(pairs: Sequence[str]) -> dict[str, str]:
    """Turns the `VIEW=KEY` values of `--camera` into the key for each view."""
    cameras: dict[str, str] = {}
    for pair in pairs:
        view, _, key = pair.partition("=")
        if not view or not key:
            raise EvoSceneError(f"--camera {pair} is not VIEW=KEY. Write it as in --camera head=observation/image.")
        if view in cameras or key in cameras.values():
            raise EvoSceneError(f"--camera {pair} repeats a view or a key. Give each of them once.")
        cameras[view] = key
    return cameras


def _is_valid_key(key: str) -> bool:
    has_spaces = any(character.isspace() for character in key)
    return key != "" and key.isascii() and not has_spaces
