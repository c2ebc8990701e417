"""Tries a transfer again through dropped connections, server errors and rate limits.

The Hub's library has retries of its own, but they cover neither S3 nor a rate limit that lasts an hour.
"""

import errno
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar
from dataclasses import dataclass
from threading import Event
from typing import Any, NamedTuple, TypeVar

from evoscene_schemas.errors import EvoSceneError, first_line

T = TypeVar("T")

TRIES = 10  # About four minutes of outage.
FIRST_PAUSE = 0.5  # In seconds, as are the next two.
LONGEST_PAUSE = 60
RATE_LIMIT_PATIENCE = 2 * 3600  # The Hub counts commits by the hour.

_GAVE_UP = "It was tried again, in vain."  # As a note on an error, it stops an outer call from trying too.
_cancel_event: ContextVar[Event | None] = ContextVar("cancelled", default=None)
_DISK_ERRNOS = {
    errno.ENOENT,
    errno.EACCES,
    errno.EPERM,
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EROFS,
    errno.EFBIG,
}
# Xet and Arrow are native code, and tell what went wrong only in the text of a RuntimeError or an OSError.
_STATUS = re.compile(r"HTTP status (?:\w+ error \()?(\d{3})\b")
_ERRNO = re.compile(r"\(os error (\d+)\)")
_XET_CONNECTION = re.compile(r"Request (middleware )?error|error decoding response body|^Timeout: |timed out")
_S3_CODE = re.compile(r"AWS Error ([A-Z_]+)")
_S3_TRANSIENT_CODES = {
    "INTERNAL_FAILURE",
    "NETWORK_CONNECTION",
    "NO_SUCH_UPLOAD",  # The reply to an upload's last request was lost, and Arrow repeated that request.
    "REQUEST_TIMEOUT",
    "SERVICE_UNAVAILABLE",
    "SLOW_DOWN",
    "THROTTLING",
}


def retrying(what: str, action: Callable[[], T], unanswered_tries: int = TRIES) -> T:
    """Calls `action` until it succeeds, with a longer pause after each transient error.

    `what` names the transfer in messages, and `unanswered_tries` is the limit while no server answers at all.
    Calls may nest: their tries do not multiply.
    """
    budget = _RetryBudget(unanswered_tries)
    cancel_event = _cancel_event.get()
    while cancel_event is None or not cancel_event.is_set():
        try:
            return action()
        except EvoSceneError:
            raise
        except Exception as error:
            has_given_up = _GAVE_UP in getattr(error, "__notes__", ())
            if has_given_up or not _is_transient(error):
                raise
            pause = budget.next_pause(error)
            if pause is None:
                error.add_note(_GAVE_UP)
                raise
            print(f"{what}: {pause.cause}; trying again in {pause.seconds:g} s", file=sys.stderr)
            _sleep(pause.seconds, cancel_event)
    raise CancelledError(what)


def cancel_tries_on(event: Event) -> None:
    """Makes this thread stop trying once the event is set.

    A thread that works ahead would otherwise keep its process alive for the length of an outage.
    """
    _cancel_event.set(event)


def disk_errno(error: BaseException) -> int | None:
    """Returns the error's number if its cause is on this machine, as a full disk is."""
    match = _ERRNO.search(str(error))
    number = int(match[1]) if match else getattr(error, "errno", None)
    return number if number in _DISK_ERRNOS else None


class _Pause(NamedTuple):
    cause: str
    seconds: float


@dataclass
class _RetryBudget:
    """Limits the tries of one transfer: rate limits by the time spent waiting, and other errors by their number."""

    unanswered_tries: int
    failures: int = 0
    rate_limits: int = 0
    seconds_rate_limited: float = 0.0

    def next_pause(self, error: Exception) -> _Pause | None:
        """Counts an error, and returns the pause before the next try. None means that it is time to give up."""
        status = _http_status(error)
        if status == 429:
            return self._after_rate_limit(error)
        has_answered = bool(status) or isinstance(error, RuntimeError)  # Xet is reached only through the Hub.
        return self._after_failure(error, TRIES if has_answered else self.unanswered_tries)

    def _after_rate_limit(self, error: Exception) -> _Pause | None:
        if self.seconds_rate_limited >= RATE_LIMIT_PATIENCE:
            return None
        seconds = _requested_pause(error) or _backoff(self.rate_limits)
        self.rate_limits += 1
        self.seconds_rate_limited += seconds
        return _Pause("rate limit", seconds)

    def _after_failure(self, error: Exception, max_tries: int) -> _Pause | None:
        seconds = _backoff(self.failures)
        self.failures += 1
        if self.failures >= max_tries:
            return None
        root_cause = _causes(error)[-1]
        return _Pause(first_line(root_cause), seconds)


def _sleep(seconds: float, cancel_event: Event | None) -> None:
    if cancel_event is None:
        time.sleep(seconds)
    else:
        cancel_event.wait(seconds)


def _backoff(earlier_pauses: int) -> float:
    return min(FIRST_PAUSE * 2 ** min(earlier_pauses, 10), LONGEST_PAUSE)


def _causes(error: BaseException) -> list[BaseException]:
    """Returns the error, then the error that it was raised from, and so on."""
    causes = [error]
    while error.__cause__ is not None:
        error = error.__cause__
        causes.append(error)
    return causes


def _http_response(error: BaseException) -> Any:
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if response is not None:
            return response
    return None


def _http_status(error: BaseException) -> int | None:
    response = _http_response(error)
    if response is not None:
        return response.status_code
    match = _STATUS.search(str(error))
    return int(match[1]) if match else None


def _requested_pause(error: BaseException) -> float | None:
    """Reads the seconds to wait from `Retry-After: 30`, or from the Hub's `RateLimit: "api";r=0;t=30`."""
    headers = getattr(_http_response(error), "headers", {})
    header = headers.get("retry-after") or headers.get("ratelimit", "")
    match = re.search(r"(?:^|t=)(\d+)", header)
    if not match:
        return None
    return max(float(match[1]), FIRST_PAUSE)


def _is_transient(error: BaseException) -> bool:
    """Says whether a later try could succeed."""
    status = _http_status(error)
    if status:
        return status in (408, 429) or status >= 500
    s3_code = _S3_CODE.search(str(error))
    if s3_code:
        return s3_code[1] in _S3_TRANSIENT_CODES

    causes = _causes(error)
    # Classes are told by name, since the Hub's HTTP library is not imported unless the Hub is used.
    class_names: set[str] = set()
    for cause in causes:
        class_names.update(base.__name__ for base in type(cause).__mro__)
    if "OfflineModeIsEnabled" in class_names or disk_errno(error):
        return False
    if "TransportError" in class_names:
        return True
    return any(_is_connection_error(cause) for cause in causes)


def _is_connection_error(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return bool(_XET_CONNECTION.search(str(error)))
    if isinstance(error, FileNotFoundError | PermissionError) or disk_errno(error):
        return False
    return isinstance(error, OSError)
