"""Knows episodes by their content: which ones a new run holds out, and which ones a policy was trained on."""

import base64
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash
from jaxtyping import Float, UInt64

from evoscene_schemas.errors import EvoSceneError

FEWEST_TO_HOLD_OUT = 5  # With fewer episodes, a small share rounds down to none.
SHARED_STEPS = 0.5  # Two episodes are one recording if this share of the shorter one's steps are the same.
MARKS = 8  # Steps by which a training episode is known later.


@dataclass(frozen=True)
class Episodes:
    """The usable episodes of one store."""

    spans: Mapping[str, slice]
    declared: Sequence[str]  # Those in their source's test or validation split.
    state: Float[np.ndarray, "rows state"]
    action: Float[np.ndarray, "rows action"]

    @cached_property
    def steps(self) -> dict[str, UInt64[np.ndarray, " step"]]:
        """For each episode, a hash of each step in which something moves. A trimmed copy has some of the same.

        Runs and policies keep some of these, so the hash must never change.
        """
        width, found = self.state.shape[1] + self.action.shape[1], {}
        factors = np.array([xxhash.xxh3_64_intdigest(str(place).encode()) | 1 for place in range(width)], np.uint64)
        for name, span in self.spans.items():
            rows = np.concatenate([self.state[span], self.action[span]], axis=1).view(np.uint32) @ factors
            moves = (3 * rows[:-1] + rows[1:])[rows[:-1] != rows[1:]]
            found[name] = np.unique(moves if len(moves) else rows)
        return found

    def marks(self, held_out: Collection[str]) -> str:
        """The rarest steps of each training episode, in base 64. Scripted episodes often share their first ones."""
        _, places, counts = np.unique(
            np.concatenate(list(self.steps.values())), return_inverse=True, return_counts=True
        )
        sharers = np.split(counts[places], np.cumsum([len(own) for own in self.steps.values()]))
        rarest = (
            np.resize(own[shared.argsort(kind="stable")], MARKS)
            for (name, own), shared in zip(self.steps.items(), sharers, strict=False)
            if name not in held_out
        )
        return base64.b64encode(b"".join(own.astype("<u8").tobytes() for own in rarest)).decode()

    def marked(self, marks: str) -> set[str]:
        """The episodes that have half the marks of some training episode."""
        hashes = np.frombuffer(base64.b64decode(marks), "<u8")
        order = hashes.argsort()
        hashes, owners, found = hashes[order], order // MARKS, set()
        for name, own in self.steps.items():
            starts, stops = hashes.searchsorted(own), hashes.searchsorted(own, "right")
            hits = [owners[starts[step] : stops[step]] for step in np.flatnonzero(starts < stops)]
            if hits and np.unique_counts(np.concatenate(hits)).counts.max() >= SHARED_STEPS * MARKS:
                found.add(name)
        return found


def hold_out(stores: Sequence[Episodes], share: float) -> list[tuple[str, ...]]:
    """By store: the declared split or else a share of its episodes, and every copy of those in any store."""
    steps = {(number, name): found for number, store in enumerate(stores) for name, found in store.steps.items()}
    declared = [(number, name) for number, store in enumerate(stores) for name in store.declared]
    held_out = _with_copies(declared, steps)
    if len(held_out) == len(steps):
        raise EvoSceneError(
            "Every episode is in its source's test or validation split, or is a copy of one that is. Give other "
            "episodes, or pass --set data.source_splits=false to train on these."
        )
    drawn = [(n, name) for n, store in enumerate(stores) if not store.declared for name in _drawn(store.spans, share)]
    more = _with_copies([*held_out, *drawn], steps)
    # A store that is one recording many times over has nothing to validate on.
    emptied = any(all((number, name) in more for name in stores[number].spans) for number, _ in drawn)
    chosen = held_out if emptied else more
    return [tuple(name for own, name in chosen if own == number) for number in range(len(stores))]


def _drawn(episodes: Mapping[str, slice], share: float) -> list[str]:
    """By the names' hashes, so that runs with different seeds are judged on the same episodes."""
    rounding = math.ceil if len(episodes) >= FEWEST_TO_HOLD_OUT else math.floor
    count = min(rounding(round(share * len(episodes), 6)), len(episodes) - 1)
    return sorted(episodes, key=lambda name: xxhash.xxh3_64_intdigest(name.encode()))[:count]


def _with_copies[K](chosen: Sequence[K], steps: Mapping[K, UInt64[np.ndarray, " step"]]) -> list[K]:
    found, fresh = list(dict.fromkeys(chosen)), list(chosen)
    while fresh:
        sizes = np.array([len(steps[key]) for key in fresh])
        hashes = np.concatenate([steps[key] for key in fresh])
        order = hashes.argsort()
        hashes, owners = hashes[order], np.repeat(np.arange(len(fresh)), sizes)[order]
        known, fresh = set(found), []
        for key, own in steps.items():
            places = hashes.searchsorted(own).clip(max=len(hashes) - 1)
            shared = np.bincount(owners[places[hashes[places] == own]], minlength=len(sizes))
            if key not in known and (shared >= SHARED_STEPS * np.minimum(sizes, len(own))).any():
                fresh.append(key)
        found += fresh
    return found
