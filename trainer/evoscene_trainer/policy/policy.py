"""The policy as a robot uses it: it takes raw observations, and gives actions in the robot's units."""

import logging
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from tokenizers import Tokenizer

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.policy.inference import Engine
from evoscene_trainer.policy.inputs import Images, Moment, checked_state, make_inputs
from evoscene_trainer.policy.masks import Presence
from evoscene_trainer.policy.memory import Scene
from evoscene_trainer.policy.spec import PolicySpec
from evoscene_trainer.policy.surprise import Calibration

log = logging.getLogger(__name__)


class Chunk(NamedTuple):
    """The actions for one observation, and what the policy made of the scene."""

    actions: Float[np.ndarray, "spacing action"]  # In the robot's units and order.
    scene_surprise: float | None  # From 0 to 1. None without a carried prior, or without a calibration.
    scene_mismatch: float | None  # Only from a policy that was trained in format 1, and had a prior.
    hidden: Float[torch.Tensor, "1 token width"]  # The prefix, after the final norm.
    present: Presence
    scene: Scene  # The scene now, after the correction.
    next_prior: Scene | None
    state_warning: str | None  # Set when the state is far outside the training data.


def scene_mismatch(prior: Scene, scene: Scene) -> float:
    """Computes the uncalibrated signal of format 1: how far a prior is from its corrected scene.

    It is one minus their cosine, averaged over the slots, so it lies between 0 and 2.
    """
    return 1 - F.cosine_similarity(prior, scene, dim=-1).mean().item()


class Policy:
    """Controls one robot through one episode at a time, and keeps its prior between chunks."""

    def __init__(
        self,
        engine: Engine,
        spec: PolicySpec,
        tokenizer: Tokenizer,
        seed: int = 0,
        *,
        calibration: Calibration | None = None,
        gives_mismatch: bool = False,
    ) -> None:
        self.engine = engine
        self.spec = spec
        self.tokenizer = tokenizer
        self.calibration = calibration
        self.gives_mismatch = gives_mismatch
        self._generator = torch.Generator().manual_seed(seed)
        self._prior: Scene | None = None
        self._is_first_prior = True  # Whether the prior comes from a chunk that had none itself.
        self._has_warned = False

    @property
    def prior(self) -> Scene | None:
        """The scene that the next chunk expects, as [1, slot, width]. It is None after a reset.

        Assign another one, such as a twin's, to see how the policy copes with a wrong memory.
        """
        return self._prior

    @prior.setter
    def prior(self, prior: Scene | None) -> None:
        if prior is None:
            self.reset()
            return
        arch = self.spec.architecture
        if not arch.recurrent:
            raise EvoSceneError("This policy carries no prior. Train one with slots and model.recurrent=true.")
        shape = (1, *arch.scene_size)
        if not isinstance(prior, torch.Tensor) or prior.shape != shape or not prior.isfinite().all():
            raise EvoSceneError(f"A prior is a finite tensor of shape {shape}. Take it from this policy or a twin.")
        self._prior = prior.detach().to(self.engine.device, torch.float32, copy=True)

    def twin(self, seed: int = 0) -> "Policy":
        """Makes a policy for another robot. It shares the network, and has its own prior and noise."""
        return Policy(
            self.engine,
            self.spec,
            self.tokenizer,
            seed,
            calibration=self.calibration,
            gives_mismatch=self.gives_mismatch,
        )

    def reset(self, seed: int | None = None) -> None:
        """Forgets the prior. Call it before each episode.

        A seed makes the episode's noise repeatable.
        """
        self._prior = None
        self._is_first_prior = True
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
        state = checked_state(state, self.spec)
        moment = Moment(images, state, instruction, prior)
        inputs = make_inputs([moment], self.spec, self.tokenizer, self._generator, self.engine.device)
        outputs = self.engine(inputs)
        hidden, scene, clean = outputs

        actions = self.spec.unpack_actions(clean.actions[0].cpu().numpy(), state)
        actions = actions[: arch.spacing]
        if not (np.isfinite(actions).all() and clean.scene.isfinite().all()):
            self.reset()
            raise EvoSceneError(
                "The policy's output is not finite, so no action is given. Stop, and check its weights."
            )

        surprise = None
        if prior is not None and self.calibration is not None:
            expected, observed = self.calibration.features(arch, inputs, outputs)
            surprise = self.calibration.surprise(expected, observed, self._is_first_prior)
        mismatch = None
        if prior is not None and self.gives_mismatch:
            mismatch = scene_mismatch(prior, scene)
        self._prior = self.engine.network.next_prior(clean.scene) if arch.recurrent else None
        self._is_first_prior = prior is None

        warning = self.spec.state_warning(state)
        # Log it once: wrong units would otherwise fill the log, with a line for each chunk.
        if warning and not self._has_warned:
            log.warning("%s", warning)
            self._has_warned = True
        return Chunk(actions, surprise, mismatch, hidden, inputs.present, scene, self._prior, warning)
