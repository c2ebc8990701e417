"""Plain text for a terminal."""

from collections.abc import Collection, Sequence

NAMED_IN_A_MESSAGE = 5


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def listing(names: Collection[str]) -> str:
    more = len(names) - NAMED_IN_A_MESSAGE
    return ", ".join(list(names)[:NAMED_IN_A_MESSAGE]) + (f" and {more} more" if more > 0 else "")


def readable_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5 or unit == "TB":
            break
        size /= 1000
    return f"{size:.3g} {unit}"
