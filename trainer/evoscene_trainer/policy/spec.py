"""Describes a policy's inputs and outputs, and converts them. Training and serving share this."""

from collections.abc import Collection

import numpy as np
from jaxtyping import Float, UInt8
from pydantic import Field

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.images import Resize, resize_image
from evoscene_schemas.format.record import Record
from evoscene_trainer.policy.architecture import Architecture
from evoscene_trainer.policy.bars import Bars, add_bars, lacks_bars
from evoscene_trainer.policy.normalisation import LIMIT, Layout, Vector, action_origin

# A state gets a warning when it is this many spreads from the centre. The training data may reach
# the limit itself, so a little beyond it is still normal.
FAR = 1.2 * LIMIT
# A dimension that never moved has no spread. It may differ by this share of its value, or of 1.
FAR_FROM_CONSTANT = 0.1


class PolicySpec(Record):
    """All that a trained network needs around it, apart from the tokenizer."""

    architecture: Architecture
    robot: str | None
    views: tuple[str, ...]
    camera_sets: tuple[tuple[str, ...], ...]  # The views that occurred together in training.
    image_size: int  # Of the store's frames. Cameras are resized to this, as they were for training.
    resize: Resize
    layout: Layout
    state: Vector
    action: Vector
    # For each action dimension, the state dimension that is subtracted from it.
    relative_to: tuple[int | None, ...]
    # The frame rate of the training data, and so of the actions. None if not stated, or mixed.
    fps: float | None = None
    # By view, for the views whose stretched training frames had any bars.
    bars: dict[str, Bars] = Field(default_factory=dict)

    def check_views(self, views: Collection[str], remedy: str = "") -> None:
        """Refuses a set of views that never occurred together in training."""
        if any(set(views) == set(cameras) for cameras in self.camera_sets):
            return
        given = ", ".join(views) or "none"
        trained = " or ".join(", ".join(cameras) for cameras in self.camera_sets)
        raise EvoSceneError(f"Got the views {given}. Send those of training: {trained}. {remedy}".rstrip())

    def fit_image(self, view: str, image: UInt8[np.ndarray, "height width 3"]) -> UInt8[np.ndarray, "size size 3"]:
        """Resizes a camera's image as the store did, and adds the bars of training if it has none."""
        frame = resize_image(image, self.image_size, self.resize)
        bars = self.bars.get(view)
        if bars is not None and lacks_bars(frame, bars.narrowest):
            return add_bars(image, self.image_size, bars.narrowest)
        return frame

    def state_warning(self, state: Float[np.ndarray, " state"]) -> str | None:
        """Returns a warning if the state is far outside the training data.

        `pack_state` clips such a state, so the network itself cannot tell.
        """
        centre = np.array(self.state.centre)
        spread = np.array(self.state.spread)
        constant_tolerance = FAR_FROM_CONSTANT * np.maximum(1, np.abs(centre))
        tolerance = np.where(spread > 0, FAR * spread, constant_tolerance)
        excess = np.abs(state - centre) / tolerance
        far_count = np.count_nonzero(excess > 1)
        if far_count == 0:
            return None
        worst = int(excess.argmax())
        return (
            f"The state is far outside the training data in {far_count} of {len(state)} dimensions: "
            f"{self.state.dimensions[worst].name} is {state[worst]:.4g}, "
            f"and was about {centre[worst]:.3g} +/- {spread[worst]:.3g} in training. "
            "Check the state's units, order and signs, and the robot's pose."
        )

    def pack_state(self, state: Float[np.ndarray, "*batch state"]) -> Float[np.ndarray, "*batch state_width"]:
        """Turns the robot's state into the network's normalised vector."""
        packed = self.state.pack(state, self.architecture.backbone.state_width)
        # Clipping leaves training data as it is. It stops a joint that only ever trembled from
        # swamping the rest.
        return packed.clip(-LIMIT, LIMIT)

    def pack_actions(
        self,
        actions: Float[np.ndarray, "*batch horizon action"],
        state: Float[np.ndarray, "*batch state"],
    ) -> Float[np.ndarray, "*batch horizon action_width"]:
        """Turns a chunk of the robot's actions, which starts at `state`, into the network's vectors."""
        relative = actions - action_origin(state, self.relative_to)
        return self.action.pack(relative, self.architecture.backbone.action_width)

    def unpack_actions(
        self,
        packed: Float[np.ndarray, "*batch horizon action_width"],
        state: Float[np.ndarray, "*batch state"],
    ) -> Float[np.ndarray, "*batch horizon action"]:
        """Turns the network's vectors back into the robot's actions. It undoes `pack_actions`."""
        return self.action.unpack(packed) + action_origin(state, self.relative_to)
