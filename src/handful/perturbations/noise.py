"""Gaussian noise: addition, estimation and removal. Images are [N, 3, H, W] in [0, 1]."""

import torch
import torch.nn.functional as F
from torch import Tensor

# An orthonormal change of basis: luminance, then two chrominance channels.
_OPPONENT_COLOR_BASIS = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]), dim=1)
# The fraction of white noise's standard deviation in each band of the pyramid.
_BAND_GAINS = (0.8, 0.273, 0.12, 0.058)
_SHRINKAGE = 1.3
# The denoising strength rises from 0 to 1 between these noise levels, so clean images are unchanged.
_RAMP_SIGMAS = (0.03, 0.05)
_MIN_IMAGE_SIZE = 128  # In smaller images, detail cannot be distinguished from noise.


def add_noise(images: Tensor, sigma: float, generator: torch.Generator | None = None) -> Tensor:
    noise = torch.randn(images.shape, generator=generator, device=(generator or images).device)
    return (images + sigma * noise.to(images.device)).clamp(0, 1)


def estimate_noise_level(images: Tensor) -> Tensor:
    """Return the noise's standard deviation [N], from the finest Haar band of the chrominance.

    Natural images have little energy in that band.
    """
    row_differences = images[..., 0:-1:2, :] - images[..., 1::2, :]
    diagonal_band = row_differences[..., 0:-1:2] - row_differences[..., 1::2]
    chrominance = _mix_channels(diagonal_band, _OPPONENT_COLOR_BASIS[1:]) / 2
    return chrominance.abs().mean((2, 3)).amin(1) * (torch.pi / 2) ** 0.5


def denoise_images(images: Tensor) -> Tensor:
    """Shrink each band of an undecimated pyramid where its local energy does not exceed the noise's."""
    if min(images.shape[-2:]) < _MIN_IMAGE_SIZE:
        return images
    sigma = estimate_noise_level(images).view(-1, 1, 1, 1)
    strength = ((sigma - _RAMP_SIGMAS[0]) / (_RAMP_SIGMAS[1] - _RAMP_SIGMAS[0])).clamp(0, 1)
    if not torch.compiler.is_exporting() and not torch.jit.is_tracing() and not strength.any():
        return images
    coarse = _mix_channels(images, _OPPONENT_COLOR_BASIS)
    estimated_noise = torch.zeros_like(coarse)
    for level, gain in enumerate(_BAND_GAINS):
        fine, coarse = coarse, _apply_binomial_filter(coarse, 2**level)
        band = fine - coarse
        energy = _apply_binomial_filter(_apply_binomial_filter(band.square(), 2**level), 2 ** (level + 1))
        noise_fraction = (_SHRINKAGE * (gain * sigma) ** 2 / (energy + 1e-8)).clamp(max=1)
        estimated_noise = estimated_noise + band * noise_fraction
    return (images - strength * _mix_channels(estimated_noise, _OPPONENT_COLOR_BASIS.T)).clamp(0, 1)


def _mix_channels(images: Tensor, matrix: Tensor) -> Tensor:
    return torch.einsum("oc,nchw->nohw", matrix.to(images.device), images)


def _apply_binomial_filter(images: Tensor, dilation: int) -> Tensor:
    """Convolve with the kernel [1, 2, 1] / 4 along both axes, at the given `dilation`."""
    padded = F.pad(images, (dilation,) * 4, mode="reflect")
    span = 2 * dilation
    rows = (padded[..., :-span, :] + padded[..., span:, :]).add(padded[..., dilation:-dilation, :], alpha=2)
    return (rows[..., :-span] + rows[..., span:]).add(rows[..., dilation:-dilation], alpha=2) / 16
