"""Two teachers that run facebook/dinov2-small on small pictures, so a CPU can do thousands of frames.

A store's card holds a hash of each class's code, docstrings included. After any edit to a class,
other than to its comments, the stores that it built take no more episodes.
"""

from torch import nn

from evoscene_teachers import Teacher, load
from evoscene_teachers.teacher import Features, Pixels


class SmallDinov2(Teacher):
    """The whole network, at half of its usual input size."""

    name = "dinov2-112"
    input_size = 112
    grid = (8, 8)
    width = 384
    licence = "Apache-2.0"

    def __init__(self) -> None:
        super().__init__()
        self.dinov2 = load("dinov2", device="cpu")
        self.dinov2.grid = self.grid

    def encode(self, images: Pixels) -> Features:
        return self.dinov2.encode(images)


class ShallowDinov2(SmallDinov2):
    """The first two of the twelve blocks at 42 px, and every sixth channel: under 1% of the usual work."""

    name = "dinov2-shallow"
    input_size = 42
    grid = (3, 3)
    width = 64

    def __init__(self) -> None:
        super().__init__()
        encoder = self.dinov2.get_submodule("model.encoder")
        encoder.layer = nn.ModuleList(list(encoder.get_submodule("layer").children())[:2])

    def encode(self, images: Pixels) -> Features:
        return super().encode(images)[..., ::6]


class QuickDinov2(SmallDinov2):
    """The first four of the twelve blocks at 56 px: about 2% of the usual work."""

    name = "dinov2-quick"
    input_size = 56
    grid = (4, 4)

    def __init__(self) -> None:
        super().__init__()
        encoder = self.dinov2.get_submodule("model.encoder")
        encoder.layer = nn.ModuleList(list(encoder.get_submodule("layer").children())[:4])
