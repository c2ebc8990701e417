"""A run's stores as arrays with a row per frame, split into training and held-out episodes. No pixel is read here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import numpy as np
import xxhash
from jaxtyping import Bool, Float, Int

from evoscene_schemas.cache import Cache, default_cache_folder
from evoscene_schemas.chunks import action_chunks, target_rows
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.manifest import FRAMES
from evoscene_schemas.rows import phrasings
from evoscene_schemas.store import Store, open_store
from evoscene_schemas.teacher import Role, TeacherCard
from evoscene_trainer.config import Config
from evoscene_trainer.data import choices
from evoscene_trainer.data.lanes import Starts
from evoscene_trainer.run import StorePin

WIDEST_DEFAULT_WINDOW = 64  # The first step waits for as many shards.
FEWEST_TO_HOLD_OUT = 5  # With fewer episodes, a small share rounds down to none.


@dataclass(frozen=True)
class Needs:
    """Which frames of which column a teacher role reads for a chunk."""

    teacher: TeacherCard
    key_frames: tuple[int, ...]  # Beside the chunk's first frame.


class Corpus:
    def __init__(self, locations: Sequence[str], config: Config, pins: Sequence[StorePin] | None = None) -> None:
        """With `pins`, the stores must still hold what they held then. Episodes added since are left out."""
        stores, data, loss = [_open(location, config) for location in locations], config.data, config.loss
        if len({store.folder.root for store in stores}) < len(stores):
            raise EvoSceneError("A store is given twice. Give it once, and set its share with --set data.weights=A,B.")
        if data.weights and len(data.weights) != len(stores):
            raise EvoSceneError(f"data.weights has {len(data.weights)} values. Give one per store: {len(stores)}.")
        if pins and len(pins) != len(stores):
            named = ", ".join(pin.location for pin in pins)
            raise EvoSceneError(f"This run was started on {named}. Give the same stores, or another --out.")
        self.robot = choices.choose_robot(stores)
        self.views = choices.choose_views(stores)
        self.state = choices.choose_signals(stores, "state", data.state)
        self.action = choices.choose_signals(stores, "action", data.action)
        self.image_size, self.resize = choices.agreed(
            stores,
            "image size and resizing",
            lambda store: (store.settings.image_size, store.settings.resize),
            "Build them with the same --image-size and --resize.",
        )
        self.timing = choices.choose_timing(stores, config)
        self.needs: dict[Role, Needs] = {}
        # A column that was added to the store since the start must not change who teaches.
        chosen = pins[0].teachers if pins else {"3d": data.teacher_3d, "depth": data.teacher_depth}
        if config.model.slots and (loss.rep or loss.pred):
            key_frames = self.timing.key_frames if loss.pred else ()
            self.needs["3d"] = Needs(choices.choose_teacher(stores, "3d", chosen["3d"]), key_frames)
        if config.model.slots and loss.geo:
            self.needs["depth"] = Needs(choices.choose_teacher(stores, "depth", chosen["depth"]), ())
        self.cached_stores = sum(store.cache is not None for store in stores)
        self.sources = [Source(store, self, config, pins[i] if pins else None) for i, store in enumerate(stores)]

    def starts(self, held_out: bool) -> list[Starts]:
        return [Starts(s.validation if held_out else s.training, s.last, s.cuts, s.window) for s in self.sources]

    def instructions(self) -> set[str]:
        return set().union(*(source.instructions() for source in self.sources))

    def chunks(self, held_out: bool) -> int:
        return sum(int(np.count_nonzero(starts.usable)) for starts in self.starts(held_out))


class Source:
    """One store."""

    def __init__(self, store: Store, corpus: Corpus, config: Config, pin: StorePin | None) -> None:
        index, columns = store.index, list(dict.fromkeys(need.teacher.name for need in corpus.needs.values()))
        self.store, self.horizon, self.needs = store, corpus.timing.horizon, corpus.needs
        self.views = [corpus.views.index(view) for view in store.views]
        self.is_velocity = store.robot.is_velocity(corpus.action.keys)
        shards = _pinned_shards(store, [FRAMES, *columns], pin)
        store.check_present(columns)
        self.packings = {role: store.packings[need.teacher.name] for role, need in corpus.needs.items()}
        rows = int(index.shard_bounds[len(shards[FRAMES])])
        self.state: Float[np.ndarray, "rows state"] = index.signals(corpus.state.keys)[:rows]
        self.action: Float[np.ndarray, "rows action"] = index.signals(corpus.action.keys)[:rows]
        usable = index.starts(self.horizon)[:rows]
        self._text_codes, self._texts = index.texts(config.data.instruction or store.settings.instruction)
        self._has_features = {column: index.has_features(column) for column in columns}
        index.members(FRAMES)  # Read now, and not by several threads at once.

        episodes = {episode.name: index.rows_of(episode) for episode in store.episodes}
        episodes = {name: span for name, span in episodes.items() if usable[span].any()}
        if not episodes:
            raise EvoSceneError(
                f"{store.folder} has no {self.horizon} usable steps in a row. Lower model.horizon, or leave it out."
            )
        held_out = _hold_out(list(episodes), config.data.held_out)
        self.last: Int[np.ndarray, " rows"] = np.arange(rows, dtype=np.int32)  # Of each row's episode.
        for span in episodes.values():
            self.last[span] = span.stop - 1
        self.training: Bool[np.ndarray, " rows"] = usable.copy()  # The rows at which chunks start.
        self.validation = np.zeros_like(usable)
        # Validation is short, so it keeps to the chains on the stride, which have all five terms.
        stride = math.gcd(store.settings.stride, corpus.timing.spacing)
        for span in (episodes[name] for name in held_out):
            self.training[span], self.validation[span][::stride] = False, usable[span][::stride]

        in_run = store.manifest.shards[: len(shards[FRAMES])]
        self.cuts = [
            int(row) for row, shard in zip(index.shard_bounds, in_run, strict=False) if not shard.pieces[0].start
        ]
        self.window = pin.window if pin else config.data.window
        if store.cache and not pin and not self.window:
            size = sum(shard.tars[column].size for shard in in_run for column in shards)
            self.window = _fitting_window(size, len(self.cuts), store.cache.limit / corpus.cached_stores)

        teachers = {role: need.teacher.name for role, need in corpus.needs.items()}
        self.pin = StorePin(
            location=str(store.folder),
            shards=shards,
            rows=self._digest(),
            teachers=teachers,
            held_out=held_out,
            window=self.window,
        )
        if pin and pin.rows != self.pin.rows:
            raise EvoSceneError(
                f"The states, actions or instructions of {store.folder} have changed since this run started. Restore "
                "the store, or start a new run with another --out."
            )

    def actions(self, rows: Int[np.ndarray, "*batch"]) -> Float[np.ndarray, "*batch horizon action"]:
        return action_chunks(self.action, rows, self.last[rows], self.horizon, self.is_velocity)

    def instruction(self, row: int, draw: float) -> str:
        """One of the row's wordings, picked by a `draw` from [0, 1)."""
        wordings = phrasings(self._texts[self._text_codes[row]])
        return wordings[int(draw * len(wordings))]

    def instructions(self) -> set[str]:
        """Every wording that a chunk can have."""
        codes = np.unique(self._text_codes[: len(self.state)][self.training | self.validation])
        return {wording for code in codes for wording in phrasings(self._texts[code])}

    def target_rows(self, role: Role, rows: Int[np.ndarray, "*batch"]) -> Int[np.ndarray, "*batch frame"]:
        return target_rows(rows, self.last[rows], self.needs[role].key_frames)

    def has_targets(self, rows: Int[np.ndarray, "*batch"]) -> Bool[np.ndarray, "*batch"]:
        found = (
            self._has_features[need.teacher.name][self.target_rows(role, rows)].all(axis=-1)
            for role, need in self.needs.items()
        )
        return reduce(np.logical_and, found, np.full(np.shape(rows), bool(self.needs)))

    def _digest(self) -> str:
        digest, codes = xxhash.xxh3_128(), self._text_codes[: len(self.state)]
        texts = np.array([xxhash.xxh3_64_intdigest(text.encode()) for text in self._texts], np.uint64)
        for array in (self.state, self.action, self.training, self.validation, self.last, texts[codes]):
            digest.update(array.data)
        return digest.hexdigest()


