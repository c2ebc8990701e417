"""One store of a run, as arrays with a row for each frame."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash
from jaxtyping import Bool, Float, Int

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.chunks import action_chunks, has_loss, target_rows
from evoscene_schemas.format.manifest import FRAMES
from evoscene_schemas.format.members import phrasings
from evoscene_schemas.format.teacher import Role, TeacherCard
from evoscene_schemas.reader.store import Store
from evoscene_schemas.reader.validate import known_columns
from evoscene_trainer.config.schema import DataConfig
from evoscene_trainer.data.compatibility import SignalChoice, Timing
from evoscene_trainer.data.sampler import Starts
from evoscene_trainer.data.split import Episodes
from evoscene_trainer.runs.record import StorePin

WIDEST_DEFAULT_WINDOW = 64  # The first step waits for as many shards.


@dataclass(frozen=True)
class TargetSpec:
    """Which frames of which column a teacher's role reads for a chunk."""

    teacher: TeacherCard
    key_frames: tuple[int, ...]  # Beside the chunk's first frame.

    @property
    def frames(self) -> int:
        return 1 + len(self.key_frames)


@dataclass(frozen=True)
class ReadPlan:
    """What a run reads from each of its stores."""

    views: tuple[str, ...]
    state: SignalChoice
    action: SignalChoice
    timing: Timing
    targets: Mapping[Role, TargetSpec]
    cached_stores: int  # How many share the cache.


class StoreData:
    """A store's states, actions and texts in memory. Given a `pin`, it keeps to what a run chose when it began."""

    def __init__(self, store: Store, plan: ReadPlan, data: DataConfig, pin: StorePin | None) -> None:
        index = store.index
        self.store = store
        self.targets = plan.targets
        self.horizon = plan.timing.horizon
        self._spacing = plan.timing.spacing
        self._action_dimensions = plan.action.dimensions
        self.views = [plan.views.index(view) for view in store.views]

        columns = list(dict.fromkeys(target.teacher.name for target in plan.targets.values()))
        store.check_present(columns)
        self._checksums = _tar_checksums(store, [FRAMES, *columns])
        self.packings = {role: store.packings[target.teacher.name] for role, target in plan.targets.items()}
        self.state: Float[np.ndarray, "rows state"] = index.signals(plan.state.keys)
        self.action: Float[np.ndarray, "rows action"] = index.signals(plan.action.keys)
        self._text_key = data.instruction or _default_instruction(store, pin)
        self._text_codes, self._texts = index.texts(self._text_key)
        self._has_features = {column: index.has_features(column) for column in columns}
        index.members(FRAMES)  # Read now, and not by several threads at once.

        # The rows at which chunks start. `split` moves some from the first to the second.
        self.training: Bool[np.ndarray, " rows"] = index.starts(self.horizon)
        self.validation = np.zeros_like(self.training)
        self.spans = self._usable_spans()
        self.last: Int[np.ndarray, " rows"] = np.arange(index.rows, dtype=np.int32)  # Of each row's episode.
        for span in self.spans.values():
            self.last[span] = span.stop - 1

        self._cuts = _episode_cuts(store)
        self.window = pin.window if pin else data.window
        if store.cache and not pin and not self.window:
            size = sum(map(store.manifest.column_bytes, self._checksums))
            self.window = _fitting_window(size, len(self._cuts), store.cache.limit / plan.cached_stores)

    def episodes(self, source_splits: bool) -> Episodes:
        """Returns the usable episodes, for choosing which to hold out."""
        declared = [name for name in self.spans if source_splits and self.store.episode(name).held_out]
        return Episodes(self.spans, declared, self.state, self.action)

    def split(self, held_out: tuple[str, ...], marks: str | None) -> None:
        """Sets these episodes aside for validation. That completes what the run reads, which `pin` then records."""
        # Validation is short, so it keeps to the chains on the stride, which have all the terms.
        stride = math.gcd(self.store.settings.stride, self._spacing)
        for name in held_out:
            if name in self.spans:
                span = self.spans[name]
                self.validation[span][::stride] = self.training[span][::stride]
                self.training[span] = False
        self.pin = StorePin(
            location=str(self.store.folder),
            shards=self._checksums,
            rows=self._digest(),
            teachers={role: target.teacher.name for role, target in self.targets.items()},
            held_out=held_out,
            window=self.window,
            instruction=self._text_key,
            dropped=tuple(episode.name for episode in self.store.manifest.episodes if episode.dropped),
            marks=marks,
        )

    def check_unchanged(self, pin: StorePin) -> None:
        """Refuses a store whose rows are not those that the run began with."""
        if pin.rows != self.pin.rows:
            raise EvoSceneError(
                f"The states, actions or instructions of {self.store.folder} have changed since this run started. "
                "Restore the store, or start a new run with another --out."
            )

    def starts(self, held_out: bool) -> Starts:
        """Returns what the sampler needs to know of the training or the held-out rows."""
        return Starts(self.validation if held_out else self.training, self.last, self._cuts, self.window)

    def actions(self, rows: Int[np.ndarray, "*batch"]) -> Float[np.ndarray, "*batch horizon action"]:
        """Returns the chunks of actions that start at these rows."""
        return action_chunks(self.action, rows, self.last[rows], self.horizon, self._action_dimensions)

    def later_states(
        self, rows: Int[np.ndarray, "*batch"], chunks_ahead: Sequence[int]
    ) -> Float[np.ndarray, "*batch moment state"]:
        """Returns the states so many chunks after these rows, or at the episode's end if that is sooner."""
        offsets = tuple(chunks * self._spacing for chunks in chunks_ahead)
        return self.state[target_rows(rows, self.last[rows], offsets)[..., 1:]]

    def has_loss(self, rows: Int[np.ndarray, "*batch"]) -> Bool[np.ndarray, "*batch horizon action"]:
        """Tells which values of those chunks are trained on."""
        return has_loss(rows, self.last[rows], self.horizon, self._action_dimensions)

    def instruction(self, row: int, draw: float) -> str:
        """Picks one of the row's wordings, by a `draw` from [0, 1)."""
        wordings = phrasings(self._texts[self._text_codes[row]])
        return wordings[int(draw * len(wordings))]

    def instructions(self) -> Iterator[str]:
        """Yields every wording that a chunk can have."""
        for code in np.unique(self._text_codes[self.training | self.validation]):
            yield from phrasings(self._texts[code])

    def target_rows(self, role: Role, rows: Int[np.ndarray, "*batch"]) -> Int[np.ndarray, "*batch frame"]:
        """Returns the rows whose features are the targets of these chunks."""
        return target_rows(rows, self.last[rows], self.targets[role].key_frames)

    def has_targets(self, rows: Int[np.ndarray, "*batch"]) -> Bool[np.ndarray, "*batch"]:
        """Tells which chunks have the features of every teacher at every frame that they need."""
        has_all = np.full(np.shape(rows), bool(self.targets))
        for role, target in self.targets.items():
            has_features = self._has_features[target.teacher.name]
            has_all &= has_features[self.target_rows(role, rows)].all(axis=-1)
        return has_all

    def _usable_spans(self) -> dict[str, slice]:
        spans = {}
        for episode in self.store.episodes:
            span = self.store.index.rows_of(episode)
            if self.training[span].any():
                spans[episode.name] = span
        if not spans:
            raise EvoSceneError(
                f"{self.store.folder} has no {self.horizon} usable steps in a row. Lower model.horizon, or leave it "
                "out."
            )
        return spans

    def _digest(self) -> str:
        digest = xxhash.xxh3_128()
        texts = np.array([xxhash.xxh3_64_intdigest(text.encode()) for text in self._texts], np.uint64)
        for array in (self.state, self.action, self.training, self.validation, self.last, texts[self._text_codes]):
            digest.update(array.data)
        return digest.hexdigest()


