"""The policy as a robot uses it: it takes raw observations, and gives actions in the robot's units."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from tokenizers import Tokenizer

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.policy.expert import Flow, Scene
from evoscene_trainer.policy.inference import Engine, Inputs
from evoscene_trainer.policy.masks import Presence
from evoscene_trainer.policy.prompt import encode_prompts
from evoscene_trainer.policy.spec import PolicySpec

log = logging.getLogger(__name__)

Images = Mapping[str, UInt8[np.ndarray, "height width 3"]]  # RGB, by view.


class Chunk(NamedTuple):
    """The actions for one observation, and what the policy made of the scene."""

    actions: Float[np.ndarray, "spacing action"]  # In the robot's units and order.
    scene_mismatch: float | None  # None when no prior was carried.
    hidden: Float[torch.Tensor, "1 token width"]  # The prefix, after the final norm.
    present: Presence
    scene: Scene  # The scene now, after the correction.
    next_prior: Scene | None
    state_warning: str | None  # Set when the state is far outside the training data.


def scene_mismatch(prior: Scene, scene: Scene) -> float:
    """Measures how far a predicted scene is from the one that was then observed.

    It is one minus their cosine, averaged over the slots, so it lies between 0 and 2.
    """
    return 1 - F.cosine_similarity(prior, scene, dim=-1).mean().item()


class Policy:
    """Controls one robot through one episode at a time, and keeps its prior between chunks."""

    def __init__(self, engine: Engine, spec: PolicySpec, tokenizer: Tokenizer, seed: int = 0) -> None:
        self.engine = engine
        self.spec = spec
        self.tokenizer = tokenizer
        self._generator = torch.Generator().manual_seed(seed)
        self._prior: Scene | None = None
        self._has_warned = False

    def twin(self, seed: int = 0) -> "Policy":
        """Makes a policy for another robot. It shares the network, and has its own prior and noise."""
        return Policy(self.engine, self.spec, self.tokenizer, seed)

    def reset(self, seed: int | None = None) -> None:
        """Forgets the prior. Call it before each episode.

        A seed makes the episode's noise repeatable.
        """
        self._prior = None
        if seed is not None:
            self._generator.manual_seed(seed)

    def act(
        self, images: Images, state: Float[np.ndarray, " state"], instruction: str
    ) -> Float[np.ndarray, "spacing action"]:
        """Returns the next chunk of actions.

        Execute all of them before the next call: the prior that is kept describes the moment after
        the last action.
        """
        return self.infer(images, state, instruction).actions

    def infer(self, images: Images, state: Float[np.ndarray, " state"], instruction: str) -> Chunk:
        """Does what `act` does, and also returns what the policy made of the scene."""
        arch = self.spec.architecture
        prior = self._prior
        state = self._checked_state(state)
        inputs = self._make_inputs(images, state, instruction)
        hidden, scene, clean = self.engine(inputs)

        actions = self.spec.unpack_actions(clean.actions[0].cpu().numpy(), state)
        actions = actions[: arch.spacing]
        if not (np.isfinite(actions).all() and clean.scene.isfinite().all()):
            self._prior = None
            raise EvoSceneError(
                "The policy's output is not finite, so no action is given. Stop, and check its weights."
            )

        self._prior = self.engine.network.next_prior(clean.scene) if arch.recurrent else None
        mismatch = None if prior is None else scene_mismatch(prior, scene)
        warning = self.spec.state_warning(state)
        # Log it once: wrong units would otherwise fill the log, with a line for each chunk.
        if warning and not self._has_warned:
            log.warning("%s", warning)
            self._has_warned = True
        return Chunk(actions, mismatch, hidden, inputs.present, scene, self._prior, warning)

    def _make_inputs(self, images: Images, state: Float[np.ndarray, " state"], instruction: str) -> Inputs:
        """Turns one observation into a batch of one, on the engine's device."""
        spec = self.spec
        pixels = self._to_device(self._stack_images(images))
        has_view = self._to_device(np.array([[view in images for view in spec.views]]))
        input_ids, token_mask = map(self._to_device, encode_prompts(self.tokenizer, [instruction]))
        packed_state = self._to_device(spec.pack_state(state[None]))
        action_mask = self._to_device(spec.action.mask(spec.architecture.backbone.action_width))
        is_chain_start = self._to_device(np.array([self._prior is None]))

        noise = self._draw_noise()
        carried = self._prior
        if carried is None:  # Any value will do, since the network then takes its learned prior.
            carried = noise.scene.new_zeros(1, *spec.architecture.scene_size)
        present = Presence(has_view, token_mask)
        return Inputs(pixels, input_ids, present, packed_state, action_mask, is_chain_start, carried, noise)

    def _to_device(self, array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, device=self.engine.device)

    def _draw_noise(self) -> Flow:
        """Draws on the CPU, so that a seed gives the same noise on every device."""
        actions_shape, scene_shape = self.spec.architecture.flow_sizes
        actions = torch.randn(1, *actions_shape, generator=self._generator).to(self.engine.device)
        scene = torch.randn(1, *scene_shape, generator=self._generator).to(self.engine.device)
        return Flow(actions, scene)

    def _checked_state(self, given: object) -> Float[np.ndarray, " state"]:
        count = len(self.spec.state.dimensions)
        try:
            state = np.asarray(given).astype(np.float32, casting="same_kind")
        except (TypeError, ValueError):
            state = np.empty(0, np.float32)
        if state.shape != (count,) or not np.isfinite(state).all():
            raise EvoSceneError(f"The state must be {count} finite numbers. Got {given!r:.300}.")
        return state

    def _stack_images(self, images: Images) -> UInt8[np.ndarray, "1 view size size 3"]:
        """Checks and resizes the images. A view that is absent stays black."""
        spec = self.spec
        spec.check_views(images)
        pixels = np.zeros((1, len(spec.views), spec.image_size, spec.image_size, 3), np.uint8)
        for view, image in images.items():
            _check_image(view, image)
            pixels[0, spec.views.index(view)] = spec.fit_image(view, image)
        return pixels


def _check_image(view: str, image: object) -> None:
    remedy = "Send uint8 RGB as [height, width, 3]."
    if not isinstance(image, np.ndarray):
        raise EvoSceneError(f"{view} is a {type(image).__name__}. {remedy}")
    if image.dtype != np.uint8 or image.shape[2:] != (3,) or image.size == 0:
        raise EvoSceneError(f"{view} is {image.dtype} {image.shape}. {remedy}")
