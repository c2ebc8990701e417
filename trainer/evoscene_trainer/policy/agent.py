"""The policy as a robot uses it: raw observations in, actions in the robot's units out, the prior kept between."""

from collections.abc import Mapping

import numpy as np
import torch
from jaxtyping import Float, UInt8
from tokenizers import Tokenizer

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.images import resize_image
from evoscene_trainer.policy.expert import Flow
from evoscene_trainer.policy.masks import Presence
from evoscene_trainer.policy.network import PolicyNetwork, Scene
from evoscene_trainer.policy.prompt import encode_prompts
from evoscene_trainer.policy.spec import PolicySpec


class Policy:
    """One robot's episode at a time. Several policies can share one network."""

    def __init__(self, network: PolicyNetwork, spec: PolicySpec, tokenizer: Tokenizer, seed: int = 0) -> None:
        self.network, self.spec, self.tokenizer = network, spec, tokenizer
        self._generator = torch.Generator().manual_seed(seed)
        self._prior: Scene | None = None

    def reset(self) -> None:
        """Call before each episode."""
        self._prior = None

    @torch.no_grad()
    def act(
        self,
        images: Mapping[str, UInt8[np.ndarray, "height width 3"]],
        state: Float[np.ndarray, " state"],
        instruction: str,
    ) -> Float[np.ndarray, "spacing action"]:
        """Execute all the actions before the next call: the prior that is kept describes the moment after the last."""
        spec, network, shape = self.spec, self.network, self.network.shape
        state = np.asarray(state, np.float32)
        if state.shape != (len(spec.state.dimensions),) or not np.isfinite(state).all():
            raise EvoSceneError(f"The state must be {len(spec.state.dimensions)} finite numbers. Got {state}.")
        arrays = (
            self._pixels(images),
            np.array([[view in images for view in spec.views]]),
            *encode_prompts(self.tokenizer, [instruction]),
            spec.pack_state(state[None]),
            spec.action.used(shape.backbone.action_width),
            np.array([self._prior is None]),
        )
        device = network.norm.weight.device
        pixels, has_view, words, has_word, packed, used, fresh = (torch.tensor(a, device=device) for a in arrays)
        noise = Flow(*(torch.randn(1, *size, generator=self._generator).to(device) for size in shape.flow_sizes))
        prefix = network.observe(pixels.movedim(-1, 2), words, Presence(has_view, has_word))
        carried = torch.zeros_like(noise.scene[:, 0]) if self._prior is None else self._prior
        _, context = network.correct(prefix, carried, fresh)
        clean = network.sample(context, packed, noise, used)
        self._prior = network.next_prior(clean.scene) if shape.recurrent else None
        return spec.unpack_actions(clean.actions[0].cpu().numpy(), state)[: shape.spacing]

    def _pixels(
        self, images: Mapping[str, UInt8[np.ndarray, "height width 3"]]
    ) -> UInt8[np.ndarray, "1 view size size 3"]:
        spec = self.spec
        if set(images) not in map(set, spec.camera_sets):
            trained = " or ".join(", ".join(views) for views in spec.camera_sets)
            raise EvoSceneError(f"Got the views {', '.join(images) or 'none'}. Send those of training: {trained}.")
        pixels = np.zeros((1, len(spec.views), spec.image_size, spec.image_size, 3), np.uint8)
        for view, image in images.items():
            if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3:
                raise EvoSceneError(f"{view} is {image.dtype} {image.shape}. Send uint8 RGB as [height, width, 3].")
            pixels[0, spec.views.index(view)] = resize_image(image, spec.image_size, spec.resize)
        return pixels
