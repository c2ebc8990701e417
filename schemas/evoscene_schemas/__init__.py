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
_MODULE_OF_EXPORT = {
    "Cache": "storage.cache",
    "EvoSceneError": "errors",
    "Sample": "reader.sample",
    "Store": "reader.store",
    "open_store": "reader.store",
    "to_samples": "reader.stream",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that `--help` and the video decoding workers never pay for importing torch.
    if name not in _MODULE_OF_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{_MODULE_OF_EXPORT[name]}")
    return getattr(module, name)
