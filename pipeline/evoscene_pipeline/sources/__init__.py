"""Reads episodes in the formats that users have them in.

To add a format, write a module in this package with `find(place) -> Dataset | None`, and give it
one line in `FORMATS`. `find` is called on each path that the user gives, and on every folder below.
"""

from collections.abc import Callable
from importlib import import_module

from evoscene_pipeline.sources.recording import Dataset, Place

Find = Callable[[Place], Dataset | None]

DESCRIPTIONS: list[str] = []  # Listed to a user whose source holds no episodes.
ROW_FILE_SUFFIXES: set[str] = set()  # Such files show whether an archive was unpacked to its end.


def _register(module: str, description: str = "", suffixes: tuple[str, ...] = ()) -> Find:
    """Returns the `find` of a format's module. `suffixes` are those of its files with rows or texts."""
    if description:
        DESCRIPTIONS.append(description)
    ROW_FILE_SUFFIXES.update(suffixes)
    return import_module(f"{__name__}.{module}").find


# They are tried in this order, and the first that returns a dataset wins.
FORMATS: tuple[Find, ...] = (
    _register("lerobot", "a LeRobot dataset (the folder with meta/info.json)", (".parquet", ".json", ".jsonl")),
    _register("robotwin.zarr_store"),
    _register("robotwin.hdf5", "RoboTwin HDF5 files or zarr", (".hdf5", ".h5", ".json")),
    _register("rlds"),
)
