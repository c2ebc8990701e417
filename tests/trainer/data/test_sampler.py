from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from evoscene_trainer.data.sampler import LaneSampler, Starts
from evoscene_trainer.runs.record import Position

EPISODES = st.lists(st.lists(st.integers(0, 9).map(bool), min_size=1, max_size=40), min_size=1, max_size=5)
SIZES = st.fixed_dictionaries(
    {"spacing": st.integers(1, 50), "lanes": st.integers(1, 70), "unroll": st.integers(1, 5), "seed": st.integers(0, 9)}
)


def starts_of(episodes):
    lengths = [len(episode) for episode in episodes]
    return Starts(np.concatenate(episodes), np.repeat(np.cumsum(lengths) - 1, lengths))


def chains_of(episodes, spacing):
    """By walking each episode."""
    chains, first = [], 0
    for episode in episodes:
        for phase in range(spacing):
            chains.append([])
            for frame in range(phase, len(episode), spacing):
                if episode[frame]:
                    chains[-1].append(first + frame)
                else:
                    chains.append([])
        first += len(episode)
    return sorted(chain for chain in chains if chain)


def play(lanes, steps):
    """Each chain as (store, rows), in the order in which they were begun."""
    chains, current = [], {}
    for indices in (lanes.next_step() for _ in range(steps)):
        for (turn, lane), row in np.ndenumerate(indices.row):
            if indices.is_chain_start[turn, lane]:
                current[lane] = (indices.source[turn, lane], [])
                chains.append(current[lane])
            assert current[lane][0] == indices.source[turn, lane]
            current[lane][1].append(row)
    return chains


@given(st.lists(EPISODES, min_size=1, max_size=2), SIZES)
def test_every_usable_start_is_dealt_once_per_epoch_in_whole_chains(stores, sizes):
    assume(any(any(map(any, episodes)) for episodes in stores))
    starts = [starts_of(episodes) for episodes in stores]
    turns = 3 * sum(rows.usable.sum() for rows in starts) // sizes["lanes"] + 130
    dealt = play(LaneSampler(starts, **sizes), turns // sizes["unroll"] + 1)
    for source, episodes in enumerate(stores):
        expected, own = chains_of(episodes, sizes["spacing"]), [rows for store, rows in dealt if store == source]
        for epoch in (0, 1):
            chains = own[epoch * len(expected) : (epoch + 1) * len(expected)]
            assert sorted(chains) == expected
            assert sorted(row for chain in chains for row in chain) == np.flatnonzero(starts[source].usable).tolist()
        assert bool(own) == bool(expected)


@given(EPISODES, SIZES, st.integers(1, 12))
def test_a_saved_position_continues_the_same_order(episodes, sizes, steps):
    assume(any(map(any, episodes)))
    starts = [starts_of(episodes), starts_of([[True] * 7])]
    unbroken = LaneSampler(starts, **sizes)
    saved = [unbroken.next_step() for _ in range(steps)][-1].after.model_dump_json()
    resumed = LaneSampler(starts, **sizes, position=Position.model_validate_json(saved))
    for _ in range(5):
        np.testing.assert_equal(resumed.next_step()[:3], unbroken.next_step()[:3])


def test_epochs_and_seeds_shuffle_differently():
    starts = [starts_of([[True]] * 50)]
    orders = [LaneSampler(starts, spacing=1, lanes=50, unroll=2, seed=seed).next_step().row.tolist() for seed in (0, 1)]
    assert len({tuple(epoch) for order in orders for epoch in order}) == 4


@pytest.mark.parametrize(("weights", "share"), [(None, 600 / 630), ((1, 3), 0.25)])
def test_weights_are_shares_of_the_chunks_whatever_the_chains_lengths(weights, share):
    starts = [starts_of([[True] * 200] * 3), starts_of([[True] * 10] * 3)]
    lanes = LaneSampler(starts, spacing=10, lanes=8, unroll=4, seed=0, weights=weights)
    counts = Counter(source for _ in range(500) for source in lanes.next_step().source.flat)
    assert counts[0] / counts.total() == pytest.approx(share, abs=0.01)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=12), SIZES, st.integers(1, 14), st.integers(1, 9))
def test_a_window_limits_the_shards_in_play_and_still_deals_every_start_once_per_epoch(lengths, sizes, window, steps):
    episodes, ends = [[True] * length for length in lengths], np.cumsum(lengths)
    starts = [starts_of(episodes)._replace(cuts=[0, *ends[:-1]], window=window)]
    expected = chains_of(episodes, sizes["spacing"])
    dealt = play(LaneSampler(starts, **sizes), (40 * sum(lengths) // sizes["lanes"] + 130) // sizes["unroll"])
    # Teams finish their hands at different times, so epochs overlap; but a shard is never left half dealt.
    counts = Counter(chain[0] for _, chain in dealt)
    by_shard = {
        shard: [counts[c[0]] for c in expected if ends.searchsorted(c[0], "right") == shard]
        for shard in range(len(ends))
    }
    assert all(max(found) - min(found) <= min(window, sizes["lanes"]) for found in by_shard.values())
    assert max(counts.values()) - min(counts[chain[0]] for chain in expected) <= min(window, sizes["lanes"])

    alone = play(LaneSampler(starts, **sizes | {"lanes": 1, "unroll": sum(lengths)}), 2)
    for epoch in (alone[: len(expected)], alone[len(expected) :]):
        assert sorted(chain for _, chain in epoch) == expected
        shards = [ends.searchsorted(chain[0], "right") for _, chain in epoch]
        assert all(len(set(shards[: at + 1]) & set(shards[at:])) <= window for at in range(len(shards)))

    unbroken = LaneSampler(starts, **sizes)
    saved = [unbroken.next_step() for _ in range(steps)][-1].after.model_dump_json()
    resumed = LaneSampler(starts, **sizes, position=Position.model_validate_json(saved))
    assert all(np.array_equal(resumed.next_step().row, unbroken.next_step().row) for _ in range(5))