def _open(location: str, config: Config) -> Store:
    cache = Cache(Path(config.cache.folder or default_cache_folder()).expanduser(), config.cache.gigabytes)
    return open_store(location, cache=cache if config.cache.local_stores or "://" in location else None)


def _fitting_window(size: int, shards: int, room: float) -> int | None:
    """The other half of the room is for the shards that come next."""
    return None if size <= room else int(np.clip(room / 2 / (size / shards), 1, WIDEST_DEFAULT_WINDOW))


def _pinned_shards(store: Store, columns: Sequence[str], pin: StorePin | None) -> dict[str, tuple[str, ...]]:
    shards = store.manifest.shards
    found = {column: tuple(shard.tars[column].sha256[:16] for shard in shards) for column in columns}
    if pin is None:
        return found
    for column, checksums in pin.shards.items():
        for position, checksum in enumerate(checksums):
            if found[column][position : position + 1] != (checksum,):
                shard = shards[position].path(column) if position < len(shards) else f"shard {position}"
                raise EvoSceneError(
                    f"{shard} of {store.folder} is not the one that this run started on, in {pin.location}. Give the "
                    "same stores in the same order, or start a new run with another --out."
                )
    return pin.shards


def _hold_out(episodes: Sequence[str], share: float) -> tuple[str, ...]:
    """By the names' hashes, so that runs with different seeds are judged on the same episodes."""
    rounding = math.ceil if len(episodes) >= FEWEST_TO_HOLD_OUT else math.floor
    count = min(rounding(round(share * len(episodes), 6)), len(episodes) - 1)
    return tuple(sorted(episodes, key=lambda name: xxhash.xxh3_64_intdigest(name.encode()))[:count])
