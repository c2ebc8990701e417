"""Checks raw observations, and turns a batch of them into the network's inputs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, UInt8
from tokenizers import Tokenizer

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.policy.architecture import Architecture
from evoscene_trainer.policy.expert import Flow
from evoscene_trainer.policy.inference import Inputs
from evoscene_trainer.policy.masks import Presence
from evoscene_trainer.policy.memory import Scene
from evoscene_trainer.policy.prompt import encode_prompts
from evoscene_trainer.policy.spec import PolicySpec

Images = Mapping[str, UInt8[np.ndarray, "height width 3"]]  # RGB, by view.


class Moment(NamedTuple):
    """What one robot sees at the start of a chunk, and what it had expected."""

    images: Images
    state: Float[np.ndarray, " state"]
    instruction: str
    prior: Scene | None  # A batch of one. None where a chain starts.


def make_inputs(
    moments: Sequence[Moment], spec: PolicySpec, tokenizer: Tokenizer, generator: torch.Generator, device: torch.device
) -> Inputs:
    """Makes a batch with one sample for each moment. Its noise comes from `generator`."""
    arch = spec.architecture

    def to_device(array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, device=device)

    # Any value will do where a chain starts, since the network then takes its learned prior.
    no_prior = torch.zeros(1, *arch.scene_size, device=device)
    pixels = []
    has_view = []
    priors = []
    for moment in moments:
        pixels.append(_stack_images(moment.images, spec))
        has_view.append([view in moment.images for view in spec.views])
        priors.append(no_prior if moment.prior is None else moment.prior)

    input_ids, token_mask = encode_prompts(tokenizer, [moment.instruction for moment in moments])
    states = np.stack([moment.state for moment in moments])
    is_chain_start = np.array([moment.prior is None for moment in moments])
    return Inputs(
        images=to_device(np.stack(pixels)),
        input_ids=to_device(input_ids),
        present=Presence(to_device(np.array(has_view)), to_device(token_mask)),
        state=to_device(spec.pack_state(states)),
        action_mask=to_device(spec.action.mask(arch.backbone.action_width)),
        is_chain_start=to_device(is_chain_start),
        carried=torch.cat(priors),
        noise=_draw_noise(arch, len(moments), generator, device),
    )


def checked_state(given: object, spec: PolicySpec) -> Float[np.ndarray, " state"]:
    """Returns the robot's state in float32, or refuses it."""
    count = len(spec.state.dimensions)
    try:
        state = np.asarray(given).astype(np.float32, casting="same_kind")
    except (TypeError, ValueError):
        state = np.empty(0, np.float32)
    if state.shape != (count,) or not np.isfinite(state).all():
        raise EvoSceneError(f"The state must be {count} finite numbers. Got {given!r:.300}.")
    return state


def _draw_noise(arch: Architecture, batch: int, generator: torch.Generator, device: torch.device) -> Flow:
    """Draws on the CPU, so that a seed gives the same noise on every device."""
    actions_shape, scene_shape = arch.flow_sizes
    actions = torch.randn(batch, *actions_shape, generator=generator).to(device)
    scene = torch.randn(batch, *scene_shape, generator=generator).to(device)
    return Flow(actions, scene)


def _stack_images(images: Images, spec: PolicySpec) -> UInt8[np.ndarray, "view size size 3"]:
    """Checks and resizes the images. A view that is absent stays black."""
    spec.check_views(images)
    pixels = np.zeros((len(spec.views), spec.image_size, spec.image_size, 3), np.uint8)
    for view, image in images.items():
        _check_image(view, image)
        pixels[spec.views.index(view)] = spec.fit_image(view, image)
    return pixels


def _check_image(view: str, image: object) -> None:
    remedy = "Send uint8 RGB as [height, width, 3]."
    if not isinstance(image, np.ndarray):
        raise EvoSceneError(f"{view} is a {type(image).__name__}. {remedy}")
    if image.dtype != np.uint8 or image.shape[2:] != (3,) or image.size == 0:
        raise EvoSceneError(f"{view} is {image.dtype} {image.shape}. {remedy}")
