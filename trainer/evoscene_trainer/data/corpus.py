"""A run's stores as arrays with a row per frame, split into training and held-out episodes. No pixel is read here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import numpy as np
import xxhash
from jaxtyping import Bool, Float, Int

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.chunks import action_chunks, has_loss, target_rows
from evoscene_schemas.format.manifest import FRAMES
from evoscene_schemas.format.members import phrasings
from evoscene_schemas.format.mixing import Extents
from evoscene_schemas.format.teacher import Role, TeacherCard
from evoscene_schemas.reader.store import Store, open_store
from evoscene_schemas.reader.validate import known_columns
from evoscene_schemas.storage.cache import Cache, default_cache_folder
from evoscene_trainer.config.schema import Config
from evoscene_trainer.data import compatibility
from evoscene_trainer.data.sampler import Starts
from evoscene_trainer.data.split import Episodes, hold_out
from evoscene_trainer.runs.folder import RunRecord, StorePin

WIDEST_DEFAULT_WINDOW = 64  # The first step waits for as many shards.


@dataclass(frozen=True)
class TargetSpec:
    """Which frames of which column a teacher role reads for a chunk."""

    teacher: TeacherCard
    key_frames: tuple[int, ...]  # Beside the chunk's first frame.


class Corpus:
    def __init__(self, locations: Sequence[str], config: Config, run: RunRecord | None = None) -> None:
        """A `run` that has begun sees its stores as they were then, whatever they have gained or been told since."""
        stores, data, loss = [_open(location, config) for location in locations], config.data, config.loss
        if len({store.folder.root for store in stores}) < len(stores):
            raise EvoSceneError("A store is given twice. Give it once, and set its share with --set data.weights=A,B.")
        if data.weights and len(data.weights) != len(stores):
            raise EvoSceneError(f"data.weights has {len(data.weights)} values. Give one per store: {len(stores)}.")
        self.notes: list[str] = []
        if run:
            stores = self._as_begun(stores, run)
            self.robot, self.fps = run.policy.robot, run.policy.fps
            self.state, self.action = (
                compatibility.SignalChoice(v.signals, v.dimensions) for v in (run.policy.state, run.policy.action)
            )
        else:
            self.robot, self.fps = compatibility.choose_robot(stores), compatibility.choose_rate(stores)
            self.state = compatibility.choose_signals(stores, "state", data.state)
            self.action = compatibility.choose_signals(stores, "action", data.action)
        self.views = compatibility.choose_views(stores)
        self.image_size, self.resize = compatibility.agreed(
            stores,
            "image size and resizing",
            lambda store: (store.settings.image_size, store.settings.resize),
            "Build them with the same --image-size and --resize.",
        )
        self.timing = compatibility.choose_timing(stores, config)
        self.needs: dict[Role, TargetSpec] = {}
        # A column that was added to the store since the start must not change who teaches.
        chosen = run.stores[0].teachers if run else {"3d": data.teacher_3d, "depth": data.teacher_depth}
        if config.model.slots and (loss.rep or loss.pred):
            key_frames = self.timing.key_frames if loss.pred else ()
            self.needs["3d"] = TargetSpec(compatibility.choose_teacher(stores, "3d", chosen["3d"]), key_frames)
        if config.model.slots and loss.geo:
            self.needs["depth"] = TargetSpec(compatibility.choose_teacher(stores, "depth", chosen["depth"]), ())
        self.cached_stores = sum(store.cache is not None for store in stores)
        pins = run.stores if run else [None] * len(stores)
        self.sources = [StoreData(store, self, config, pin) for store, pin in zip(stores, pins, strict=True)]
        if run:
            held_out, marks = [pin.held_out for pin in run.stores], [pin.marks for pin in run.stores]
        else:
            extents = [Extents.of(str(s.store.folder), s.spans, s.state, s.action) for s in self.sources]
            compatibility.check_mixing(stores, extents, self.state, self.action, data.mix)
            episodes = [source.episodes(data.source_splits) for source in self.sources]
            held_out = hold_out(episodes, data.held_out)
            marks = [own.marks(set(names)) for own, names in zip(episodes, held_out, strict=True)]
        for source, names, own_marks, pin in zip(self.sources, held_out, marks, pins, strict=True):
            source.split(names, own_marks, self.timing.spacing, pin)

    def _as_begun(self, stores: Sequence[Store], run: RunRecord) -> list[Store]:
        if len(run.stores) != len(stores):
            named = ", ".join(pin.location for pin in run.stores)
            raise EvoSceneError(f"This run was started on {named}. Give the same stores, or another --out.")
        views = []
        for store, pin in zip(stores, run.stores, strict=True):
            _check_shards(store, pin)
            manifest = store.manifest.first_shards(len(pin.shards[FRAMES]))
            episodes = [episode.replace(dropped=episode.name in pin.dropped) for episode in manifest.episodes]
            views.append(Store(store.folder, manifest.replace(episodes=episodes), None, store.cache))
            if added := store.index.rows - views[-1].index.rows:
                self.notes.append(
                    f"{store.folder} has gained {added:,} frames since this run began. They are not used."
                )
            kinds = [
                dimension.kind for key in run.policy.action.signals for dimension in store.robot.signals.get(key, ())
            ]
            contradicted = zip(kinds, run.policy.action.dimensions, strict=False)
            if tuple(episodes) != manifest.episodes or any(kind not in ("unknown", d.kind) for kind, d in contradicted):
                self.notes.append(
                    f"{store.folder} has been corrected since this run began. Only a new run follows that."
                )
        return views

    def starts(self, held_out: bool) -> list[Starts]:
        return [Starts(s.validation if held_out else s.training, s.last, s.cuts, s.window) for s in self.sources]

    def instructions(self) -> set[str]:
        return set().union(*(source.instructions() for source in self.sources))

    def chunks(self, held_out: bool) -> int:
        return sum(int(np.count_nonzero(starts.usable)) for starts in self.starts(held_out))


class StoreData:
    """One store."""

    def __init__(self, store: Store, corpus: Corpus, config: Config, pin: StorePin | None) -> None:
        index, columns = store.index, list(dict.fromkeys(need.teacher.name for need in corpus.needs.values()))
        self.store, self.horizon, self.needs = store, corpus.timing.horizon, corpus.needs
        self.views = [corpus.views.index(view) for view in store.views]
        self.dimensions = corpus.action.dimensions
        store.check_present(columns)
        self._shards = _checksums(store, [FRAMES, *columns])
        self.packings = {role: store.packings[need.teacher.name] for role, need in corpus.needs.items()}
        self.state: Float[np.ndarray, "rows state"] = index.signals(corpus.state.keys)
        self.action: Float[np.ndarray, "rows action"] = index.signals(corpus.action.keys)
        self._text_key = config.data.instruction or (
            _begun_instruction(store, pin) if pin else store.settings.instruction
        )
        self._text_codes, self._texts = index.texts(self._text_key)
        self._has_features = {column: index.has_features(column) for column in columns}
        index.members(FRAMES)  # Read now, and not by several threads at once.

        self.training: Bool[np.ndarray, " rows"] = index.starts(self.horizon)  # The rows at which chunks start.
        self.validation = np.zeros_like(self.training)
        spans = {episode.name: index.rows_of(episode) for episode in store.episodes}
        self.spans = {name: span for name, span in spans.items() if self.training[span].any()}
        if not self.spans:
            raise EvoSceneError(
                f"{store.folder} has no {self.horizon} usable steps in a row. Lower model.horizon, or leave it out."
            )
        self.last: Int[np.ndarray, " rows"] = np.arange(index.rows, dtype=np.int32)  # Of each row's episode.
        for span in self.spans.values():
            self.last[span] = span.stop - 1

        shards = store.manifest.shards
        self.cuts = [
            int(row) for row, shard in zip(index.shard_bounds, shards, strict=False) if not shard.pieces[0].start
        ]
        self.window = pin.window if pin else config.data.window
        if store.cache and not pin and not self.window:
            size = sum(map(store.manifest.column_bytes, self._shards))
            self.window = _fitting_window(size, len(self.cuts), store.cache.limit / corpus.cached_stores)

    def episodes(self, source_splits: bool) -> Episodes:
        declared = [name for name in self.spans if source_splits and self.store.episode(name).held_out]
        return Episodes(self.spans, declared, self.state, self.action)

    def held_out_episodes(self) -> Episodes:
        return Episodes({name: self.spans[name] for name in self.pin.held_out}, (), self.state, self.action)

    def split(self, held_out: tuple[str, ...], marks: str | None, spacing: int, pin: StorePin | None) -> None:
        """Sets these episodes aside for validation. That completes what the run reads, which must match any `pin`."""
        # Validation is short, so it keeps to the chains on the stride, which have all five terms.
        stride = math.gcd(self.store.settings.stride, spacing)
        for span in (self.spans[name] for name in held_out if name in self.spans):
            self.validation[span][::stride] = self.training[span][::stride]
            self.training[span] = False
        self.pin = StorePin(
            location=str(self.store.folder),
            shards=self._shards,
            rows=self._digest(),
            teachers={role: need.teacher.name for role, need in self.needs.items()},
            held_out=held_out,
            window=self.window,
            instruction=self._text_key,
            dropped=tuple(episode.name for episode in self.store.manifest.episodes if episode.dropped),
            marks=marks,
        )
        if pin and pin.rows != self.pin.rows:
            raise EvoSceneError(
                f"The states, actions or instructions of {self.store.folder} have changed since this run started. "
                "Restore the store, or start a new run with another --out."
            )

    def actions(self, rows: Int[np.ndarray, "*batch"]) -> Float[np.ndarray, "*batch horizon action"]:
        return action_chunks(self.action, rows, self.last[rows], self.horizon, self.dimensions)

    def has_loss(self, rows: Int[np.ndarray, "*batch"]) -> Bool[np.ndarray, "*batch horizon action"]:
        return has_loss(rows, self.last[rows], self.horizon, self.dimensions)

    def instruction(self, row: int, draw: float) -> str:
        """One of the row's wordings, picked by a `draw` from [0, 1)."""
        wordings = phrasings(self._texts[self._text_codes[row]])
        return wordings[int(draw * len(wordings))]

    def instructions(self) -> set[str]:
        """Every wording that a chunk can have."""
        codes = np.unique(self._text_codes[self.training | self.validation])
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
        digest = xxhash.xxh3_128()
        texts = np.array([xxhash.xxh3_64_intdigest(text.encode()) for text in self._texts], np.uint64)
        for array in (self.state, self.action, self.training, self.validation, self.last, texts[self._text_codes]):
            digest.update(array.data)
        return digest.hexdigest()


