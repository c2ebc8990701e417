"""Plans a step's global batch, as far as it is known without reading a shard. It is the same on every rank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from tokenizers import Tokenizer

from evoscene_trainer.config.schema import Config
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.sampler import LaneSampler, Starts, StepIndices
from evoscene_trainer.objective.batch import TERMS
from evoscene_trainer.policy.outlook import OUTLOOK_CHUNKS
from evoscene_trainer.policy.prompt import encode_prompts
from evoscene_trainer.runs.record import Position

# These keep the random streams of one seed apart.
WORDING_STREAM = 1
NOISE_STREAM = 2
PRIOR_STREAM = 3
# Any sooner, wrong priors would open the memory's gates before the memory has become worth keeping.
STEPS_BEFORE_WRONG_PRIORS = 600
HELD_OUT_SEED = 0  # Not the run's, so that every validation of every run sees the same steps.


@dataclass(frozen=True)
class Step:
    """One step's chunks, with all of them that the index holds."""

    number: int  # From 1.
    seed: int
    indices: StepIndices
    has_targets: Bool[np.ndarray, "unroll lane"]
    input_ids: Int[np.ndarray, "unroll lane token"]
    token_mask: Bool[np.ndarray, "unroll lane token"]
    state: Float[np.ndarray, "unroll lane state"]  # In the robot's units, like the actions.
    actions: Float[np.ndarray, "unroll lane horizon action"]
    has_loss: Bool[np.ndarray, "unroll lane horizon action"]
    later_states: Float[np.ndarray, "unroll lane moment state"]
    has_wrong_prior: Bool[np.ndarray, "unroll lane"]
    counts: Int[np.ndarray, " term"]  # What each loss is a mean over; 0 where the step has no such target.

    def generator(self, lane: int) -> np.random.Generator:
        """Returns the source of one lane's noise, which is the same on whichever rank that lane runs."""
        return np.random.default_rng([self.seed, self.number, lane, NOISE_STREAM])


def plan_steps(
    corpus: Corpus,
    config: Config,
    tokenizer: Tokenizer,
    *,
    held_out: bool = False,
    start_step: int = 0,
    position: Position | None = None,
    prompt_length: int = 0,
) -> Iterator[Step]:
    """Yields the steps after `start_step`, without end.

    Prompts are padded to `prompt_length`, or else to the longest of their step.
    """
    seed = HELD_OUT_SEED if held_out else config.seed
    sampler = make_sampler(corpus, config, held_out=held_out, position=position)
    for number, indices in enumerate(sampler, start_step + 1):
        prompts = _instructions(corpus, indices, np.random.default_rng([seed, number, 0, WORDING_STREAM]))
        input_ids, token_mask = encode_prompts(tokenizer, prompts, at_least=prompt_length)
        yield _make_step(corpus, config, number, seed, indices, input_ids, token_mask)


def make_sampler(
    corpus: Corpus,
    config: Config,
    *,
    held_out: bool,
    position: Position | None = None,
    starts: Sequence[Starts] | None = None,
) -> LaneSampler:
    """Makes the sampler of the training or the held-out chunks. `starts` can replace the corpus's own."""
    return LaneSampler(
        starts or corpus.starts(held_out),
        spacing=corpus.timing.spacing,
        lanes=config.batch.lanes,
        unroll=config.batch.unroll,
        seed=HELD_OUT_SEED if held_out else config.seed,
        weights=config.data.weights,
        position=position,
    )


def draw_times(generator: np.random.Generator, count: int, pure_noise: float = 0) -> Float[np.ndarray, " count"]:
    """Draws flow times from LingBot-VLA's distribution, which has mean 0.559 and is near Beta(1.5, 1).

    A `pure_noise` share is exactly 1.
    """
    u, v, choice = 1 - generator.random((3, count))
    times = 0.001 + 0.999 * u ** (2 / 3) / (u ** (2 / 3) + v)
    return np.where(choice <= pure_noise, 1, times)


def _instructions(corpus: Corpus, indices: StepIndices, generator: np.random.Generator) -> list[str]:
    draws = generator.random(indices.row.size)
    chunks = zip(indices.source.flat, indices.row.flat, draws, strict=True)
    return [corpus.sources[source].instruction(row, draw) for source, row, draw in chunks]


def _make_step(
    corpus: Corpus,
    config: Config,
    number: int,
    seed: int,
    indices: StepIndices,
    input_ids: Int[np.ndarray, "chunk token"],
    token_mask: Bool[np.ndarray, "chunk token"],
) -> Step:
    grid = indices.row.shape
    has_targets = np.empty(grid, bool)
    state = np.empty((*grid, len(corpus.state.dimensions)), np.float32)
    actions = np.empty((*grid, corpus.timing.horizon, len(corpus.action.dimensions)), np.float32)
    has_loss = np.empty(actions.shape, bool)
    later_states = np.empty((*grid, len(OUTLOOK_CHUNKS), state.shape[-1]), np.float32)
    target_views = 0
    for index, source in enumerate(corpus.sources):
        from_source = indices.source == index
        rows = indices.row[from_source]
        has_targets[from_source] = source.has_targets(rows)
        state[from_source] = source.state[rows]
        actions[from_source] = source.actions(rows)
        has_loss[from_source] = source.has_loss(rows)
        later_states[from_source] = source.later_states(rows, OUTLOOK_CHUNKS)
        target_views += int(has_targets[from_source].sum()) * len(source.views)
    prior_draws = np.random.default_rng([seed, number, 0, PRIOR_STREAM]).random(grid)
    wrong_share = config.data.wrong_priors if number > STEPS_BEFORE_WRONG_PRIORS else 0
    return Step(
        number=number,
        seed=seed,
        indices=indices,
        has_targets=has_targets,
        input_ids=input_ids.reshape(*grid, -1),
        token_mask=token_mask.reshape(*grid, -1),
        state=state,
        actions=actions,
        has_loss=has_loss,
        later_states=later_states,
        has_wrong_prior=indices.is_chain_start & (prior_draws < wrong_share),
        counts=_term_counts(config, indices.row.size, target_views, len(corpus.timing.key_frames)),
    )


def _term_counts(config: Config, chunks: int, target_views: int, key_frames: int) -> Int[np.ndarray, " term"]:
    counts = {
        "act_fm": chunks,
        "geo": target_views,
        "rep": target_views,
        "pred": target_views * key_frames,
        "scene_fm": chunks if config.model.slots else 0,
        "outlook": chunks if config.model.slots else 0,
    }
    return np.array([counts[term] if getattr(config.loss, term) else 0 for term in TERMS])
