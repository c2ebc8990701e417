"""Teachers from outside the product's tree, cheap enough for any test."""

import os
import signal
import time

import torch
import torch.nn.functional as F

from evoscene_teachers import Teacher


class Toy(Teacher):
    input_size, grid, width, licence = 30, (3, 5), 70, "MIT"

    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Linear(3, self.width)
        self.places = torch.nn.Parameter(torch.randn(15, self.width) / 4)

    def encode(self, images):
        colours = F.adaptive_avg_pool2d(images.flatten(0, 1), self.grid).flatten(2).mT
        return (self.mix(4 * colours).sin() + self.places).unflatten(0, images.shape[:2])


class Wide(Teacher):
    """As many features as Pi3, for next to no work."""

    input_size, grid, width, licence = 16, (16, 16), 2048, "MIT"

    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Linear(3, self.width)

    def encode(self, images):
        return self.mix(images.flatten(3).mT)


class Hooked(Toy):
    """Keeps a call's result on itself for a moment, as a teacher that reads features through a hook does."""

    def encode(self, images):
        self.kept = super().encode(images)
        time.sleep(0.02)
        return self.kept


class Together(Toy):
    """Its batches finish out of order."""

    thread_safe = True

    def encode(self, images):
        time.sleep(0.03 * (images.sum().item() % 1))
        return super().encode(images)


class Other(Toy):
    def encode(self, images):
        return super().encode(1 - images)


class Slow(Toy):
    def encode(self, images):
        time.sleep(0.04)
        return super().encode(images)


def _shows_white(images):
    return images.flatten(1).amin(1) > 0.9


class NotFinite(Toy):
    def encode(self, images):
        features = super().encode(images)
        features[_shows_white(images), -1, 7, 3] = float("inf")
        return features


class Crashing(Toy):
    def encode(self, images):
        if _shows_white(images).any():
            os.kill(os.getpid(), signal.SIGKILL)
        return super().encode(images)


class Greedy(Toy):
    def encode(self, images):
        if len(images) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().encode(images)
