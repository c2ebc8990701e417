"""The store, and what building, training and serving must agree on."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evoscene_schemas.errors import EvoSceneError
    from evoscene_schemas.reader.sample import Sample
    from evoscene_schemas.reader.store import Store, open_store
    from evoscene_schemas.reader.stream import to_samples
    from evoscene_schemas.storage.cache import Cache

__all__ = ["Cache", "EvoSceneError", "Sample", "Store", "open_store", "to_samples"]
_HOMES = dict(
    zip(
        __all__,
        ["storage.cache", "errors", "reader.sample", "reader.store", "reader.store", "reader.stream"],
        strict=True,
    )
)


def __getattr__(name: str) -> Any:
    # Lazy, so that `--help` and the video decoding workers never pay for importing torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
