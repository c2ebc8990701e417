"""The base of everything that is saved as JSON."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, StringConstraints

# Names become folders and tar members, and stores come from strangers: no dots and no slashes.
Name = Annotated[str, StringConstraints(pattern=r"^\w[\w-]{0,63}$")]


class Record(BaseModel):
    """Frozen, validated, and strict about unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")
