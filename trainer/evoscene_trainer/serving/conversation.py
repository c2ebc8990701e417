"""One connection's requests and replies, and the rule for when its prior is carried.

A prior describes one moment: the one after the last action of the reply before. It is carried only when the client
has said, in one of two ways, that this is that moment. Otherwise the chunk starts fresh, as an episode's first does.

    episode_step   the number of actions executed so far: it must have grown by exactly one reply
    reset          LingBot-VLA's clients send one before each episode, and execute whole replies
"""

import logging
import time
from typing import Any

from evoscene_client.wire import pack, unpack
from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.policy.agent import Policy
from evoscene_trainer.serving.dialects import Observation, read_observation, whole_number

log = logging.getLogger(__name__)


class Conversation:
    def __init__(self, policy: Policy, default_instruction: str | None) -> None:
        """`policy` is this connection's own."""
        self._policy, self._default_instruction = policy, default_instruction
        self._has_reset = False
        self._next_step = 0  # The moment that the prior describes.
        self._warned = False
        self._previous_ms: float | None = None

    def answer(self, message: bytes | str) -> bytes:
        started = time.perf_counter()
        request = _parse(message)
        reply = self._reset(request) if _is_reset(request) else self._infer(request)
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
        self._has_reset, self._next_step = True, 0
        return {"action": None}

    def _infer(self, request: dict[Any, Any]) -> dict[str, Any]:
        seen = read_observation(request, self._policy.spec, self._default_instruction)
        if doubt := self._doubt(seen):
            self._policy.reset()
            if self._policy.spec.architecture.recurrent and not self._warned:
                log.warning("A client gets no carried prior, so the policy runs without memory: %s.", doubt)
                self._warned = True
        elif seen.step == 0:
            self._policy.reset()
        chunk = self._policy.infer(seen.images, seen.state, seen.instruction)
        self._next_step = (self._next_step if seen.step is None else seen.step) + len(chunk.actions)
        return {"actions" if seen.from_openpi else "action": chunk.actions, "scene_mismatch": chunk.scene_mismatch}

    def _doubt(self, seen: Observation) -> str | None:
        """Why the prior may not describe this moment."""
        if seen.step is None:
            return "it sends no `episode_step`" if seen.from_openpi or not self._has_reset else None
        if seen.step not in (0, self._next_step):
            return f"its `episode_step` is {seen.step}, and the last reply ended at {self._next_step}"
        return None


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


def _is_reset(request: dict[Any, Any]) -> bool:
    flag = request.get("reset")
    if not isinstance(flag, int | None):
        raise EvoSceneError("`reset` is neither true nor false. Send a boolean.")
    return bool(flag)
