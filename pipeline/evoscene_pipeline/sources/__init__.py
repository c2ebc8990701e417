"""Episodes as users have them. To add a format, write a module with a `find` function and list it here."""

from collections.abc import Callable

from evoscene_pipeline.sources import lerobot, rlds
from evoscene_pipeline.sources.recording import Dataset, Place
from evoscene_pipeline.sources.robotwin import hdf5, zarr_store

FORMATS: tuple[Callable[[Place], Dataset | None], ...] = (lerobot.find, zarr_store.find, hdf5.find, rlds.find)
