"""Which episodes the `splits` of info.json keep out of training."""

import re
import sys
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from evoscene_pipeline.sources.recording import BadInput
from evoscene_schemas.format.robot import words

_TRAINING = {"train", "training"}
_HELD_OUT = {"test", "tests", "testing", "val", "valid", "validation", "eval", "evaluation", "holdout", "heldout"}
_HELD_OUT |= {"hold", "held", "dev", "unseen"}

Episodes = tuple[Container[int], ...]


@dataclass(frozen=True)
class Splits:
    training: Episodes = ()
    held_out: Episodes = ()
    others: Episodes = ()

    def holds_out(self, episode: int) -> bool:
        """Beside a training split, a split of any other name is not for training either."""
        is_trained, is_held_out, is_other = (
            any(episode in part for part in split) for split in (self.training, self.held_out, self.others)
        )
        return is_held_out or (is_other and bool(self.training) and not is_trained)


def read_splits(path: Path, splits: object) -> Splits:
    named = _by_name(path, splits)
    # [80, 100] is two episodes beside a longer list, and may otherwise be a range.
    takes_pairs = any(isinstance(given, list) and len(given) != 2 for _, given in named)
    training, held_out, others = (list[Container[int]]() for _ in range(3))
    for name, given in named:
        episodes = _episodes(given, takes_pairs)
        if _TRAINING.intersection(words(name)):
            training += episodes or ()
        elif not _HELD_OUT.intersection(words(name)):
            others += episodes or ()
        elif episodes is None:
            raise BadInput(f'{path} gives its {name} split as {given!r}. Write its episodes as "START:STOP" or "3,7"')
        else:
            held_out += episodes
    return Splits(tuple(training), tuple(held_out), tuple(others))


def _by_name(path: Path, splits: object) -> list[tuple[str, object]]:
    named: list[tuple[str, object]] = []
    for entry in splits if isinstance(splits, list) else [splits]:
        match entry:
            case {"name": str(name), "episodes": episodes} | {"split": str(name), "episodes": episodes}:
                named.append((name, episodes))
            case [str(name), episodes]:
                named.append((name, episodes))
            case dict() if not {"name", "split"} & entry.keys():
                named += entry.items()
            case _ if _HELD_OUT.intersection(words(str(entry))):
                raise BadInput(f'{path} has the split {entry!r}. Write the splits as {{"test": "START:STOP"}}')
    return named


def _episodes(given: object, takes_pairs: bool) -> Episodes | None:
    """None if they are not given as numbers and START:STOP ranges. A lone number could be a count."""
    match given:
        case None | "" | []:
            return ()
        case [int(first), int(second)] if second > first + 1 and not takes_pairs:
            return None
        case list() | str():
            parts = list(map(str, given)) if isinstance(given, list) else given.split(",")
        case _:
            return None
    numbers = frozenset(int(part) for part in parts if part.strip().isdecimal())
    spans = [re.fullmatch(r"\s*(\d*)\s*:\s*(\d*)\s*", part) for part in parts if not part.strip().isdecimal()]
    if not all(spans):
        return None
    return (numbers, *(range(int(span[1] or 0), int(span[2] or sys.maxsize)) for span in spans if span))
