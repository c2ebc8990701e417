"""What a store records about the teacher behind a column."""

import re
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from evoscene_schemas.format.record import Name, Record

Role = Literal["3d", "depth"]


class Weights(Record):
    """Identifies one network's checkpoint."""

    sha256: str
    hub_id: str | None = None  # None for a local file: stores are published, so they hold no local path.


class TeacherCard(Record):
    """Records all that decides a teacher's output. Two cards that differ never share a column."""

    name: Name
    role: Role | None  # The target that it is meant for; None can stand in for either.
    input_size: PositiveInt
    grid: tuple[PositiveInt, PositiveInt]  # Rows and columns of the tokens, which are in row-major order.
    width: PositiveInt
    licence: Annotated[str, Field(min_length=1)]
    weights: dict[str, Weights]  # By network: lingbot-depth has two.
    preprocessing: dict[str, str]

    @property
    def is_non_commercial(self) -> bool:
        """Whether the licence forbids commercial use, as CC BY-NC does."""
        return bool(re.search(r"(?<![a-z])nc(?![a-z])|non.?commercial", self.licence, re.IGNORECASE))

    @property
    def tokens(self) -> int:
        """The number of tokens for one image."""
        return self.grid[0] * self.grid[1]
