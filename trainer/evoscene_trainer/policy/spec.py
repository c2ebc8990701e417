"""All that a trained network needs around it, apart from the tokenizer. Training and serving share it."""

from collections.abc import Collection

import numpy as np
from jaxtyping import Float, UInt8
from pydantic import Field

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.images import Resize, resize_image
from evoscene_schemas.format.record import Record
from evoscene_trainer.policy.architecture import Architecture
from evoscene_trainer.policy.bars import Bars, between_bars, lacks
from evoscene_trainer.policy.normalisation import LIMIT, Layout, Vector, action_origin

FAR = 1.2 * LIMIT  # In spreads. The training data may reach the limit itself, and a little beyond is no news.
FAR_FROM_CONSTANT = 0.1  # A dimension that never moved has no spread. This share of its value, or of 1, stands in.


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
    bars: dict[str, Bars] = Field(default_factory=dict)  # Of the views whose stretched training frames had any.

    def check_views(self, views: Collection[str], remedy: str = "") -> None:
        if set(views) not in map(set, self.camera_sets):
            trained = " or ".join(", ".join(cameras) for cameras in self.camera_sets)
            raise EvoSceneError(
                f"Got the views {', '.join(views) or 'none'}. Send those of training: {trained}. {remedy}".rstrip()
            )

    def fit_image(self, view: str, image: UInt8[np.ndarray, "height width 3"]) -> UInt8[np.ndarray, "size size 3"]:
        """A camera's frame as the store would hold it, with the bars of training if it comes without them."""
        frame = resize_image(image, self.image_size, self.resize)
        if view in self.bars and lacks(frame, self.bars[view].narrowest):
            return between_bars(image, self.image_size, self.bars[view].narrowest)
        return frame

    def state_warning(self, state: Float[np.ndarray, " state"]) -> str | None:
        """Says so if the state is far outside the training data. `pack_state` hides that from the network."""
        centre, spread = np.array(self.state.centre), np.array(self.state.spread)
        reach = np.where(spread > 0, FAR * spread, FAR_FROM_CONSTANT * np.maximum(1, np.abs(centre)))
        excess = np.abs(state - centre) / reach
        if not (count := np.count_nonzero(excess > 1)):
            return None
        worst = int(excess.argmax())
        return (
            f"The state is far outside the training data in {count} of {len(state)} dimensions: "
            f"{self.state.dimensions[worst].name} is {state[worst]:.4g}, and was about {centre[worst]:.3g} +/- "
            f"{spread[worst]:.3g} in training. Check the state's units, order and signs, and the robot's pose."
        )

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
