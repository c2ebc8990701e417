"""The base class of the built-in teachers."""

from collections.abc import Mapping
from typing import ClassVar

from evoscene_teachers.speed import Speed
from evoscene_teachers.teacher import Teacher
from evoscene_teachers.weights.location import HubFile, WeightsLocation, WeightsOption


class BuiltInTeacher(Teacher):
    """A teacher that knows where on the Hub its official weights are.

    A subclass declares `name`, `official_weights`, `input_size`, `grid`, `width` and `licence`,
    builds its networks in `__init__`, and writes `encode`. The class declares the sizes of the
    official checkpoint. An instance that reads another checkpoint sets the sizes of that one.
    """

    # One file for each network. The keys are what users write in `--weights NETWORK=WHERE`.
    official_weights: ClassVar[Mapping[str, HubFile]]
    thread_safe = True  # Set it to False if `encode` stores anything on `self`.

    def __init__(self, locations: Mapping[str, WeightsLocation], speed: Speed) -> None:
        """Sets the module up. A subclass then builds each network from `locations[network]`.

        `describe` calls this under `torch.device("meta")`, to check weights without loading them.
        """
        super().__init__()

    @classmethod
    def needed_networks(cls, sensor_depth: bool) -> list[str]:
        """Names the networks to load, with or without a depth sensor. By default, all of them."""
        return list(cls.official_weights)

    @classmethod
    def checkpoint_sizes(cls, locations: Mapping[str, WeightsLocation]) -> dict[str, object]:
        """Returns the declarations, such as `width`, that depend on the chosen checkpoints.

        It must not download any weights. By default, the class's declarations always hold.
        """
        return {}

    @classmethod
    def find_weights(cls, weights: WeightsOption, sensor_depth: bool) -> dict[str, WeightsLocation]:
        """Finds each needed network's weights: those that the user named, or the official ones."""
        locations = {}
        for network in cls.needed_networks(sensor_depth):
            locations[network] = WeightsLocation.find(network, cls.official_weights[network], weights)
        return locations
