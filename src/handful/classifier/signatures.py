"""Signatures: small feature maps whose correlation identifies repeated shots of one object."""

from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from handful.encoders.encoder import FEATURE_MAP_SIZE

SIGNATURE_SHAPE = (96, FEATURE_MAP_SIZE, FEATURE_MAP_SIZE)  # 6,144 bytes in int8.
_LEVELS_PER_STD = 24
_SHIFTS = (-1.0, -0.5, 0.0, 0.5, 1.0)  # In cells, along each axis.
_SHARPENING = 0.7  # The fraction of the local mean that is subtracted.
_VARIANCE_FLOOR = 0.04  # As a fraction of the mean variance.


def compute_signatures(feature_maps: Tensor) -> Tensor:
    """Pool maps [N, C, H, W] to SIGNATURE_SHAPE, centre each channel, and round to the range of int8."""
    pooled = F.adaptive_avg_pool3d(feature_maps.float()[:, None], SIGNATURE_SHAPE)[:, 0]
    centred = pooled - pooled.mean((2, 3), keepdim=True)
    std = centred.square().mean((1, 2, 3), keepdim=True).sqrt().clamp_min(1e-6)
    return (_LEVELS_PER_STD * centred / std).round().clamp(-127, 127)


@dataclass(frozen=True)
class SignatureWhitener:
    """Removes what all images of a task share, so that only an object's own detail correlates."""

    mean: Tensor  # [C, H, W]
    matrix: Tensor  # [C, C]

    @classmethod
    def fit(cls, signatures: Tensor, weights: Tensor) -> Self:
        """Fit on `signatures` [N, C, H, W] with relative `weights` [N]."""
        weights = weights / weights.sum()
        mean = torch.tensordot(weights, signatures.float(), 1)
        tokens = (
            (_sharpen_maps(signatures - mean) * weights.sqrt().view(-1, 1, 1, 1)).transpose(0, 1).flatten(1)
        )
        variances, directions = torch.linalg.eigh(tokens @ tokens.T)
        return cls(mean, (directions * (variances + _VARIANCE_FLOOR * variances.mean() + 1e-6).rsqrt()).T)

    def transform(self, signatures: Tensor) -> Tensor:
        """Return whitened maps [N, C, H * W] of unit norm."""
        whitened = self.matrix @ _sharpen_maps(signatures - self.mean).flatten(2)
        return F.normalize(whitened.flatten(1)).view_as(whitened)


def correlate_aligned(maps: Tensor, candidates: Tensor) -> Tensor:
    """Return the cosine [N, K] of maps [N, C, P] and candidates [N, K, C, P] at their best relative shift.

    Each cosine is over the overlap of the two maps. All shifts are read from one Gram matrix of positions.
    """
    shifts, shift_grams, overlaps = _build_shift_operators()
    products = (candidates.mT @ maps[:, None]).flatten(2) @ shifts.T
    shifted_energy = (maps.mT @ maps).flatten(1) @ shift_grams.T
    overlap_energy = candidates.square().sum(2) @ overlaps.T
    return (products * (shifted_energy[:, None] * overlap_energy).clamp_min(1e-12).rsqrt()).amax(2)


@cache
@torch.inference_mode(False)
def _build_shift_operators() -> tuple[Tensor, Tensor, Tensor]:
    """Return each shift's bilinear matrix S [P * P], its Gram matrix S'S [P * P] and its valid rows [P]."""
    cells = torch.arange(FEATURE_MAP_SIZE)
    sources = cells + torch.tensor(_SHIFTS)[:, None]
    is_inside = (sources >= 0) & (sources <= cells[-1])
    along_axis = (1 - (sources[..., None] - cells).abs()).clamp_min(0) * is_inside[..., None]
    shifts = torch.stack([torch.kron(rows, columns) for rows in along_axis for columns in along_axis])
    return shifts.flatten(1), (shifts.mT @ shifts).flatten(1), shifts.sum(2)


def _sharpen_maps(maps: Tensor) -> Tensor:
    return maps - _SHARPENING * F.avg_pool2d(maps, 3, 1, 1, count_include_pad=False)
