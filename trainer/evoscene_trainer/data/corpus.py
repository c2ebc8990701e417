"""A run's stores, checked against each other and split into training and held-out episodes. No pixel is read here."""

import heapq
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import FRAMES
from evoscene_schemas.format.mixing import Extents
from evoscene_schemas.format.robot import Dimension
from evoscene_schemas.format.teacher import Role
from evoscene_schemas.reader.store import Store, open_store
from evoscene_schemas.storage.cache import Cache, default_cache_folder
from evoscene_trainer.config.schema import Config, DataConfig
from evoscene_trainer.data import compatibility
from evoscene_trainer.data.compatibility import SignalChoice
from evoscene_trainer.data.sampler import Starts
from evoscene_trainer.data.split import hold_out
from evoscene_trainer.data.store_data import ReadPlan, StoreData, TargetSpec, check_shards
from evoscene_trainer.runs.record import RunRecord

LONGEST_WORDINGS = 5_000


class Corpus:
    """All the data of a run. A `run` that has begun sees its stores as they were then, whatever has changed since."""

    def __init__(self, locations: Sequence[str], config: Config, run: RunRecord | None = None) -> None:
        stores = _open_stores(locations, config)
        self.notes: list[str] = []
        if run:
            stores = self._as_begun(stores, run)
            self.robot = run.policy.robot
            self.fps = run.policy.fps
            self.state = SignalChoice(run.policy.state.signals, run.policy.state.dimensions)
            self.action = SignalChoice(run.policy.action.signals, run.policy.action.dimensions)
        else:
            self.robot = compatibility.choose_robot(stores)
            self.fps = compatibility.choose_rate(stores)
            self.state = compatibility.choose_signals(stores, "state", config.data.state)
            self.action = compatibility.choose_signals(stores, "action", config.data.action)
        self.views = compatibility.choose_views(stores)
        self.image_size, self.resize = compatibility.choose_image_size(stores)
        self.timing = compatibility.choose_timing(stores, config)
        self.targets = self._choose_targets(stores, config, run)
        self.cached_stores = sum(store.cache is not None for store in stores)

        plan = ReadPlan(self.views, self.state, self.action, self.timing, self.targets, self.cached_stores)
        pins = run.stores if run else [None] * len(stores)
        self.sources = [StoreData(store, plan, config.data, pin) for store, pin in zip(stores, pins, strict=True)]
        if run:
            for source, pin in zip(self.sources, run.stores, strict=True):
                source.split(pin.held_out, pin.marks)
                source.check_unchanged(pin)
        else:
            self._split_anew(stores, config.data)

    def starts(self, held_out: bool) -> list[Starts]:
        """Returns, for each store, the rows at which its training or held-out chunks start."""
        return [source.starts(held_out) for source in self.sources]

    def longest_instructions(self) -> list[str]:
        """Returns the wordings with the most bytes. To tokenise millions would take minutes."""
        wordings = chain.from_iterable(source.instructions() for source in self.sources)
        return heapq.nlargest(LONGEST_WORDINGS, wordings, key=lambda wording: len(wording.encode()))

    def chunks(self, held_out: bool) -> int:
        """Counts the training or the held-out chunks."""
        return sum(int(np.count_nonzero(starts.usable)) for starts in self.starts(held_out))

    def _choose_targets(self, stores: Sequence[Store], config: Config, run: RunRecord | None) -> dict[Role, TargetSpec]:
        targets: dict[Role, TargetSpec] = {}
        if not config.model.slots:
            return targets
        # A column that was added to a store since the start must not change who teaches.
        chosen = run.stores[0].teachers if run else {"3d": config.data.teacher_3d, "depth": config.data.teacher_depth}
        if config.loss.rep or config.loss.pred:
            key_frames = self.timing.key_frames if config.loss.pred else ()
            targets["3d"] = TargetSpec(compatibility.choose_teacher(stores, "3d", chosen["3d"]), key_frames)
        if config.loss.geo:
            targets["depth"] = TargetSpec(compatibility.choose_teacher(stores, "depth", chosen["depth"]), ())
        return targets

    def _split_anew(self, stores: Sequence[Store], data: DataConfig) -> None:
        extents = []
        for source in self.sources:
            extents.append(Extents.of(str(source.store.folder), source.spans, source.state, source.action))
        compatibility.check_mixing(stores, extents, self.state, self.action, data.mix)
        all_episodes = [source.episodes(data.source_splits) for source in self.sources]
        all_held_out = hold_out(all_episodes, data.held_out)
        for source, episodes, held_out in zip(self.sources, all_episodes, all_held_out, strict=True):
            source.split(held_out, episodes.marks(set(held_out)))

    def _as_begun(self, stores: Sequence[Store], run: RunRecord) -> list[Store]:
        """Hides the shards that each store has gained, and the episodes that it has dropped, since the run began."""
        if len(run.stores) != len(stores):
            locations = ", ".join(pin.location for pin in run.stores)
            raise EvoSceneError(f"This run was started on {locations}. Give the same stores, or another --out.")
        begun_stores = []
        for store, pin in zip(stores, run.stores, strict=True):
            check_shards(store, pin)
            manifest = store.manifest.first_shards(len(pin.shards[FRAMES]))
            episodes = tuple(episode.replace(dropped=episode.name in pin.dropped) for episode in manifest.episodes)
            begun = Store(store.folder, manifest.replace(episodes=episodes), None, store.cache)
            begun_stores.append(begun)
            added = store.index.rows - begun.index.rows
            if added:
                self.notes.append(
                    f"{store.folder} has gained {added:,} frames since this run began. They are not used."
                )
            if episodes != manifest.episodes or _kinds_were_corrected(store, run):
                self.notes.append(
                    f"{store.folder} has been corrected since this run began. Only a new run follows that."
                )
        return begun_stores


def _open_stores(locations: Sequence[str], config: Config) -> list[Store]:
    cache_folder = Path(config.cache.folder or default_cache_folder()).expanduser()
    stores = []
    for location in locations:
        is_cached = config.cache.local_stores or "://" in location
        stores.append(open_store(location, cache=Cache(cache_folder, config.cache.gigabytes) if is_cached else None))
    if len({store.folder.root for store in stores}) < len(stores):
        raise EvoSceneError("A store is given twice. Give it once, and set its share with --set data.weights=A,B.")
    weights = config.data.weights
    if weights and len(weights) != len(stores):
        raise EvoSceneError(f"data.weights has {len(weights)} values. Give one per store: {len(stores)}.")
    return stores


def _kinds_were_corrected(store: Store, run: RunRecord) -> bool:
    action = run.policy.action
    current: list[Dimension] = []
    for key in action.signals:
        current += store.robot.signals.get(key, ())
    pairs = zip(current, action.dimensions, strict=False)
    return any(now.kind not in ("unknown", then.kind) for now, then in pairs)
