"""The one kind of error that commands print as a plain message."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class EvoSceneError(Exception):
    """Reports a problem that the user can fix. The message names the cause and ends with the remedy."""


@contextmanager
def plain_errors() -> Iterator[None]:
    """Wraps a command, so that a user's problem is one message and a non-zero exit, with no traceback."""
    try:
        yield
    except (EvoSceneError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(1) from None


def first_line(error: BaseException) -> str:
    """Returns the first line of an error's message, or the name of its type if it has no message."""
    line = str(error).strip().partition("\n")[0]
    return line or type(error).__name__
