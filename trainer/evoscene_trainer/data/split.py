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
from evoscene_schemas.reader.store import Store
from evoscene_trainer.runs.record import TrainedOn

FEWEST_TO_HOLD_OUT = 5  # With fewer episodes, a small share rounds down to none.
SHARED_STEPS = 0.5  # Two episodes are one recording if this share of the shorter one's steps are the same.
MARKS = 8  # Steps by which a training episode is known later.

Hashes = UInt64[np.ndarray, " step"]
EpisodeKey = tuple[int, str]  # A store's number, and an episode's name.


@dataclass(frozen=True)
class Episodes:
    """The usable episodes of one store."""

    spans: Mapping[str, slice]
    declared: Sequence[str]  # Those in their source's test or validation split.
    state: Float[np.ndarray, "rows state"]
    action: Float[np.ndarray, "rows action"]

    @cached_property
    def steps(self) -> dict[str, Hashes]:
        """Hashes each step of each episode in which something moves. A trimmed copy has some of the same hashes.

        Runs and policies keep some of these, so the hash must never change.
        """
        width = self.state.shape[1] + self.action.shape[1]
        factors = np.array([xxhash.xxh3_64_intdigest(str(place).encode()) | 1 for place in range(width)], np.uint64)
        steps = {}
        for name, span in self.spans.items():
            values = np.concatenate([self.state[span], self.action[span]], axis=1)
            rows = values.view(np.uint32) @ factors
            pairs = 3 * rows[:-1] + rows[1:]
            moves = pairs[rows[:-1] != rows[1:]]
            steps[name] = np.unique(moves if len(moves) else rows)
        return steps

    def marks(self, held_out: Collection[str]) -> str:
        """Returns the rarest steps of each training episode, in base 64. Scripted ones often share their first."""
        everything = np.concatenate(list(self.steps.values()))
        everything.sort()
        marks = bytearray()
        for name, hashes in self.steps.items():
            if name not in held_out:
                episodes_with_step = everything.searchsorted(hashes, "right") - everything.searchsorted(hashes)
                rarest_first = hashes[episodes_with_step.argsort(kind="stable")]
                marks += np.resize(rarest_first, MARKS).astype("<u8").tobytes()
        return base64.b64encode(marks).decode()

    def marked(self, marks: str) -> set[str]:
        """Returns the episodes that have half the marks of some training episode."""
        unsorted = np.frombuffer(base64.b64decode(marks), "<u8")
        order = unsorted.argsort()
        sorted_marks = unsorted[order]
        owners = order // MARKS
        names = set()
        for name, hashes in self.steps.items():
            starts = sorted_marks.searchsorted(hashes)
            stops = sorted_marks.searchsorted(hashes, "right")
            hits = [owners[starts[step] : stops[step]] for step in np.flatnonzero(starts < stops)]
            if hits and np.unique_counts(np.concatenate(hits)).counts.max() >= SHARED_STEPS * MARKS:
                names.add(name)
        return names


def marked_episodes(store: Store, trained_on: TrainedOn) -> set[str]:
    """Names the store's episodes that a run was trained on, as far as that run left marks."""
    signals = {*trained_on.state, *trained_on.action}
    if not trained_on.marks or not signals <= store.robot.signals.keys():
        return set()
    index = store.index
    spans = {episode.name: index.rows_of(episode) for episode in store.episodes}
    episodes = Episodes(spans, (), index.signals(trained_on.state), index.signals(trained_on.action))
    return episodes.marked(trained_on.marks)


def hold_out(stores: Sequence[Episodes], share: float) -> list[tuple[str, ...]]:
    """Chooses each store's held-out episodes: its declared split, or else a share of them.

    Every copy of those, in any store, is held out too. So no recording is ever on both sides.
    """
    steps: dict[EpisodeKey, Hashes] = {}
    declared: list[EpisodeKey] = []
    drawn: list[EpisodeKey] = []
    for number, store in enumerate(stores):
        steps |= {(number, name): hashes for name, hashes in store.steps.items()}
        if store.declared:
            declared += [(number, name) for name in store.declared]
        else:
            drawn += [(number, name) for name in _draw(store.spans, share)]

    held_out = _with_copies(declared, steps)
    if len(held_out) == len(steps):
        raise EvoSceneError(
            "Every episode is in its source's test or validation split, or is a copy of one that is. Give other "
            "episodes, or pass --set data.source_splits=false to train on these."
        )
    with_drawn = _by_store(_with_copies(held_out + drawn, steps), len(stores))
    # A store that is one recording many times over has nothing to validate on.
    if any(len(with_drawn[number]) == len(stores[number].spans) for number, _ in drawn):
        return _by_store(held_out, len(stores))
    return with_drawn


def _by_store(keys: Sequence[EpisodeKey], store_count: int) -> list[tuple[str, ...]]:
    names: list[list[str]] = [[] for _ in range(store_count)]
    for number, name in keys:
        names[number].append(name)
    return list(map(tuple, names))


def _draw(names: Collection[str], share: float) -> list[str]:
    """Draws by the names' hashes, so that runs with different seeds are judged on the same episodes."""
    rounding = math.ceil if len(names) >= FEWEST_TO_HOLD_OUT else math.floor
    count = min(rounding(round(share * len(names), 6)), len(names) - 1)
    return sorted(names, key=lambda name: xxhash.xxh3_64_intdigest(name.encode()))[:count]


def _with_copies(chosen: Sequence[EpisodeKey], steps: Mapping[EpisodeKey, Hashes]) -> list[EpisodeKey]:
    """Adds the copies of the chosen episodes, then the copies of those, and so on."""
    keys = list(dict.fromkeys(chosen))
    newest = list(chosen)
    while newest:
        known = set(keys)
        newest = [key for key in _copies_of(newest, steps) if key not in known]
        keys += newest
    return keys


def _copies_of(originals: Sequence[EpisodeKey], steps: Mapping[EpisodeKey, Hashes]) -> list[EpisodeKey]:
    lengths = np.array([len(steps[key]) for key in originals])
    unsorted = np.concatenate([steps[key] for key in originals])
    order = unsorted.argsort()
    sorted_hashes = unsorted[order]
    owners = np.repeat(np.arange(len(originals)), lengths)[order]
    copies = []
    for key, hashes in steps.items():
        places = sorted_hashes.searchsorted(hashes).clip(max=len(sorted_hashes) - 1)
        matches = places[sorted_hashes[places] == hashes]
        shared = np.bincount(owners[matches], minlength=len(originals))
        if (shared >= SHARED_STEPS * np.minimum(lengths, len(hashes))).any():
            copies.append(key)
    return copies
