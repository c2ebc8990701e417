"""Replays chains through a policy, several at once, with the priors that the policy itself samples."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from tqdm import tqdm

from evoscene_trainer.calibration.chains import Chain, count_chunks
from evoscene_trainer.policy.inputs import Moment, make_inputs
from evoscene_trainer.policy.memory import Scene
from evoscene_trainer.policy.policy import Policy
from evoscene_trainer.policy.surprise import Features

LANES = 32  # Chains that advance together, as one batch.
READERS = 4  # Threads that read and decode images.


class Replayed(NamedTuple):
    """The chunks that had a prior."""

    priors: Float[Tensor, "chunk feature"]
    observed: Float[Tensor, "chunk observed"]
    episode: Int[Tensor, " chunk"]  # Numbered from 0.
    is_held_out: Bool[Tensor, " chunk"]
    is_first_prior: Bool[Tensor, " chunk"]


class _Lane(NamedTuple):
    """How far one chain has come."""

    chain: Chain
    place: int = 0
    prior: Scene | None = None


def replay_chains(policy: Policy, chains: Sequence[Chain], features: Features, seed: int) -> Replayed:
    """Returns the features of each carried prior, and of what the policy then observed."""
    engine = policy.engine
    generator = torch.Generator().manual_seed(seed)
    waiting = deque(_Lane(chain) for chain in chains)
    done: list[_Lane] = []
    priors = []
    observed = []
    progress = tqdm(total=count_chunks(chains), desc="Calibrating", unit="chunk", disable=None)
    with progress, ThreadPoolExecutor(READERS) as readers:
        while waiting:
            lanes = [waiting.popleft() for _ in range(min(LANES, len(waiting)))]
            moments = list(readers.map(_read_moment, lanes))
            inputs = make_inputs(moments, policy.spec, policy.tokenizer, generator, engine.device)
            outputs = engine(inputs)
            prior_features, observed_features = features(policy.spec.architecture, inputs, outputs)
            priors.append(prior_features)
            observed.append(observed_features)

            next_priors = engine.network.next_prior(outputs.clean.scene)
            for lane, prior in zip(lanes, next_priors.split(1), strict=True):
                done.append(lane._replace(prior=None))
                if lane.place + 1 < len(lane.chain.starts):
                    waiting.appendleft(_Lane(lane.chain, lane.place + 1, prior))
            progress.update(len(lanes))
    return _with_priors(done, torch.cat(priors), torch.cat(observed))


def _read_moment(lane: _Lane) -> Moment:
    recording, starts = lane.chain
    recorded = recording.data.chunk(recording.episode, starts[lane.place])
    return Moment(recorded.images, recorded.state, recorded.instruction, lane.prior)


def _with_priors(
    lanes: Sequence[_Lane], priors: Float[Tensor, "chunk feature"], observed: Float[Tensor, "chunk observed"]
) -> Replayed:
    """Labels the chunks, and leaves out those that began a chain."""
    # By name alone: two stores may well have been built from the same episodes.
    numbers: dict[str, int] = {}
    episodes = []
    is_held_out = []
    for lane in lanes:
        recording = lane.chain.recording
        episodes.append(numbers.setdefault(recording.episode.name, len(numbers)))
        is_held_out.append(recording.is_held_out)
    places = torch.tensor([lane.place for lane in lanes])
    has_prior = places > 0
    return Replayed(
        priors=priors[has_prior],
        observed=observed[has_prior],
        episode=torch.tensor(episodes)[has_prior],
        is_held_out=torch.tensor(is_held_out)[has_prior],
        is_first_prior=places[has_prior] == 1,
    )
