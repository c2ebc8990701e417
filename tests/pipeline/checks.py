import numpy as np

from testkit.sources import band_colour, frame_number


def shown(store, episode, view=0):
    """The number that each of an episode's frames shows."""
    return [frame_number(store.sample(episode.name, t).images[view]) for t in range(episode.length)]


def assert_holds(store, takes, views=3):
    """Every row has its own frame from each camera, in true colour, with its state and the next row as its action."""
    assert [episode.length for episode in store.episodes] == [one.length for one in takes]
    for episode, one in zip(store.episodes, takes, strict=True):
        for t in range(one.length):
            sample = store.sample(episode.name, t)
            expected = frame_number(one.images[t, 0].transpose(2, 0, 1)[:, :, np.arange(48) * 4 // 3])
            assert [frame_number(image) for image in sample.images] == [expected] * views
            assert [band_colour(image) for image in sample.images] == list(range(views))
            assert np.array_equal(sample.state[: one.joints.shape[1]], one.joints[t])
            assert np.array_equal(sample.actions[0, : one.joints.shape[1]], one.joints[t + 1])
