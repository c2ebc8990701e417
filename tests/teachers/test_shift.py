import pytest
import torch
from safetensors.torch import load_file

from evoscene_teachers.networks.moge_decoder import view_plane
from evoscene_teachers.networks.shift import ShiftSolver
from testkit.seeded import noise
from testkit.teachers import GOLDEN

UV = view_plane(64).flatten(1)
ALL = torch.ones(1, 64 * 64, dtype=torch.bool)


def slanted_table(relief, jitter, shift=0.3):
    """Points as MoGe-2 would give them for a plane about 1.5 m away, through a lens of focal length 0.9."""
    depth = 1.5 * torch.exp(relief * (UV[0] + 0.5 * UV[1]))
    points = torch.cat([UV * depth / 0.9, depth[None] - shift])
    return (points * (1 + jitter * noise("table", points.shape)))[None]


def test_upstreams_six_cases_in_one_batch():
    golden = load_file(GOLDEN / "moge2-solve.golden.safetensors")
    points, uv = golden["points"].flatten(1, 2).mT, golden["uv"].flatten(0, 1).T
    shift = ShiftSolver()(points, uv, golden["mask"].flatten(1).bool())
    assert shift.tolist() == pytest.approx(golden["shift"].tolist(), abs=1e-5)


def test_the_true_shift_of_clean_points_is_found():
    assert ShiftSolver()(slanted_table(0.5, 0), UV, ALL).item() == pytest.approx(0.3, abs=1e-4)


# From scipy.optimize.least_squares(x0=0, ftol=1e-3, method="lm") of SciPy 1.16, which is upstream's call.
@pytest.mark.parametrize(
    ("relief", "jitter", "minpack"),
    [(0.002, 0.001, 1.1692), (0.002, 0.02, 82.8406), (0.02, 0.005, 0.5117), (0.1, 0.02, 0.434)],
)
def test_a_nearly_flat_view_stops_where_upstream_stops(relief, jitter, minpack):
    assert ShiftSolver()(slanted_table(relief, jitter), UV, ALL).item() == pytest.approx(minpack, rel=1e-3)


def test_masked_out_samples_may_hold_anything():
    points, mask = slanted_table(0.5, 0), ALL.clone()
    points[..., :500], points[..., 500:900], mask[:, :900] = torch.nan, torch.inf, False
    assert ShiftSolver()(points, UV, mask).item() == pytest.approx(0.3, abs=1e-4)


def test_views_with_nothing_to_solve_keep_a_shift_of_zero():
    on_the_axis = slanted_table(0.5, 0) * torch.tensor([0, 0, 1])[:, None]
    shift = ShiftSolver()(torch.cat([slanted_table(0.5, 0), on_the_axis]), UV, torch.cat([~ALL, ALL]))
    assert shift.tolist() == [0, 0]
