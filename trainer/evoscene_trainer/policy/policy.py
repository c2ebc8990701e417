"""The policy as a robot uses it: raw observations in, actions in the robot's units out, the prior kept between."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from tokenizers import Tokenizer

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.policy.expert import Flow
from evoscene_trainer.policy.inference import Engine, Inputs
from evoscene_trainer.policy.masks import Presence
from evoscene_trainer.policy.network import Scene
from evoscene_trainer.policy.prompt import encode_prompts
from evoscene_trainer.policy.spec import PolicySpec

log = logging.getLogger(__name__)

Images = Mapping[str, UInt8[np.ndarray, "height width 3"]]  # RGB, by view.


class Chunk(NamedTuple):
    actions: Float[np.ndarray, "spacing action"]  # In the robot's units and order.
    scene_mismatch: float | None  # None when no prior was carried.
    hidden: Float[torch.Tensor, "1 token width"]  # Of the prefix.
    present: Presence
    scene: Scene  # Now, after the correction.
    next_prior: Scene | None
    state_warning: str | None  # Set when the state is far outside the training data.


def scene_mismatch(prior: Scene, scene: Scene) -> float:
    """One less the cosine between what was foreseen and what was then found, as a mean over slots: from 0 to 2."""
    return 1 - F.cosine_similarity(prior, scene, dim=-1).mean().item()


class Policy:
    """One robot's episode at a time."""

    def __init__(self, engine: Engine, spec: PolicySpec, tokenizer: Tokenizer, seed: int = 0) -> None:
        self.engine, self.spec, self.tokenizer = engine, spec, tokenizer
        self._generator = torch.Generator().manual_seed(seed)
        self._prior: Scene | None = None
        self._warned = False

    def twin(self, seed: int = 0) -> "Policy":
        """For another robot: the same network, with a prior and noise of its own."""
        return Policy(self.engine, self.spec, self.tokenizer, seed)

    def reset(self, seed: int | None = None) -> None:
        """Call before each episode. A seed makes the episode's noise repeatable."""
        self._prior = None
        if seed is not None:
            self._generator.manual_seed(seed)

    def act(
        self, images: Images, state: Float[np.ndarray, " state"], instruction: str
    ) -> Float[np.ndarray, "spacing action"]:
        """Execute all the actions before the next call: the prior that is kept describes the moment after the last."""
        return self.infer(images, state, instruction).actions

    def infer(self, images: Images, state: Float[np.ndarray, " state"], instruction: str) -> Chunk:
        """`act`, with what the policy made of the scene."""
        spec, arch, device, prior = self.spec, self.spec.architecture, self.engine.device, self._prior
        state = self._state(state)
        arrays = (
            self._pixels(images),
            np.array([[view in images for view in spec.views]]),
            *encode_prompts(self.tokenizer, [instruction]),
            spec.pack_state(state[None]),
            spec.action.mask(arch.backbone.action_width),
            np.array([prior is None]),
        )
        pixels, has_view, input_ids, token_mask, packed, action_mask, is_chain_start = (
            torch.tensor(a, device=device) for a in arrays
        )
        noise = Flow(*(torch.randn(1, *size, generator=self._generator).to(device) for size in arch.flow_sizes))
        carried = torch.zeros_like(noise.scene[:, 0]) if prior is None else prior
        present = Presence(has_view, token_mask)
        hidden, scene, clean = self.engine(
            Inputs(pixels, input_ids, present, packed, action_mask, is_chain_start, carried, noise)
        )
        actions = spec.unpack_actions(clean.actions[0].cpu().numpy(), state)[: arch.spacing]
        if not (np.isfinite(actions).all() and clean.scene.isfinite().all()):
            self._prior = None
            raise EvoSceneError(
                "The policy's output is not finite, so no action is given. Stop, and check its weights."
            )
        self._prior = self.engine.network.next_prior(clean.scene) if arch.recurrent else None
        mismatch = None if prior is None else scene_mismatch(prior, scene)
        warning = spec.state_warning(state)
        if warning and not self._warned:  # Wrong units would otherwise fill the log, with a line for each chunk.
            log.warning("%s", warning)
            self._warned = True
        return Chunk(actions, mismatch, hidden, present, scene, self._prior, warning)

    def _state(self, given: object) -> Float[np.ndarray, " state"]:
        count = len(self.spec.state.dimensions)
        try:
            state = np.asarray(given).astype(np.float32, casting="same_kind")
        except (TypeError, ValueError):
            state = np.empty(0, np.float32)
        if state.shape != (count,) or not np.isfinite(state).all():
            raise EvoSceneError(f"The state must be {count} finite numbers. Got {given!r:.300}.")
        return state

    def _pixels(self, images: Images) -> UInt8[np.ndarray, "1 view size size 3"]:
        spec = self.spec
        spec.check_views(images)
        pixels = np.zeros((1, len(spec.views), spec.image_size, spec.image_size, 3), np.uint8)
        for view, image in images.items():
            is_array = isinstance(image, np.ndarray)
            if not is_array or image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
                found = f"{image.dtype} {image.shape}" if is_array else f"a {type(image).__name__}"
                raise EvoSceneError(f"{view} is {found}. Send uint8 RGB as [height, width, 3].")
            pixels[0, spec.views.index(view)] = spec.fit_image(view, image)
        return pixels
