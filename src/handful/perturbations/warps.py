"""Random projective warps, with the settings of AET (Zhang et al., 2019).

Points are (x, y), from (-1, -1) at an image's top left corner to (1, 1) at its bottom right. A homography
[3, 3] maps a point of the original, as the column (x, y, 1), to its coordinates in the warped image.
"""

from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from handful.errors import HandfulError

CORNERS = torch.tensor([[-1.0, -1.0], [1.0, -1.0], [1.0, 1.0], [-1.0, 1.0]])
COEFFICIENT_NAMES = ("h11", "h12", "h13", "h21", "h22", "h23", "h31", "h32")
_FILL_VALUE = 0.5
_MOMENT_SAMPLE_COUNT = 100_000


@dataclass(frozen=True)
class WarpConfig:
    """The distribution of the warps. Its fields are recipe keys."""

    scale: float = 0.2  # The maximum relative change of the image size.
    turns: bool = True  # Whether to rotate by a random multiple of 90 degrees.
    shift: float = 0.125  # The maximum offset of each corner coordinate, as a fraction of the image size.

    def __post_init__(self) -> None:
        if not (self.shift > 0 and self.scale + 4 * self.shift < 1):
            raise HandfulError(
                "shift must be above 0, and scale + 4 * shift below 1 so that the image does not fold, "
                f"got shift={self.shift} and scale={self.scale}"
            )

    def sample(self, count: int, generator: Generator | None = None) -> Tensor:
        """Return random homographies [count, 3, 3]."""
        factors = 1 + self.scale * (2 * torch.rand(count, 1, 1, generator=generator) - 1)
        quarter_turns = torch.randint(4 if self.turns else 1, (count, 1), generator=generator)
        shifts = 2 * self.shift * (2 * torch.rand(count, 4, 2, generator=generator) - 1)
        return solve_homographies(factors * CORNERS[(torch.arange(4) + quarter_turns) % 4] + shifts)

    def compute_targets(self, homographies: Tensor) -> Tensor:
        """Return the eight free coefficients [N, 8], standardised over this distribution."""
        std, mean = (moment.to(homographies) for moment in _estimate_moments(self))
        return (homographies.flatten(1)[:, :8] - mean) / std


@cache
def _estimate_moments(config: WarpConfig) -> tuple[Tensor, Tensor]:
    homographies = config.sample(_MOMENT_SAMPLE_COUNT, Generator().manual_seed(0))
    return torch.std_mean(homographies.flatten(1)[:, :8], 0)


def solve_homographies(corners: Tensor) -> Tensor:
    """Return the homographies that map CORNERS to `corners` [N, 4, 2], with 1 as their last coefficient."""
    matrices = _compute_basis_transform(corners) @ _compute_adjugate(
        _compute_basis_transform(CORNERS[None].to(corners))
    )
    return matrices / matrices[:, 2:, 2:]


def warp_images(images: Tensor, homographies: Tensor) -> Tensor:
    """Return `images` [N, 3, H, W] resampled bilinearly, with grey outside the source image."""
    target_points = F.affine_grid(
        torch.eye(2, 3).to(images)[None], [1, *images.shape[1:]], align_corners=False
    )
    source_points = (
        F.pad(target_points, (0, 1), value=1).flatten(1, 2) @ _compute_adjugate(homographies.to(images)).mT
    )
    grid = (source_points[..., :2] / source_points[..., 2:].clamp_min(1e-6)).unflatten(1, images.shape[2:])
    return F.grid_sample(images - _FILL_VALUE, grid, align_corners=False) + _FILL_VALUE


def _compute_basis_transform(corners: Tensor) -> Tensor:
    """Return the homographies from the projective basis, the three axes and (1, 1, 1), to `corners`."""
    points = F.pad(corners, (0, 1), value=1).mT
    return points[..., :3] * (_compute_adjugate(points[..., :3]) @ points[..., 3:]).mT


def _compute_adjugate(matrices: Tensor) -> Tensor:
    """Return the inverse times the determinant. A homography is invariant to that factor."""
    return torch.linalg.cross(matrices.mT.roll(-1, 1), matrices.mT.roll(-2, 1))