def _open(location: str, config: Config) -> Store:
    cache = Cache(Path(config.cache.folder or default_cache_folder()).expanduser(), config.cache.gigabytes)
    return open_store(location, cache=cache if config.cache.local_stores or "://" in location else None)


def _fitting_window(size: int, shards: int, room: float) -> int | None:
    """The other half of the room is for the shards that come next."""
    return None if size <= room else int(np.clip(room / 2 / (size / shards), 1, WIDEST_DEFAULT_WINDOW))


def _checksums(store: Store, columns: Sequence[str]) -> dict[str, tuple[str, ...]]:
    return {column: tuple(shard.tars[column].sha256[:16] for shard in store.manifest.shards) for column in columns}


def _check_shards(store: Store, pin: StorePin) -> None:
    shards, found = store.manifest.shards, _checksums(store, known_columns(store.folder, store.manifest, pin.shards))
    for column, checksums in pin.shards.items():
        for position, checksum in enumerate(checksums):
            if found[column][position : position + 1] != (checksum,):
                shard = shards[position].path(column) if position < len(shards) else f"shard {position}"
                raise EvoSceneError(
                    f"{shard} of {store.folder} is not the one that this run started on, in {pin.location}. Give the "
                    "same stores in the same order, or start a new run with another --out."
                )


def _begun_instruction(store: Store, pin: StorePin) -> str:
    return pin.instruction or (store.manifest.shards[0].written_with or store.manifest.defaults).instruction
