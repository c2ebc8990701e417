"""Episodes as users have them. To add a format, write a module with a `find` function and list it here."""

from collections.abc import Callable

from evoscene_pipeline.sources import lerobot, rlds, robotwin, robotwin_zarr
from evoscene_pipeline.sources.recording import Dataset, Place

FORMATS: tuple[Callable[[Place], Dataset | None], ...] = (lerobot.find, robotwin_zarr.find, robotwin.find, rlds.find)
