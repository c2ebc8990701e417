"""All that a trained network needs around it, apart from the tokenizer. Training and serving share it."""

import numpy as np
from jaxtyping import Float

from evoscene_schemas.images import Resize
from evoscene_schemas.record import Record
from evoscene_trainer.policy.architecture import Architecture
from evoscene_trainer.policy.vectors import LIMIT, Layout, Vector, action_origin


class PolicySpec(Record):
    architecture: Architecture
    robot: str | None
    views: tuple[str, ...]
    camera_sets: tuple[tuple[str, ...], ...]  # The views that occurred together in training.
    image_size: int  # The store's: cameras are resized to this, as they were for training.
    resize: Resize
    layout: Layout
    state: Vector
    action: Vector
    relative_to: tuple[int | None, ...]  # For each action dimension, the state dimension that is subtracted from it.
    fps: float | None = None  # Of the training data, and so of the actions. None if not stated, or mixed.

    def pack_state(self, state: Float[np.ndarray, "*batch state"]) -> Float[np.ndarray, "*batch state_width"]:
        # The limit leaves training data as it is. It stops a joint that only ever trembled from swamping the rest.
        return self.state.pack(state, self.architecture.backbone.state_width).clip(-LIMIT, LIMIT)

    def pack_actions(
        self, actions: Float[np.ndarray, "*batch horizon action"], state: Float[np.ndarray, "*batch state"]
    ) -> Float[np.ndarray, "*batch horizon action_width"]:
        moves = actions - action_origin(state, self.relative_to)
        return self.action.pack(moves, self.architecture.backbone.action_width)

    def unpack_actions(
        self, packed: Float[np.ndarray, "*batch horizon action_width"], state: Float[np.ndarray, "*batch state"]
    ) -> Float[np.ndarray, "*batch horizon action"]:
        return self.action.unpack(packed) + action_origin(state, self.relative_to)
