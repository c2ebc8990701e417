"""One connection's requests and replies, and the rule for when its prior is carried.

A prior describes one moment: the one after the last action of the reply before. The server cannot see the robot, so
somebody has to say that this is that moment, in one of three ways:

    episode_step     the number of actions executed so far: it must have grown by exactly one reply
    reset            LingBot-VLA's clients send one before each episode, and execute whole replies
    --whole-chunks   the user says that clients execute whole replies, and connect anew or reset for each episode

Any other request is refused. A stale prior and a missing one both give plausible actions, so neither would be noticed.
"""

import logging
import time
from typing import Any

from evoscene_client.wire import pack, unpack
from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.policy.policy import Policy
from evoscene_trainer.policy.spec import PolicySpec
from evoscene_trainer.serving.options import Options
from evoscene_trainer.serving.padding import Padding
from evoscene_trainer.serving.protocols import Observation, flag, read_observation, whole_number

log = logging.getLogger(__name__)


def carries_prior(spec: PolicySpec, options: Options) -> bool:
    """If so, every chunk but an episode's first has the prior, or is refused."""
    return spec.architecture.recurrent and not options.reset_prior


class Connection:
    def __init__(self, policy: Policy, options: Options) -> None:
        """`policy` is this connection's own."""
        self._policy, self._options = policy, options
        self._padding = Padding(policy.spec)
        self._has_reset = False
        self._next_step: int | None = None  # The moment that the prior describes. None before an episode's first chunk.
        self._instruction: str | None = None  # Of the chunk before.
        self._previous_ms: float | None = None

    def answer(self, message: bytes | str) -> bytes:
        started = time.perf_counter()
        request = _parse(message)
        reply = self._reset(request) if flag(request, "reset") else self._infer(request)
        timing = {"infer_ms": 1000 * (time.perf_counter() - started)}
        if "actions" in reply:
            reply["policy_timing"] = dict(timing)
        if self._previous_ms is not None:
            timing["prev_total_ms"] = self._previous_ms
        packed = pack(reply | {"server_timing": timing})
        self._previous_ms = 1000 * (time.perf_counter() - started)
        return packed

    def _reset(self, request: dict[Any, Any]) -> dict[str, Any]:
        self._policy.reset(whole_number(request, "seed"))
        self._has_reset, self._next_step = True, None
        return {"action": None}

    def _infer(self, request: dict[Any, Any]) -> dict[str, Any]:
        seen = read_observation(request, self._policy.spec, self._options)
        if not carries_prior(self._policy.spec, self._options) or seen.step == 0:
            self._policy.reset()
        elif seen.step is None:
            self._check_uncounted(seen)
        else:
            self._check_step(seen.step)
        images = seen.images
        if seen.from_openpi and not flag(request, "keep_bars"):
            images = {view: self._padding.remove(view, image) for view, image in images.items()}
        chunk = self._policy.infer(images, seen.state, seen.instruction)
        now = (self._next_step or 0) if seen.step is None else seen.step
        self._next_step, self._instruction = now + len(chunk.actions), seen.instruction
        return {
            "actions" if seen.from_openpi else "action": chunk.actions,
            "scene_mismatch": chunk.scene_mismatch,
            "state_warning": chunk.state_warning,
        }

    def _check_step(self, step: int) -> None:
        spacing = self._policy.spec.architecture.spacing
        if self._next_step is None and not self._has_reset:
            raise EvoSceneError(
                f"`episode_step` is {step} on a new connection, which has no prior for that moment. Count from 0, or "
                "send a reset first to go on without the episode's past."
            )
        if self._next_step not in (None, step):
            raise EvoSceneError(
                f"`episode_step` is {step}, and the policy's prior describes step {self._next_step}. Execute all "
                f"{spacing} actions of each reply (openpi: action_horizon={spacing}), reset after leaving one early, "
                "or serve with --reset-prior to run without memory."
            )

    def _check_uncounted(self, seen: Observation) -> None:
        # openpi's clients often drop the end of a reply, so a reset from one says nothing of whole replies.
        if self._has_reset and (self._options.whole_chunks or not seen.from_openpi):
            return
        if not self._options.whole_chunks:
            raise EvoSceneError(
                "This policy has a memory, and the request does not say where in its episode it is. Add "
                '`"episode_step": actions executed so far` to each request, or serve with --whole-chunks if the '
                f"client executes all {self._policy.spec.architecture.spacing} actions of each reply and connects "
                "anew for each episode, or with --reset-prior to run without memory."
            )
        if self._next_step is None:
            log.warning("A client marks no episodes, so --whole-chunks takes its whole connection for one episode.")
        elif seen.instruction != self._instruction:
            raise EvoSceneError(
                "The instruction has changed, so this may be a new episode, and the prior would be the last one's. "
                "Connect anew for each episode, or add `episode_step` to each request."
            )


def _parse(message: bytes | str) -> dict[Any, Any]:
    remedy = "Send one binary msgpack map, with arrays as openpi's `msgpack_numpy` packs them."
    try:
        request = unpack(message) if isinstance(message, bytes) else None
    except (ValueError, TypeError, KeyError, OverflowError, SyntaxError) as error:  # NumPy parses a dtype as Python.
        raise EvoSceneError(f"The request cannot be read ({error!r:.200}). {remedy}") from None
    if not isinstance(request, dict):
        raise EvoSceneError(f"The request is not a map. {remedy}")
    if request.get("path_to_pi_model") is not None:
        # To ignore it would credit this policy's results to another checkpoint.
        raise EvoSceneError(
            "This server loads no file that a client names. Leave `path_to_pi_model` nil, and give that policy to "
            "`evoscene-policy serve`."
        )
    return request
