"""Which episodes a new run holds out for validation. No recording is ever on both sides."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash
from jaxtyping import Float, UInt64

from evoscene_schemas.errors import EvoSceneError

FEWEST_TO_HOLD_OUT = 5  # With fewer episodes, a small share rounds down to none.
SHARED_STEPS = 0.5  # Two episodes are one recording if this share of the shorter one's steps are the same.


@dataclass(frozen=True)
class Episodes:
    """The usable episodes of one store."""

    spans: Mapping[str, slice]
    declared: Sequence[str]  # Those in their source's test or validation split.
    state: Float[np.ndarray, "rows state"]
    action: Float[np.ndarray, "rows action"]


def hold_out(stores: Sequence[Episodes], share: float) -> list[tuple[str, ...]]:
    """By store: the declared split or else a share of its episodes, and every copy of those in any store."""
    steps = {(number, name): found for number, store in enumerate(stores) for name, found in _steps(store).items()}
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


def _steps(store: Episodes) -> dict[str, UInt64[np.ndarray, " step"]]:
    """For each episode, a hash of each step in which something moves. A trimmed copy has some of the same."""
    width = store.state.shape[1] + store.action.shape[1]
    factors, found = np.random.default_rng(0).integers(2**63, size=width, dtype=np.uint64) * 2 + 1, {}
    for name, span in store.spans.items():
        rows = np.concatenate([store.state[span], store.action[span]], axis=1).view(np.uint32) @ factors
        moves = (3 * rows[:-1] + rows[1:])[rows[:-1] != rows[1:]]
        found[name] = np.unique(moves if len(moves) else rows)
    return found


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
