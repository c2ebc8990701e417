"""The base class of everything that is saved as JSON."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, StringConstraints

MAX_NAME_BYTES = 64  # So that a member's name fits a plain tar header.


def _check_length(name: str) -> str:
    if len(name.encode()) > MAX_NAME_BYTES:
        raise ValueError(f"a name has at most {MAX_NAME_BYTES} bytes")
    return name


# Names become folders and tar members, and stores come from strangers: no dots and no slashes.
Name = Annotated[str, StringConstraints(pattern=r"^\w[\w-]*$"), AfterValidator(_check_length)]


class Record(BaseModel):
    """Holds fields that are validated and cannot change. An unknown field is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with these fields changed.

        Unlike `model_copy`, it validates the result and carries over no cached property.
        """
        record_type = type(self)
        values = {name: getattr(self, name) for name in record_type.model_fields}
        values.update(changes)
        return record_type(**values)
