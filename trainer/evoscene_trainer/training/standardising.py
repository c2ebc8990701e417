"""Gives the heads of a new run the statistics of their teachers' features."""

from collections.abc import Collection

from evoscene_trainer.config.schema import Config
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.target_statistics import TargetStatistics, measure_targets
from evoscene_trainer.distributed import DistContext
from evoscene_trainer.objective.heads import STATISTICS, FeatureHead
from evoscene_trainer.objective.objective import Objective

# A trained head's statistics suit features whose mean is within so many deviations, and whose deviation is within
# this factor.
WIDEST_MISFIT = 3.0


def standardise_heads(
    model: Objective, loaded: Collection[str], corpus: Corpus, config: Config, ranks: DistContext
) -> list[str]:
    """Measures the statistics. A trained head keeps its own if they suit these data, since it predicts in their terms.

    `loaded` names the weights that came from `init.weights`. Returns what there is to tell. Every rank calls this.
    """
    heads = model.heads()
    if not any(head.standardised for head in heads.values()):
        return []
    names = {module: name for name, module in model.named_children()}
    lines = []
    for role, measured in measure_targets(corpus, config, ranks).items():
        head = heads[role]
        if all(f"{names[head]}.{name}" in loaded for name in STATISTICS):
            if ranks.from_main(_suits(head, measured)):
                continue
            lines.append(f"The {role} head's statistics do not suit these data, so they are measured anew.")
        head.target_mean.copy_(measured.mean)
        head.target_deviation.copy_(measured.deviation)
    return lines


def _suits(head: FeatureHead, measured: TargetStatistics) -> bool:
    """Another teacher of the same shape, for one, would make this head's loss far larger or smaller than the others."""
    deviation = head.target_deviation.cpu()
    offset = ((measured.mean - head.target_mean.cpu()) / deviation).abs().mean().item()
    ratio = (measured.deviation / deviation).mean().item()
    return offset <= WIDEST_MISFIT and 1 / WIDEST_MISFIT <= ratio <= WIDEST_MISFIT
