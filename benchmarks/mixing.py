"""How many episodes the paper's batches hold under each shuffle window: `python -m benchmarks.mixing`."""

from itertools import islice

import numpy as np

from evoscene_trainer.data.sampler import LaneSampler, Starts

EPISODES, FRAMES, FRAMES_PER_SHARD = 17_050, 220, 440  # The 31 RoboTwin tasks at stride 1.


def main():
    rows = np.arange(EPISODES * FRAMES)
    starts = Starts(np.ones(len(rows), bool), rows // FRAMES * FRAMES + FRAMES - 1, rows[::FRAMES_PER_SHARD].tolist())
    for window in (8, 32, 64, 256, None):
        lanes = LaneSampler([starts._replace(window=window)], spacing=50, lanes=64, unroll=4, seed=0)
        episodes = [indices.row // FRAMES for indices in islice(lanes, 100)]
        in_one = np.mean([len(np.unique(step)) for step in episodes])
        print(f"window {window or 'none'}: {in_one:.0f} episodes in a step, {len(np.unique(episodes))} in 100 steps")


if __name__ == "__main__":
    main()
