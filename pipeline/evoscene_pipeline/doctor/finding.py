"""The result of one of the doctor's checks."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """A check's verdict, and a text that explains it.

    A warning is for something that works, but slowly or only for some uses. The text of a warning or a problem ends
    with the remedy.
    """

    verdict: Literal["ok", "warning", "problem", "skipped"]
    text: str
