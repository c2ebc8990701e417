"""A step's global batch, as far as it is known without reading a shard. It is the same on every rank."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from jaxtyping import Bool, Float, Int
from tokenizers import Tokenizer

from evoscene_trainer.config.schema import Config
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.sampler import LaneSampler, Position, Starts, StepIndices
from evoscene_trainer.objective.batch import TERMS
from evoscene_trainer.policy.prompt import encode_prompts

# Keep the random streams of one seed apart.
WORDING, NOISE = 1, 2


@dataclass(frozen=True)
class Step:
    number: int  # From 1.
    seed: int
    indices: StepIndices
    has_targets: Bool[np.ndarray, "unroll lane"]
    input_ids: Int[np.ndarray, "unroll lane word"]
    token_mask: Bool[np.ndarray, "unroll lane word"]
    state: Float[np.ndarray, "unroll lane state"]  # In the robot's units, like the actions.
    actions: Float[np.ndarray, "unroll lane horizon action"]
    has_loss: Bool[np.ndarray, "unroll lane horizon action"]
    counts: Int[np.ndarray, " term"]  # What each loss is a mean over; 0 where the step has no such target.

    def generator(self, lane: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, self.number, lane, NOISE])


def plan_steps(
    corpus: Corpus,
    config: Config,
    tokenizer: Tokenizer,
    *,
    held_out: bool = False,
    done: int = 0,
    position: Position | None = None,
    prompt_length: int = 0,
) -> Iterator[Step]:
    """Endless. Held-out steps ignore the run's seed, so that every validation of every run sees the same ones.

    Prompts are padded to `prompt_length`, or else to the longest of their step.
    """
    seed = 0 if held_out else config.seed
    deals = make_lanes(corpus, config, corpus.starts(held_out), seed, position)
    encode = partial(encode_prompts, tokenizer, at_least=prompt_length)
    return (_describe(corpus, config, encode, indices, seed, number) for number, indices in enumerate(deals, done + 1))


def make_lanes(
    corpus: Corpus, config: Config, starts: Sequence[Starts], seed: int, position: Position | None = None
) -> LaneSampler:
    return LaneSampler(
        starts,
        spacing=corpus.timing.spacing,
        lanes=config.batch.lanes,
        unroll=config.batch.unroll,
        seed=seed,
        weights=config.data.weights,
        position=position,
    )


def _describe(corpus: Corpus, config: Config, encode: Callable, indices: StepIndices, seed: int, number: int) -> Step:
    grid = indices.row.shape
    has_targets = np.empty(grid, bool)
    state = np.empty((*grid, len(corpus.state.dimensions)), np.float32)
    actions = np.empty((*grid, corpus.timing.horizon, len(corpus.action.dimensions)), np.float32)
    has_loss, views = np.empty(actions.shape, bool), 0
    for index, source in enumerate(corpus.sources):
        own = indices.source == index
        rows = indices.row[own]
        has_targets[own], state[own], actions[own] = source.has_targets(rows), source.state[rows], source.actions(rows)
        has_loss[own] = source.has_loss(rows)
        views += int(has_targets[own].sum()) * len(source.views)

    draws = np.random.default_rng([seed, number, 0, WORDING]).random(indices.row.size)
    chunks = zip(indices.source.flat, indices.row.flat, draws, strict=True)
    prompts = encode([corpus.sources[index].instruction(row, draw) for index, row, draw in chunks])
    input_ids, token_mask = (array.reshape(*grid, -1) for array in prompts)

    counts = {
        "act_fm": indices.row.size,
        "geo": views,
        "rep": views,
        "pred": views * len(corpus.timing.key_frames),
        "scene_fm": indices.row.size if config.model.slots else 0,
    }
    active = np.array([counts[term] if getattr(config.loss, term) else 0 for term in TERMS])
    return Step(number, seed, indices, has_targets, input_ids, token_mask, state, actions, has_loss, active)
