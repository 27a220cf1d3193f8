"""Projective warps."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import functional as vision

from handful import HandfulError
from handful.perturbations.warps import CORNERS, WarpConfig, solve_homographies, warp_images

generators = st.integers(0, 9999).map(lambda seed: torch.Generator().manual_seed(seed))


def transform_points(homography, points):
    homogeneous = np.c_[points, np.ones(len(points))] @ homography.double().numpy().T
    return homogeneous[:, :2] / homogeneous[:, 2:]


@given(generators)
def test_homography_maps_corners_to_targets(generator):
    corners = CORNERS + 0.5 * (torch.rand(3, 4, 2, generator=generator) - 0.5)
    for homography, expected in zip(solve_homographies(corners), corners, strict=True):
        np.testing.assert_allclose(transform_points(homography, CORNERS), expected, atol=1e-5)
        assert homography[2, 2] == 1


def test_warp_matches_rotation_and_downscaling():
    images = torch.rand(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    rotated = warp_images(images, solve_homographies(CORNERS.roll(-1, 0)[None]))
    torch.testing.assert_close(rotated, images.rot90(-1, (2, 3)))
    expected = torch.full_like(images, 0.5)
    expected[..., 4:12, 4:12] = torch.nn.functional.avg_pool2d(images, 2)
    torch.testing.assert_close(warp_images(images, solve_homographies(CORNERS[None] / 2)), expected)


@given(generators)
def test_warp_matches_torchvision_perspective(generator):
    images, homographies = torch.rand(1, 3, 24, 32, generator=generator), WarpConfig().sample(1, generator)
    start, end = (
        (points + 1) * [16, 12] for points in (CORNERS.numpy(), transform_points(homographies[0], CORNERS))
    )
    expected = vision.perspective(images - 0.5, start.tolist(), end.tolist(), fill=None) + 0.5
    torch.testing.assert_close(warp_images(images, homographies), expected, atol=1e-3, rtol=0)


@given(generators)
def test_regression_target_predicts_warped_marker_position(generator):
    config, image_size = WarpConfig(), 128
    coefficients = config.sample(50_000, torch.Generator().manual_seed(1)).flatten(1)[:, :8]
    homographies = config.sample(1, generator)
    decoded = torch.cat(
        [config.compute_targets(homographies)[0] * coefficients.std(0) + coefficients.mean(0), torch.ones(1)]
    ).view(3, 3)
    image = torch.full((1, 3, image_size, image_size), 0.5)
    image[..., 46:50, 78:82] = 1  # Around (0.25, -0.25).
    marker_weights = (warp_images(image, homographies)[0, 0] - 0.5).numpy()
    rows, columns = (np.indices(marker_weights.shape) + 0.5) * 2 / image_size - 1
    centroid = [
        (marker_weights * coordinates).sum() / marker_weights.sum() for coordinates in (columns, rows)
    ]
    np.testing.assert_allclose(centroid, transform_points(decoded, [[0.25, -0.25]])[0], atol=0.02)


def test_samples_cover_configured_ranges():
    torch.manual_seed(0)
    homographies = WarpConfig().sample(4000)
    corners = np.array([transform_points(homography, CORNERS) for homography in homographies])
    assert (np.abs(corners).min(), np.abs(corners).max()) == pytest.approx((0.55, 1.45), abs=0.02)
    assert np.unique(np.sign(corners[:, 0]), axis=0, return_counts=True)[1] == pytest.approx(
        [1000] * 4, rel=0.1
    )
    stds, means = torch.std_mean(WarpConfig().compute_targets(homographies), 0)
    assert means.abs().max() < 0.06
    assert (stds - 1).abs().max() < 0.06


def test_config_that_folds_image_is_rejected():
    with pytest.raises(HandfulError, match=r"does not fold, got shift=0\.2 and scale=0\.2"):
        WarpConfig(shift=0.2)
