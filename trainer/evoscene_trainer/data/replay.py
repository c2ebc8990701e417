"""Reads a store's episodes chunk by chunk, in the order that a robot would meet them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, UInt8

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import FRAMES, Episode
from evoscene_schemas.format.members import phrasings
from evoscene_schemas.format.mixing import Description, meaning_conflict, rate_conflict
from evoscene_schemas.format.robot import Dimension
from evoscene_schemas.reader.store import Store
from evoscene_trainer.data.split import marked_episodes
from evoscene_trainer.policy.normalisation import Vector
from evoscene_trainer.policy.spec import PolicySpec
from evoscene_trainer.runs.record import TrainedOn, name_hash

REMEDY = "Give a store that was built like the one that the policy was trained on."
SHARD_HASH_LENGTH = 16  # A run records this many characters of each shard's checksum.


class ChunkStart(NamedTuple):
    """Where in an episode a chunk starts."""

    frame: int
    place_in_chain: int  # At 0 no prior is carried.


class RecordedChunk(NamedTuple):
    """The observation at the start of a chunk, and the actions that were recorded from there."""

    frame: int
    place_in_chain: int  # At 0 no prior is carried.
    images: dict[str, UInt8[np.ndarray, "size size 3"]]
    state: Float[np.ndarray, " state"]
    instruction: str
    actions: Float[np.ndarray, "step action"]  # Up to the horizon, or to the episode's end.


class ReplayData:
    """A store, read with a policy's own signals and spacing."""

    def __init__(self, store: Store, spec: PolicySpec, instruction: str | None) -> None:
        _check_store_fits(store, spec)
        index = store.index
        self._store = store
        self._arch = spec.architecture
        self._views = [view for view in store.views if view in spec.views]
        self._states = index.signals(spec.state.signals)
        self._actions = index.signals(spec.action.signals)
        self._text_codes, self._texts = index.texts(instruction or store.settings.instruction)
        self._can_start = index.starts(self._arch.horizon)
        index.members(FRAMES)  # Read now, and not by several threads at once.

    def trained_episodes(self, trained_on: Sequence[TrainedOn]) -> set[str]:
        """Names the episodes that the policy was trained on, whatever their names and shards were then."""
        store = self._store
        names: set[str] = set()
        for trained in trained_on:
            if trained.marks is None:
                names.update(_trained_episodes_by_shard(store, trained))
            else:
                names.update(marked_episodes(store, trained))
        return names

    def starts(self, episode: Episode, first_frame: int = 0) -> Iterator[ChunkStart]:
        """Yields where each chunk starts. A new chain begins after each unusable stretch."""
        can_start = self._can_start[self._store.index.rows_of(episode)]
        frame = first_frame
        place_in_chain = 0
        while frame < len(can_start):
            if can_start[frame]:
                yield ChunkStart(frame, place_in_chain)
                frame += self._arch.spacing
                place_in_chain += 1
            else:
                frame += 1
                place_in_chain = 0

    def has_chunks(self, episode: Episode) -> bool:
        """Says whether a chunk can start anywhere in the episode. It reads no image."""
        return bool(self._can_start[self._store.index.rows_of(episode)].any())

    def chunks(self, episode: Episode) -> Iterator[RecordedChunk]:
        """Yields the episode's chunks in order, with their images decoded."""
        for start in self.starts(episode):
            yield self.chunk(episode, start)

    def chunk(self, episode: Episode, start: ChunkStart) -> RecordedChunk:
        """Reads one chunk. Several threads may do so at once."""
        rows = self._store.index.rows_of(episode)
        row = rows.start + start.frame
        end_row = min(row + self._arch.horizon, rows.stop)
        text = self._texts[self._text_codes[row]]
        return RecordedChunk(
            frame=start.frame,
            place_in_chain=start.place_in_chain,
            images=self._read_images(row),
            state=self._states[row],
            instruction=phrasings(text)[0],
            actions=self._actions[row:end_row],
        )

    def _read_images(self, row: int) -> dict[str, UInt8[np.ndarray, "size size 3"]]:
        store = self._store
        size = store.settings.image_size
        pixels = np.empty((len(store.views), size, size, 3), np.uint8)
        store.read_images(row, pixels)
        return {view: pixels[store.views.index(view)] for view in self._views}


def _trained_episodes_by_shard(store: Store, trained: TrainedOn) -> set[str]:
    """Names the episodes in a run's shards, less those that it held out.

    This is for a policy of format 1, which has no marks to know its episodes by their content.
    """
    shards_by_hash = {}
    for shard in store.manifest.shards:
        shards_by_hash[shard.tars[FRAMES].sha256[:SHARD_HASH_LENGTH]] = shard
    shards = [shards_by_hash[digest] for digest in trained.shards if digest in shards_by_hash]

    held_out = set(trained.held_out)
    has_held_out_episodes = any(name_hash(episode.name) in held_out for episode in store.episodes)
    if len(shards) < len(trained.shards) and has_held_out_episodes:
        shards = list(shards_by_hash.values())  # The same episodes, built again into other shards.

    names = set()
    for shard in shards:
        for piece in shard.pieces:
            if name_hash(piece.episode) not in held_out:
                names.add(piece.episode)
    return names


def _check_store_fits(store: Store, spec: PolicySpec) -> None:
    """Refuses a store whose images, robot, dimensions or frame rate are not those of the policy."""
    settings = store.settings
    state = _dimensions_in_store(store, spec.state)
    action = _dimensions_in_store(store, spec.action)

    _check_equal(
        store,
        "image size and resizing",
        in_store=(settings.image_size, settings.resize),
        in_policy=(spec.image_size, spec.resize),
    )
    if store.robot.name and spec.robot:  # A robot with no name may be any robot.
        _check_equal(store, "robot", store.robot.name, spec.robot)
    _check_equal(store, "width of the state", len(state), len(spec.state.dimensions))
    _check_equal(store, "width of the action", len(action), len(spec.action.dimensions))

    descriptions = [
        Description("the policy", spec.state.dimensions, spec.action.dimensions),
        Description(str(store.folder), state, action),
    ]
    conflict = meaning_conflict(descriptions, allowed={"kinds", *store.manifest.flags.mix})
    if not conflict and spec.fps:
        store_rates = dict.fromkeys(store.manifest.rates, str(store.folder))
        conflict = rate_conflict({spec.fps: "the policy"} | store_rates)
    if conflict:
        raise EvoSceneError(f"{conflict.text}. {REMEDY}")


def _dimensions_in_store(store: Store, vector: Vector) -> Sequence[Dimension]:
    signals = [signal for signal in vector.signals if signal in store.robot.signals]
    return store.robot.dimensions(signals)


def _check_equal(store: Store, what: str, in_store: object, in_policy: object) -> None:
    if in_store != in_policy:
        raise EvoSceneError(
            f"{store.folder} and the policy disagree on the {what}: {in_store} against {in_policy}. {REMEDY}"
        )
