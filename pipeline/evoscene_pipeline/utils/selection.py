"""`--episodes 0-9,12`: episodes by the numbers that their source gives them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from evoscene_schemas.errors import EvoSceneError


@dataclass(frozen=True)
class Selection:
    spans: tuple[range, ...] = ()  # None given means all.

    @classmethod
    def parse(cls, text: str | None, flag: str = "--episodes") -> "Selection":
        spans = []
        for part in [] if text is None else text.split(","):
            match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", part)
            if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
                raise EvoSceneError(f"{flag} cannot read {part!r}. Give numbers and rising ranges, as in 0-9,12.")
            spans.append(span)
        return cls(tuple(spans))

    def __contains__(self, number: object) -> bool:
        return not self.spans or any(number in span for span in self.spans)

    def may_need(self, path: PurePosixPath) -> bool:
        """False for a file that its name gives to an episode which was not asked for."""
        return all(number in self for number in map(episode_number, path.parts) if number is not None)

    def leaves_no_episode(self, paths: Iterable[PurePosixPath]) -> bool:
        """True if these files are named by episode, and none of those was asked for."""
        numbers = {episode_number(part) for path in paths for part in path.parts} - {None}
        return bool(numbers) and not any(number in self for number in numbers)


def episode_number(name: str) -> int | None:
    """Of a file or folder named in any of the usual ways: episode7, episode_7, episode_000007.mp4."""
    match = re.fullmatch(r"episode[_-]?(\d+)(\.\w+)?", name, re.IGNORECASE)
    return int(match[1]) if match else None
