import torch

from evoscene_schemas.pca import Palette


def test_like_tokens_get_like_colours_in_their_places():
    torch.manual_seed(0)
    regions = torch.tensor([[0, 0, 1], [2, 3, 3]])
    features = torch.randn(4, 64)[regions.flatten()] + 0.01 * torch.randn(5, 6, 64)
    colours = Palette.fit(features).paint(features, (2, 3)).float()
    distances = torch.cdist(colours[0].flatten(0, 1), colours[4].flatten(0, 1))
    same = regions.flatten()[:, None] == regions.flatten()
    assert distances[same].max() < 10 < 100 < distances[~same].min()


def test_constant_and_narrow_features_can_be_painted():
    assert Palette.fit(torch.ones(4, 2)).paint(torch.ones(4, 2), (2, 2)).tolist() == [[[0, 0, 0]] * 2] * 2
