"""Answers one connection's requests, and decides when its prior is carried.

A prior describes one moment: the one after the last action of the previous reply. The server cannot
see the robot, so somebody has to say that this is that moment, in one of three ways:

    episode_step     the number of actions executed so far: it must have grown by exactly one reply
    reset            LingBot-VLA's clients send one before each episode, and execute whole replies
    --whole-chunks   the user says that clients execute whole replies, and connect anew or reset
                     for each episode

Any other request is refused. A stale prior and a missing one both give plausible actions, so
neither would be noticed.
"""

import logging
import time
from typing import Any

from evoscene_client.wire import pack, unpack
from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.policy.policy import Policy
from evoscene_trainer.policy.spec import PolicySpec
from evoscene_trainer.serving.options import ServerOptions
from evoscene_trainer.serving.padding import Padding
from evoscene_trainer.serving.protocols import Observation, Request, read_count, read_flag, read_observation

log = logging.getLogger(__name__)


def carries_prior(spec: PolicySpec, options: ServerOptions) -> bool:
    """Says whether the server carries priors.

    If it does, every chunk but an episode's first has the prior, or is refused.
    """
    return spec.architecture.recurrent and not options.reset_prior


class Connection:
    """One client's side of the server, without the socket. No other connection may use `policy`."""

    def __init__(self, policy: Policy, options: ServerOptions) -> None:
        self._policy = policy
        self._options = options
        self._padding = Padding(policy.spec)
        self._has_reset = False
        # The step that the prior describes. None before an episode's first chunk.
        self._next_step: int | None = None
        self._previous_instruction: str | None = None
        self._previous_ms: float | None = None

    def answer(self, message: bytes | str) -> bytes:
        """Returns the packed reply to one request, which is a reset or an observation."""
        started = time.perf_counter()
        request = _parse_request(message)
        reply = self._reset(request) if read_flag(request, "reset") else self._infer(request)

        timing = {"infer_ms": _milliseconds_since(started)}
        if "actions" in reply:  # Only openpi's replies have this key.
            reply["policy_timing"] = dict(timing)
        if self._previous_ms is not None:
            timing["prev_total_ms"] = self._previous_ms
        reply["server_timing"] = timing
        packed = pack(reply)
        self._previous_ms = _milliseconds_since(started)
        return packed

    def _reset(self, request: Request) -> dict[str, Any]:
        self._policy.reset(read_count(request, "seed"))
        self._has_reset = True
        self._next_step = None
        return {"action": None}

    def _infer(self, request: Request) -> dict[str, Any]:
        observation = read_observation(request, self._policy.spec, self._options)
        if not carries_prior(self._policy.spec, self._options) or observation.step == 0:
            self._policy.reset()
        elif observation.step is None:
            self._check_request_without_step(observation)
        else:
            self._check_step(observation.step)

        images = observation.images
        if observation.from_openpi and not read_flag(request, "keep_bars"):
            images = {view: self._padding.remove(view, image) for view, image in images.items()}
        chunk = self._policy.infer(images, observation.state, observation.instruction)

        step = observation.step
        if step is None:
            step = self._next_step or 0
        self._next_step = step + len(chunk.actions)
        self._previous_instruction = observation.instruction

        actions_key = "actions" if observation.from_openpi else "action"
        return {
            actions_key: chunk.actions,
            "scene_surprise": chunk.scene_surprise,
            "scene_mismatch": chunk.scene_mismatch,
            "state_warning": chunk.state_warning,
        }

    def _check_step(self, step: int) -> None:
        """Refuses an `episode_step` that is not the one that the prior describes."""
        spacing = self._policy.spec.architecture.spacing
        if self._next_step is None and not self._has_reset:
            raise EvoSceneError(
                f"`episode_step` is {step} on a new connection, which has no prior for that moment. "
                "Count from 0, or send a reset first to go on without the episode's past."
            )
        if self._next_step is not None and step != self._next_step:
            raise EvoSceneError(
                f"`episode_step` is {step}, and the policy's prior describes step {self._next_step}. "
                f"Execute all {spacing} actions of each reply (openpi: action_horizon={spacing}), "
                "reset after leaving one early, or serve with --reset-prior to run without memory."
            )

    def _check_request_without_step(self, observation: Observation) -> None:
        """Refuses the request, unless a reset or --whole-chunks shows that the prior still fits."""
        whole_chunks = self._options.whole_chunks
        # openpi's clients often drop the end of a reply, so their reset says nothing of whole replies.
        executes_whole_replies = whole_chunks or not observation.from_openpi
        if self._has_reset and executes_whole_replies:
            return
        if not whole_chunks:
            spacing = self._policy.spec.architecture.spacing
            raise EvoSceneError(
                "This policy has a memory, and the request does not say where in its episode it is. "
                'Add `"episode_step": actions executed so far` to each request, '
                f"or serve with --whole-chunks if the client executes all {spacing} actions of each reply "
                "and connects anew for each episode, or with --reset-prior to run without memory."
            )
        if self._next_step is None:
            log.warning("A client marks no episodes, so --whole-chunks takes its whole connection for one episode.")
        elif observation.instruction != self._previous_instruction:
            raise EvoSceneError(
                "The instruction has changed, so this may be a new episode, "
                "and the prior would be the last one's. "
                "Connect anew for each episode, or add `episode_step` to each request."
            )


def _milliseconds_since(started: float) -> float:
    return 1000 * (time.perf_counter() - started)


def _parse_request(message: bytes | str) -> Request:
    remedy = "Send one binary msgpack map, with arrays as openpi's `msgpack_numpy` packs them."
    try:
        request = unpack(message) if isinstance(message, bytes) else None
    except (ValueError, TypeError, KeyError, OverflowError, SyntaxError) as error:
        # A SyntaxError comes from NumPy, which parses a dtype as Python.
        raise EvoSceneError(f"The request cannot be read ({error!r:.200}). {remedy}") from None
    if not isinstance(request, dict):
        raise EvoSceneError(f"The request is not a map. {remedy}")
    if request.get("path_to_pi_model") is not None:
        # To ignore it would credit this policy's results to another checkpoint.
        raise EvoSceneError(
            "This server loads no file that a client names. "
            "Leave `path_to_pi_model` nil, and give that policy to `evoscene-policy serve`."
        )
    return request
