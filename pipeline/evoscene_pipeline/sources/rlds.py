"""RLDS is recognised only to point to the release that can be read."""

from pathlib import PurePath

from evoscene_pipeline.sources.recording import BadInput, Place


def is_part(path: PurePath) -> bool:
    return ".tfrecord" in path.name or path.name in ("dataset_info.json", "features.json")


def refusal(source: object) -> BadInput:
    return BadInput(
        f"{source} is an RLDS (TFRecord) dataset, which EvoScene does not read. Use its LeRobot release: for Galaxea "
        "Open-World, the lerobot/*.tar.gz archives of OpenGalaxea/Galaxea-Open-World-Dataset"
    )


def find(place: Place) -> None:
    has_both = all((place.path / name).exists() for name in ("dataset_info.json", "features.json"))
    if has_both or ".tfrecord" in place.path.name:
        raise refusal(place.path)
