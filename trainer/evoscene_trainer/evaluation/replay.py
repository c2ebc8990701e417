"""Which episodes of a store judge a policy, and their chunks in the order that a robot would meet them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, UInt8

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import FRAMES, Episode
from evoscene_schemas.format.members import phrasings
from evoscene_schemas.format.mixing import Description, meaning_conflict, rate_conflict
from evoscene_schemas.reader.store import Store
from evoscene_trainer.data.split import Episodes
from evoscene_trainer.policy.spec import PolicySpec
from evoscene_trainer.runs.record import TrainedOn, name_hash


class Moment(NamedTuple):
    """The start of one recorded chunk."""

    frame: int
    place: int  # In its chain. At 0 no prior is carried.
    images: dict[str, UInt8[np.ndarray, "size size 3"]]
    state: Float[np.ndarray, " state"]
    instruction: str
    actions: Float[np.ndarray, "step action"]  # Up to the horizon, or to the episode's end.


def _seen_by_shard(store: Store, trained: TrainedOn) -> set[str]:
    """For a policy with no marks: the episodes of its shards, less those that the run held out."""
    names = {name_hash(episode.name) for episode in store.episodes}
    shards = {shard.tars[FRAMES].sha256[:16]: shard for shard in store.manifest.shards}
    held_out, shared = set(trained.held_out), [shards[start] for start in trained.shards if start in shards]
    if len(shared) < len(trained.shards) and held_out & names:
        shared = list(shards.values())  # The same episodes, built again into other shards.
    return {piece.episode for s in shared for piece in s.pieces if name_hash(piece.episode) not in held_out}


class ReplayData:
    """A store, read with a policy's own signals and spacing."""

    def __init__(self, store: Store, spec: PolicySpec, instruction: str | None) -> None:
        _check_fit(store, spec)
        index, self._store, self._arch = store.index, store, spec.architecture
        self._views = [view for view in store.views if view in spec.views]
        self._state, self._action = index.signals(spec.state.signals), index.signals(spec.action.signals)
        self._text_codes, self._texts = index.texts(instruction or store.settings.instruction)
        self._starts = index.starts(self._arch.horizon)

    def seen(self, trained_on: Sequence[TrainedOn]) -> set[str]:
        """The episodes that the policy was trained on, whatever their names and shards are now."""
        store = self._store
        episodes = Episodes({e.name: store.index.rows_of(e) for e in store.episodes}, (), self._state, self._action)
        found = (_seen_by_shard(store, own) if own.marks is None else episodes.marked(own.marks) for own in trained_on)
        return set().union(*found)

    def starts(self, episode: Episode) -> Iterator[tuple[int, int]]:
        """Each chunk's frame and its place in its chain. A new chain begins after each unusable stretch."""
        usable, frame, place = self._starts[self._store.index.rows_of(episode)], 0, 0
        while frame < len(usable):
            if usable[frame]:
                yield frame, place
                frame, place = frame + self._arch.spacing, place + 1
            else:
                frame, place = frame + 1, 0

    def moments(self, episode: Episode) -> Iterator[Moment]:
        store, rows, size = self._store, self._store.index.rows_of(episode), self._store.settings.image_size
        for frame, place in self.starts(episode):
            row = rows.start + frame
            pixels = np.empty((len(store.views), size, size, 3), np.uint8)
            store.read_images(row, pixels)
            yield Moment(
                frame=frame,
                place=place,
                images={view: pixels[store.views.index(view)] for view in self._views},
                state=self._state[row],
                instruction=phrasings(self._texts[self._text_codes[row]])[0],
                actions=self._action[row : min(row + self._arch.horizon, rows.stop)],
            )


def _check_fit(store: Store, spec: PolicySpec) -> None:
    robot, settings = store.robot, store.settings
    pairs: dict[str, tuple[object, object]] = {
        "image size and resizing": ((settings.image_size, settings.resize), (spec.image_size, spec.resize)),
        "robot": (robot.name or spec.robot, spec.robot or robot.name),
    }
    vectors = {"state": spec.state, "action": spec.action}
    found = {what: robot.dimensions([key for key in v.signals if key in robot.signals]) for what, v in vectors.items()}
    pairs |= {f"width of the {what}": (len(found[what]), len(v.dimensions)) for what, v in vectors.items()}
    for what, (theirs, ours) in pairs.items():
        if theirs != ours:
            raise EvoSceneError(
                f"{store.folder} and the policy disagree on the {what}: {theirs} against {ours}. Give a store that was "
                "built like the one that the policy was trained on."
            )
    policy = Description("the policy", spec.state.dimensions, spec.action.dimensions)
    conflict = meaning_conflict(
        [policy, Description(str(store.folder), **found)], allowed={"kinds", *store.manifest.flags.mix}
    )
    if spec.fps:
        conflict = conflict or rate_conflict(
            {spec.fps: "the policy"} | dict.fromkeys(store.manifest.rates, str(store.folder))
        )
    if conflict:
        raise EvoSceneError(
            f"{conflict.text}. Give a store that was built like the one that the policy was trained on."
        )
