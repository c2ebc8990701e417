"""Works out which episodes the `splits` of info.json keep out of training."""

import re
import sys
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path

from evoscene_pipeline.sources.recording import BadInput
from evoscene_schemas.format.robot import words

_TRAINING_WORDS = {"train", "training"}
_HELD_OUT_WORDS = {"test", "tests", "testing", "val", "valid", "validation", "eval", "evaluation"}
_HELD_OUT_WORDS |= {"holdout", "heldout", "hold", "held", "dev", "unseen"}

# Episode numbers, as several sets and ranges. A range may have no end, so they cannot be joined into one set.
EpisodeSets = Sequence[Container[int]]


@dataclass(frozen=True)
class Splits:
    """Holds the episodes of a dataset's splits, grouped by what the splits' names mean."""

    training: EpisodeSets = ()
    held_out: EpisodeSets = ()
    others: EpisodeSets = ()

    def holds_out(self, episode: int) -> bool:
        """Says whether the dataset keeps an episode out of training."""
        if _includes(self.held_out, episode):
            return True
        if not self.training or _includes(self.training, episode):
            return False
        # Beside a training split, a split of any other name is not for training either.
        return _includes(self.others, episode)


def _includes(sets: EpisodeSets, episode: int) -> bool:
    return any(episode in numbers for numbers in sets)


def read_splits(path: Path, splits: object) -> Splits:
    """Reads the `splits` of info.json. One that cannot be understood is an error only if it is held out."""
    named_splits = _list_splits(path, splits)
    # [80, 100] is two episodes beside a list of another length, and may otherwise be a range.
    lists_are_episodes = any(isinstance(given, list) and len(given) != 2 for _, given in named_splits)
    training: list[Container[int]] = []
    held_out: list[Container[int]] = []
    others: list[Container[int]] = []
    for name, given in named_splits:
        episodes = _parse_episodes(given, lists_are_episodes)
        if _has_word(name, _TRAINING_WORDS):
            training += episodes or ()
        elif not _has_word(name, _HELD_OUT_WORDS):
            others += episodes or ()
        elif episodes is None:
            raise BadInput(f'{path} gives its {name} split as {given!r}. Write its episodes as "START:STOP" or "3,7"')
        else:
            held_out += episodes
    return Splits(tuple(training), tuple(held_out), tuple(others))


def _has_word(text: str, vocabulary: set[str]) -> bool:
    return not vocabulary.isdisjoint(words(text))


def _list_splits(path: Path, splits: object) -> list[tuple[str, object]]:
    """Returns each split's name with its episodes as they are given, in any of the forms that writers use."""
    entries = splits if isinstance(splits, list) else [splits]
    named_splits: list[tuple[str, object]] = []
    for entry in entries:
        match entry:
            case {"name": str(name), "episodes": episodes} | {"split": str(name), "episodes": episodes}:
                named_splits.append((name, episodes))
            case [str(name), episodes]:
                named_splits.append((name, episodes))
            case dict() if "name" not in entry and "split" not in entry:  # LeRobot's own {"train": "0:80"}.
                named_splits.extend(entry.items())
            case _ if _has_word(str(entry), _HELD_OUT_WORDS):
                raise BadInput(f'{path} has the split {entry!r}. Write the splits as {{"test": "START:STOP"}}')
    return named_splits


def _parse_episodes(given: object, lists_are_episodes: bool) -> EpisodeSets | None:
    """Parses numbers and START:STOP ranges. Returns None for anything else, or if the meaning is unclear."""
    match given:
        case None | "" | []:
            return ()
        case [int(first), int(second)] if second > first + 1 and not lists_are_episodes:
            return None  # Two episodes, or all between them?
        case list():
            parts = [str(part) for part in given]
        case str():
            parts = given.split(",")
        case _:
            return None  # A lone number could be a count.
    numbers = set()
    ranges = []
    for part in parts:
        if part.strip().isdecimal():
            numbers.add(int(part))
            continue
        bounds = re.fullmatch(r"\s*(\d*)\s*:\s*(\d*)\s*", part)
        if bounds is None:
            return None
        start = int(bounds[1] or 0)
        stop = int(bounds[2] or sys.maxsize)
        ranges.append(range(start, stop))
    return (frozenset(numbers), *ranges)
