"""Recognises RLDS datasets, only to point the user to a release that can be read."""

from pathlib import PurePath

from evoscene_pipeline.sources.recording import BadInput, Place

_METADATA_FILES = ("dataset_info.json", "features.json")


def is_part(path: PurePath) -> bool:
    """Tells whether a file is named like one of an RLDS dataset."""
    return ".tfrecord" in path.name or path.name in _METADATA_FILES


def refusal(source: object) -> BadInput:
    """Makes the error for a source that is an RLDS dataset."""
    return BadInput(
        f"{source} is an RLDS (TFRecord) dataset, which EvoScene does not read. Use its LeRobot "
        "release: for Galaxea Open-World, the lerobot/*.tar.gz archives of "
        "OpenGalaxea/Galaxea-Open-World-Dataset"
    )


def find(place: Place) -> None:
    """Raises `BadInput` if an RLDS dataset lies at this place."""
    has_metadata = all((place.path / name).exists() for name in _METADATA_FILES)
    if has_metadata or ".tfrecord" in place.path.name:
        raise refusal(place.path)
