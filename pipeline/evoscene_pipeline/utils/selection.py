"""Reads `--episodes 0-9,12`, which chooses episodes by the numbers that their source gives them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Self

from evoscene_schemas.errors import EvoSceneError


@dataclass(frozen=True)
class Selection:
    """A set of episode numbers. With no spans, it holds every number.

    Its repr is hashed into the manifest of a store that is built from an archive, so the class and its field must
    keep their names.
    """

    spans: tuple[range, ...] = ()

    @classmethod
    def parse(cls, text: str | None, flag: str = "--episodes") -> Self:
        """Reads numbers and ranges, such as "0-9,12". An error names `flag` as the place of the mistake."""
        if text is None:
            return cls()
        spans = []
        for part in text.split(","):
            span = _parse_span(part)
            if not span:
                raise EvoSceneError(f"{flag} cannot read {part!r}. Give numbers and rising ranges, as in 0-9,12.")
            spans.append(span)
        return cls(tuple(spans))

    def __contains__(self, number: object) -> bool:
        return not self.spans or any(number in span for span in self.spans)

    def may_need(self, path: PurePosixPath) -> bool:
        """Says whether a file may be needed. It is not if its path names an episode that was not selected."""
        return all(number in self for number in _episode_numbers(path))

    def leaves_no_episode(self, paths: Iterable[PurePosixPath]) -> bool:
        """Says whether these files are named by episode, and none of those episodes was selected."""
        numbers: set[int] = set()
        for path in paths:
            numbers.update(_episode_numbers(path))
        if not numbers:
            return False
        return not any(number in self for number in numbers)


def episode_number(name: str) -> int | None:
    """Reads the number from the name of a file or folder, such as episode7, episode_7 or episode_000007.mp4."""
    match = re.fullmatch(r"episode[_-]?(\d+)(\.\w+)?", name, re.IGNORECASE)
    return int(match[1]) if match else None


def _episode_numbers(path: PurePosixPath) -> list[int]:
    numbers = map(episode_number, path.parts)
    return [number for number in numbers if number is not None]


def _parse_span(text: str) -> range | None:
    """Reads "7" or "0-9". A falling range comes out empty."""
    match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", text)
    if not match:
        return None
    first = int(match[1])
    last = int(match[2]) if match[2] else first
    return range(first, last + 1)
