"""The base of everything that is saved as JSON."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, StringConstraints

MAX_NAME_BYTES = 64  # So that a member's name fits a plain tar header.


def _short(name: str) -> str:
    if len(name.encode()) > MAX_NAME_BYTES:
        raise ValueError(f"a name has at most {MAX_NAME_BYTES} bytes")
    return name


# Names become folders and tar members, and stores come from strangers: no dots and no slashes.
Name = Annotated[str, StringConstraints(pattern=r"^\w[\w-]*$"), AfterValidator(_short)]


class Record(BaseModel):
    """Frozen, validated, and strict about unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def replace(self, **changes: Any) -> Self:
        """Unlike `model_copy`, validates the result and carries over no cached property."""
        return type(self)(**{name: getattr(self, name) for name in type(self).model_fields} | changes)