def check_shards(store: Store, pin: StorePin) -> None:
    """Refuses a store that does not begin with the shards that the run began with."""
    shards = store.manifest.shards
    current = _tar_checksums(store, known_columns(store.folder, store.manifest, pin.shards))
    for column, checksums in pin.shards.items():
        for position, checksum in enumerate(checksums):
            exists = position < len(shards)
            if exists and current[column][position] == checksum:
                continue
            name = shards[position].path(column) if exists else f"shard {position}"
            raise EvoSceneError(
                f"{name} of {store.folder} is not the one that this run started on, in {pin.location}. Give the "
                "same stores in the same order, or start a new run with another --out."
            )


def _tar_checksums(store: Store, columns: Sequence[str]) -> dict[str, tuple[str, ...]]:
    checksums = {}
    for column in columns:
        checksums[column] = tuple(shard.tars[column].sha256[:16] for shard in store.manifest.shards)
    return checksums


def _default_instruction(store: Store, pin: StorePin | None) -> str:
    if pin is None:
        return store.settings.instruction
    first_defaults = store.manifest.shards[0].written_with or store.manifest.defaults
    return pin.instruction or first_defaults.instruction


def _episode_cuts(store: Store) -> list[int]:
    """The rows at which a shard begins with a new episode."""
    first_rows = zip(store.index.shard_bounds, store.manifest.shards, strict=False)
    return [int(row) for row, shard in first_rows if shard.pieces[0].start == 0]


def _fitting_window(size: int, shards: int, room: float) -> int | None:
    if size <= room:
        return None
    fitting = room / 2 / (size / shards)  # The other half of the room is for the shards that come next.
    return int(np.clip(fitting, 1, WIDEST_DEFAULT_WINDOW))
