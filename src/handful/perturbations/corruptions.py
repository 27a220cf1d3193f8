"""Natural perturbations of images [N, 3, H, W] in [0, 1]. A strength of 0 is the identity."""

import io
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Generator, Tensor

from handful.perturbations.noise import add_noise

_FOG_OCTAVE_COUNT = 4
_FOG_BRIGHTNESS = 0.85


def apply_blur(images: Tensor, sigma: float, _: Generator | None = None) -> Tensor:
    """Apply a Gaussian filter with a standard deviation of `sigma` pixels, and replicate padding."""
    radius = math.ceil(4 * sigma)
    kernel = (-(torch.arange(-radius, radius + 1) / max(sigma, 1e-6)).square() / 2).softmax(0).to(images)
    padded = F.pad(images, (radius,) * 4, mode="replicate")
    blurred_rows = F.conv2d(padded, kernel.expand(3, 1, 1, -1), groups=3)
    return F.conv2d(blurred_rows, kernel[:, None].expand(3, 1, -1, 1), groups=3).clamp(0, 1)


def compress_jpeg(images: Tensor, strength: float, _: Generator | None = None) -> Tensor:
    """Encode and decode as JPEG at the quality 100 * (1 - strength)."""
    if not strength:
        return images
    decoded_images = []
    for pixels in images.mul(255).round().byte().permute(0, 2, 3, 1).cpu().numpy():
        Image.fromarray(pixels).save(
            stream := io.BytesIO(), "JPEG", quality=max(1, round(100 * (1 - strength)))
        )
        decoded_images.append(np.asarray(Image.open(stream)))
    return torch.from_numpy(np.stack(decoded_images)).permute(0, 3, 1, 2).to(images) / 255


def reduce_contrast(images: Tensor, strength: float, _: Generator | None = None) -> Tensor:
    """Interpolate each pixel toward its image's mean, by the fraction `strength`."""
    return images.lerp(images.mean((1, 2, 3), keepdim=True), strength)


def add_fog(images: Tensor, opacity: float, generator: Generator | None = None) -> Tensor:
    """Blend with light grey, by a fractal noise pattern from `opacity / 2` to `opacity`."""
    density = torch.zeros(len(images), 1, *images.shape[2:])
    for octave in range(_FOG_OCTAVE_COUNT):
        grid = torch.rand(len(images), 1, 2**octave + 1, 2**octave + 1, generator=generator)
        density += F.interpolate(grid, images.shape[2:], mode="bilinear", align_corners=True) / 2**octave
    density -= density.amin((2, 3), keepdim=True)
    density /= density.amax((2, 3), keepdim=True).clamp_min(1e-6)
    return images.lerp(images.new_tensor(_FOG_BRIGHTNESS), opacity * (1 + density.to(images)) / 2)


@dataclass(frozen=True)
class Corruption:
    apply: Callable[[Tensor, float, Generator | None], Tensor]
    strength_name: str
    strengths: tuple[float, ...]  # The default values of a sweep.
    limit: float = 1.0  # The maximum strength.


CORRUPTIONS = {
    "noise": Corruption(add_noise, "sigma", (0.05, 0.1, 0.15, 0.2, 0.25, 0.3)),
    "blur": Corruption(apply_blur, "sigma in pixels", (0.5, 1, 1.5, 2, 3), limit=32),
    "jpeg": Corruption(compress_jpeg, "quality lost", (0.2, 0.4, 0.6, 0.8, 0.9)),
    "contrast": Corruption(reduce_contrast, "contrast lost", (0.2, 0.4, 0.6, 0.8, 0.9)),
    "fog": Corruption(add_fog, "opacity", (0.2, 0.4, 0.6, 0.8, 1)),
}
