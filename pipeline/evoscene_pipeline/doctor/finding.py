"""What one check found."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    # A warning is something that works, but slowly or only for some uses. Its text, like a problem's, has the remedy.
    verdict: Literal["ok", "warning", "problem", "skipped"]
    text: str
