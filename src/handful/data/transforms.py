"""Resizing, on NumPy arrays and on tensors, and the conversion of bytes to floats.

The filter is bicubic with antialiasing, as in Pillow. An image of at most a quarter of the target size gets
Lanczos-5 instead, since shorter filters leave a grid that a vision transformer sees: on CIFAR-FS validation
classes at one shot, bilinear costs the default encoder 9 points and bicubic 0.7. For miniImageNet's 84
pixels, bicubic is better.

Model files hold features and pixel hashes of resized images, so these results must not change.
"""

from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

if TYPE_CHECKING:
    from torch import Tensor

_MIN_LANCZOS_FACTOR = 4
_LANCZOS_LOBES = 5


def resize_pixels(image: Image.Image, size: int) -> NDArray[np.uint8]:
    """Return a decoded RGB image as bytes [size, size, 3]."""
    if not _needs_lanczos(max(image.size), size):  # Pillow applies the same filter without a float copy.
        return np.array(image.resize((size, size), Image.Resampling.BICUBIC, reducing_gap=3.0))
    planes = np.ascontiguousarray(np.asarray(image).transpose(2, 0, 1), np.float32)
    return np.ascontiguousarray(_resample(np, planes, size, 255, True).transpose(1, 2, 0), np.uint8)


def resize_images(images: "Tensor", size: int, round_enlarged: bool = False) -> "Tensor":
    """Return images [N, 3, H, W] in [0, 1] as [N, 3, size, size], differentiably.

    With `round_enlarged`, a Lanczos result is rounded to 8 bits like a decoded file. It is so smooth that
    an encoder is sensitive to that rounding.
    """
    import torch

    # A length is symbolic in an export.
    if all(isinstance(length, int) and length == size for length in images.shape[-2:]):
        return images
    return _resample(torch, images, size, 1, round_enlarged)


def convert_to_float(pixels: "Tensor") -> "Tensor":
    """Return bytes [N, H, W, 3] as floats [N, 3, H, W] in [0, 1]."""
    return pixels.permute(0, 3, 1, 2).contiguous().float().div_(255)


def _resample(xp: ModuleType, planes: Any, size: int, max_value: int, round_enlarged: bool) -> Any:
    """Resize `planes` [..., H, W] in [0, `max_value`] with the array library `xp`.

    There is no branch on the shape, so one exported graph serves every input size.
    """
    is_numpy = xp is np
    options = {"dtype": xp.float64 if is_numpy else xp.float32, "device": planes.device}
    rows, columns, outputs = (xp.arange(length, **options) + 0.5 for length in (*planes.shape[-2:], size))
    use_lanczos = _needs_lanczos(xp.maximum(rows[-1], columns[-1]) + 0.5, size)

    def compute_weights(centers: Any) -> Any:
        input_size = centers[-1] + 0.5
        offsets = (outputs * input_size / size - 0.5)[:, None] - (centers - 0.5)
        lanczos = xp.sinc(offsets) * xp.sinc(offsets / _LANCZOS_LOBES) * (abs(offsets) < _LANCZOS_LOBES)
        x = abs(offsets / (input_size / size).clip(min=1)).clip(max=2)
        cubic = xp.where(
            x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
        )  # Keys, a = -0.5.
        weights = xp.where(use_lanczos, lanczos, cubic)
        weights = weights / weights.sum(1)[:, None]
        return weights.astype(planes.dtype) if is_numpy else weights.to(planes.dtype)

    resized = (compute_weights(rows) @ planes @ compute_weights(columns).T).clip(0, max_value)
    if not round_enlarged:
        return resized
    rounded = (resized * (255 / max_value)).round() / (255 / max_value)
    return rounded if is_numpy else resized + use_lanczos * (rounded - resized).detach()


def _needs_lanczos(longer_side: Any, size: int) -> Any:
    return _MIN_LANCZOS_FACTOR * longer_side <= size
