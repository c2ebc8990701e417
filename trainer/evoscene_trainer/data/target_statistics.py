"""Measures each teacher's mean and deviation, with which its targets are standardised."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from evoscene_schemas.codec import decode
from evoscene_schemas.format.teacher import Role
from evoscene_trainer.config.schema import Config
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.probing import Rows, evenly, rows_in_play
from evoscene_trainer.data.store_data import StoreData
from evoscene_trainer.distributed import DistContext

FRAMES = 256  # The mean is then off by a sixteenth of a deviation, which the head's bias can take up.
FEWEST_FRAMES_PER_STORE = 16
# A channel that barely varies holds mostly the codec's rounding, which must not be magnified.
SMALLEST_DEVIATION = 0.1  # As a share of the median channel's.


class TargetStatistics(NamedTuple):
    """What a constant can say of a teacher's features, and how far they stray from it."""

    mean: Float[Tensor, "view token width"]
    deviation: Float[Tensor, " width"]


def measure_targets(corpus: Corpus, config: Config, ranks: DistContext) -> dict[Role, TargetStatistics]:
    """Measures on a sample of the training frames. Every rank calls this, and only the main one reads."""
    statistics = {}
    with ranks.sync_errors():
        if ranks.is_main and corpus.targets:
            count = max(FEWEST_FRAMES_PER_STORE, FRAMES // len(corpus.sources))
            samples = []
            for source, rows in rows_in_play(corpus, config):
                samples.append((source, evenly(rows[source.has_targets(rows)], count)))
            statistics = {role: _measure(corpus, role, samples) for role in corpus.targets}
    return ranks.from_main(statistics)


def _measure(corpus: Corpus, role: Role, samples: list[tuple[StoreData, Rows]]) -> TargetStatistics:
    """Uses Welford's running sums, since a raw feature's mean may be hundreds of deviations."""
    teacher = corpus.targets[role].teacher
    mean = torch.zeros(len(corpus.views), teacher.tokens, teacher.width)
    counts = [0] * len(corpus.views)
    squares = torch.zeros(teacher.width)
    for view, features in _views(role, samples):
        counts[view] += 1
        offset = features - mean[view]
        mean[view] += offset / counts[view]
        squares += (offset * (features - mean[view])).mean(dim=0)

    deviation = (squares / max(sum(counts), 1)).sqrt()
    if not deviation.any():  # Every frame was the same.
        return TargetStatistics(mean, torch.ones_like(deviation))
    floor = SMALLEST_DEVIATION * deviation[deviation > 0].median()
    return TargetStatistics(mean, deviation.clamp(min=floor))


def _views(role: Role, samples: list[tuple[StoreData, Rows]]) -> Iterator[tuple[int, Float[Tensor, "token width"]]]:
    """Yields the features of each sampled picture, with its view's place among the run's."""
    for source, rows in samples:
        packing = source.packings[role]
        packed = torch.zeros(1, packing.row_bytes, dtype=torch.uint8)
        for row in rows.tolist():
            source.store.read_packed(source.targets[role].teacher.name, [row], packed.numpy())
            yield from zip(source.views, decode(packed, packing)[0], strict=True)
