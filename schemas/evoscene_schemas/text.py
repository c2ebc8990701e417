"""Formats tables, lists and sizes as plain text for a terminal."""

from collections.abc import Collection, Sequence

NAMED_IN_A_MESSAGE = 5


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns one line for each row, with the cells padded so that the columns line up."""
    if not rows:
        return []
    widths = [0] * len(rows[0])
    for row in rows:
        widths = [max(width, len(cell)) for width, cell in zip(widths, row, strict=True)]
    lines = []
    for row in rows:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return lines


def listing(names: Collection[str]) -> str:
    """Joins the first few names with commas, and says how many more there are."""
    text = ", ".join(list(names)[:NAMED_IN_A_MESSAGE])
    if len(names) > NAMED_IN_A_MESSAGE:
        text += f" and {len(names) - NAMED_IN_A_MESSAGE} more"
    return text


def readable_size(size: float) -> str:
    """Writes a number of bytes with three digits and a decimal unit, as in `1.23 GB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:  # From here on, three digits would round up to 1000.
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
