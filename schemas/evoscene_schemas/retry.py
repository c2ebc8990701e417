"""Tries a transfer again through dropped connections, server errors and rate limits."""

import errno
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")

TRIES = 10  # About four minutes of outage.
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 60
RATE_LIMIT_PATIENCE = 2 * 3600  # The Hub counts commits by the hour.
_HOPELESS = {errno.ENOENT, errno.EACCES, errno.EPERM, errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG}


def retrying(what: str, action: Callable[[], T], tries: int = TRIES) -> T:
    failures, limited, waited = 0, 0, 0.0
    while True:
        try:
            return action()
        except Exception as error:
            response = next((r for e in _causes(error) if (r := getattr(e, "response", None)) is not None), None)
            if response is not None and response.status_code == 429 and waited < RATE_LIMIT_PATIENCE:
                asked = re.search(
                    r"(?:^|t=)(\d+)", response.headers.get("retry-after") or response.headers.get("ratelimit", "")
                )
                pause = max(float(asked[1]), FIRST_PAUSE) if asked else _backoff(limited)
                cause, limited, waited = "rate limit", limited + 1, waited + pause
            else:
                passing = _is_connection(error) if response is None else response.status_code in (408, *range(500, 600))
                if not passing or failures + 1 == tries:
                    raise
                cause, pause, failures = first_line(error), _backoff(failures), failures + 1
            print(f"{what}: {cause}; trying again in {pause:g} s", file=sys.stderr)
            time.sleep(pause)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _backoff(count: int) -> float:
    return min(FIRST_PAUSE * 2 ** min(count, 10), LONGEST_PAUSE)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _is_connection(error: BaseException) -> bool:
    root = list(_causes(error))
    kinds = {kind.__name__ for cause in root for kind in type(cause).__mro__}
    if "OfflineModeIsEnabled" in kinds or "ACCESS_DENIED" in str(error):
        return False
    # By name, since the Hub's HTTP library is not imported unless the Hub is used.
    return "TransportError" in kinds or any(
        isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError) and cause.errno not in _HOPELESS
        for cause in root
    )
