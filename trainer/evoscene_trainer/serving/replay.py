"""Which episodes of a store judge a policy, and their chunks in the order that a robot would meet them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, UInt8

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.manifest import FRAMES, Episode
from evoscene_schemas.mixing import Description, meaning_conflict, rate_conflict
from evoscene_schemas.rows import phrasings
from evoscene_schemas.store import Store
from evoscene_trainer.policy.spec import PolicySpec
from evoscene_trainer.serving.format import TrainedOn, name_hash


class Moment(NamedTuple):
    """The start of one recorded chunk."""

    frame: int
    place: int  # In its chain. At 0 no prior is carried.
    images: dict[str, UInt8[np.ndarray, "size size 3"]]
    state: Float[np.ndarray, " state"]
    instruction: str
    actions: Float[np.ndarray, "step action"]  # Up to the horizon, or to the episode's end.


def unseen_episodes(store: Store, trained_on: Sequence[TrainedOn]) -> list[Episode]:
    """Leaves out an episode if a shard of it was trained on, unless the run held it out."""
    names = {name_hash(episode.name) for episode in store.episodes}
    shards = {shard.tars[FRAMES].sha256[:16]: shard for shard in store.manifest.shards}
    seen: set[str] = set()
    for trained in trained_on:
        held_out, shared = set(trained.held_out), [shards[start] for start in trained.shards if start in shards]
        if len(shared) < len(trained.shards) and held_out & names:
            shared = list(shards.values())  # The same episodes, built again into other shards.
        seen |= {piece.episode for s in shared for piece in s.pieces if name_hash(piece.episode) not in held_out}
    return [episode for episode in store.episodes if episode.name not in seen]


class Recording:
    """A store, read with a policy's own signals and spacing."""

    def __init__(self, store: Store, spec: PolicySpec, instruction: str | None) -> None:
        _check_fit(store, spec)
        index, self._store, self._shape = store.index, store, spec.architecture
        self._views = [view for view in store.views if view in spec.views]
        self._state, self._action = index.signals(spec.state.signals), index.signals(spec.action.signals)
        self._text_codes, self._texts = index.texts(instruction or store.settings.instruction)
        self._starts = index.starts(self._shape.horizon)

    def moments(self, episode: Episode) -> Iterator[Moment]:
        """A chain begins at the first usable frame, and a new one after each unusable stretch."""
        store, rows = self._store, self._store.index.rows_of(episode)
        row, place, size = rows.start, 0, store.settings.image_size
        while row < rows.stop:
            if not self._starts[row]:
                row, place = row + 1, 0
                continue
            pixels = np.empty((len(store.views), size, size, 3), np.uint8)
            store.read_images(row, pixels)
            yield Moment(
                frame=row - rows.start,
                place=place,
                images={view: pixels[store.views.index(view)] for view in self._views},
                state=self._state[row],
                instruction=phrasings(self._texts[self._text_codes[row]])[0],
                actions=self._action[row : min(row + self._shape.horizon, rows.stop)],
            )
            row, place = row + self._shape.spacing, place + 1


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
