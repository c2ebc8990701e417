"""Stand-in weights that depend only on a tensor's name and shape. The golden vectors were made with this recipe."""

import math
import zlib

import numpy as np
import torch

PIXEL_STATISTICS = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


def noise(name, shape, seed=0):
    """Uniform with unit variance. Raw generator bits are used because NumPy keeps only those stable."""
    size = math.prod(shape)
    bits = np.random.PCG64(zlib.crc32(f"{seed}/{name}".encode())).random_raw(size // 4 + 1)
    return torch.from_numpy(bits.view("<i2")[:size] * np.float32(math.sqrt(3) / 2**15)).reshape(*shape)


def seeded_tensor(name, shape, seed=0):
    kind = name.rpartition(".")[2]
    if kind in PIXEL_STATISTICS:
        return torch.tensor(PIXEL_STATISTICS[kind]).reshape(*shape)
    if kind == "weight" and len(shape) > 1:
        return noise(name, shape, seed) / math.sqrt(math.prod(shape[1:]))
    centre, spread = {"weight": (1, 0.1), "gamma": (0.3, 0.05), "bias": (0, 0.02)}.get(kind, (0, 0.2))
    return centre + spread * noise(name, shape, seed)


def seeded_state_dict(shapes, seed=0):
    return {name: seeded_tensor(name, shape, seed) for name, shape in shapes.items()}
