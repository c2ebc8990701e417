"""Tries a transfer again through dropped connections, server errors and rate limits."""

import errno
import re
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextvars import ContextVar
from threading import Event
from typing import Any, TypeVar

from evoscene_schemas.errors import EvoSceneError, first_line

T = TypeVar("T")

TRIES = 10  # About four minutes of outage.
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 60
RATE_LIMIT_PATIENCE = 2 * 3600  # The Hub counts commits by the hour.
_HOPELESS = {errno.ENOENT, errno.EACCES, errno.EPERM, errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG}
_cancelled: ContextVar[Event | None] = ContextVar("cancelled", default=None)
_GAVE_UP = "It was tried again, in vain."
# Xet and Arrow are native code, and tell what went wrong only in the text of a RuntimeError or an OSError.
_STATUS = re.compile(r"HTTP status (?:\w+ error \()?(\d{3})\b")
_ERRNO = re.compile(r"\(os error (\d+)\)")
_XET_CONNECTION = re.compile(r"Request (middleware )?error|error decoding response body|^Timeout: |timed out")
_S3_CODE = re.compile(r"AWS Error ([A-Z_]+)")
_S3_PASSING = {
    "INTERNAL_FAILURE",
    "NETWORK_CONNECTION",
    "NO_SUCH_UPLOAD",  # The reply to an upload's last request was lost, and Arrow repeated that request.
    "REQUEST_TIMEOUT",
    "SERVICE_UNAVAILABLE",
    "SLOW_DOWN",
    "THROTTLING",
}


def retrying(what: str, action: Callable[[], T], unanswered_tries: int = TRIES) -> T:
    """`unanswered_tries` is the limit while no server answers at all. Calls may nest: their tries do not multiply."""
    failures, limited, waited, cancelled = 0, 0, 0.0, _cancelled.get()
    while not (cancelled and cancelled.is_set()):
        try:
            return action()
        except EvoSceneError:
            raise
        except Exception as error:
            status = _status(error)
            if _GAVE_UP in getattr(error, "__notes__", ()) or not _is_passing(error, status):
                raise
            if status == 429:
                cause, pause = "rate limit", _asked_pause(error) or _backoff(limited)
                is_spent = waited >= RATE_LIMIT_PATIENCE
                limited, waited = limited + 1, waited + pause
            else:
                cause, pause = first_line([*_causes(error)][-1]), _backoff(failures)
                failures += 1
                has_answered = status or isinstance(error, RuntimeError)  # Xet is reached only through the Hub.
                is_spent = failures >= (TRIES if has_answered else unanswered_tries)
            if is_spent:
                error.add_note(_GAVE_UP)
                raise
            print(f"{what}: {cause}; trying again in {pause:g} s", file=sys.stderr)
            _pause(pause, cancelled)
    raise CancelledError(what)


def cancel_tries_on(event: Event) -> None:
    """For this thread. One that works ahead would otherwise keep its process alive for the length of an outage."""
    _cancelled.set(event)


def disk_errno(error: BaseException) -> int | None:
    """If the cause is on this machine, as a full disk is."""
    in_text = _ERRNO.search(str(error))
    number = int(in_text[1]) if in_text else getattr(error, "errno", None)
    return number if number in _HOPELESS else None


def _pause(seconds: float, cancelled: Event | None) -> None:
    if cancelled:
        cancelled.wait(seconds)
    else:
        time.sleep(seconds)


def _backoff(count: int) -> float:
    return min(FIRST_PAUSE * 2 ** min(count, 10), LONGEST_PAUSE)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _response(error: BaseException) -> Any:
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response for response in responses if response is not None), None)


def _status(error: BaseException) -> int | None:
    if (response := _response(error)) is not None:
        return response.status_code
    in_text = _STATUS.search(str(error))
    return int(in_text[1]) if in_text else None


def _asked_pause(error: BaseException) -> float | None:
    headers = getattr(_response(error), "headers", {})
    asked = re.search(r"(?:^|t=)(\d+)", headers.get("retry-after") or headers.get("ratelimit", ""))
    return max(float(asked[1]), FIRST_PAUSE) if asked else None


def _is_passing(error: BaseException, status: int | None) -> bool:
    if status:
        return status in (408, 429) or status >= 500
    if code := _S3_CODE.search(str(error)):
        return code[1] in _S3_PASSING
    causes = list(_causes(error))
    # By name, since the Hub's HTTP library is not imported unless the Hub is used.
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    if "OfflineModeIsEnabled" in kinds or disk_errno(error):
        return False
    return "TransportError" in kinds or any(map(_is_connection, causes))


def _is_connection(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return bool(_XET_CONNECTION.search(str(error)))
    is_lasting = isinstance(error, FileNotFoundError | PermissionError) or disk_errno(error)
    return isinstance(error, OSError) and not is_lasting
