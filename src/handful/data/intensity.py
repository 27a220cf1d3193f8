"""Bit depths, colour modes and transparency, reduced to 8-bit RGB."""

import io
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

BACKGROUND = (255, 255, 255)
_WHITE_LEVELS = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))
_LOW_SIGNAL_LEVEL = 64
_PIXELS_PER_OUTLIER, _MIN_PIXELS_FOR_OUTLIERS = 10_000, 1_000


class IntensityScale(NamedTuple):
    """The values of high-depth images that become black and white."""

    black: float
    white: float
    is_float: bool = False  # Whether it also serves float images that lie in [0, 1].


PER_FILE_SCALE = IntensityScale(0, 0)  # Each image is scaled on its own, and no scale is learnt.


@dataclass(frozen=True)
class HighDepthImage:
    """An image whose values are not bytes."""

    values: NDArray[Any]  # [H, W] or [H, W, 3]
    alpha: NDArray[np.uint8] | None = None
    no_data_mask: NDArray[np.bool_] | None = None  # In the shape of `values`.
    is_inverted: bool = False

    def measure_range(self) -> IntensityScale | None:
        """Return the range without dead and hot pixels, or None for a float image in [0, 1]."""
        values = self._select_valid().ravel()
        if not values.size or self._is_unit_range(values.min(), values.max()):
            return None
        outlier_count = math.ceil(values.size / _PIXELS_PER_OUTLIER) * (
            values.size >= _MIN_PIXELS_FOR_OUTLIERS
        )
        low, high = np.partition(values, (outlier_count, values.size - 1 - outlier_count))[
            [outlier_count, -1 - outlier_count]
        ]
        if low == high:  # The outliers are the image's only content.
            low, high = values.min(), values.max()
        return IntensityScale(float(low), float(high), values.dtype.kind == "f")

    def convert_to_bytes(self, scale: IntensityScale | None) -> Image.Image:
        valid = self._select_valid()
        low, high = (float(valid.min()), float(valid.max())) if valid.size else (0.0, 0.0)
        if scale and scale != PER_FILE_SCALE and (scale.is_float or not self._is_unit_range(low, high)):
            black, white = scale.black, scale.white
        else:
            black, white = self._select_own_range(low, high)
        if (black, white, self.values.ndim, self.values.dtype.char) == (0, _WHITE_LEVELS[-1], 3, "H"):
            intensities = (self.values >> 8).astype(np.float32)  # As Pillow reduces 16-bit colour.
        else:
            with np.errstate(over="ignore", invalid="ignore"):
                intensities = self.values.astype(np.float32) - np.float32(black)
                intensities *= 255 / (white - black or 1)
        if self.no_data_mask is not None:
            intensities[self.no_data_mask] = intensities[~self.no_data_mask].mean() if valid.size else 0
        pixels = np.rint(intensities, out=intensities).clip(0, 255, out=intensities).astype(np.uint8)
        pixels = 255 - pixels if self.is_inverted else pixels
        return Image.fromarray(pixels if self.alpha is None else np.dstack([pixels, self.alpha]))

    def _select_valid(self) -> NDArray[Any]:
        return self.values if self.no_data_mask is None else self.values[~self.no_data_mask]

    def _is_unit_range(self, low: float, high: float) -> bool:
        return self.values.dtype.kind in "fb" and low >= 0 and high <= 1

    def _select_own_range(self, low: float, high: float) -> tuple[float, float]:
        """Return the smallest standard range that holds the values. Stretch very low or unusual values."""
        if self._is_unit_range(low, high):
            return 0, 1
        if low < 0 or high > _WHITE_LEVELS[-1]:
            return low, high
        if self.values.dtype.kind in "ui" and self.values.itemsize <= 4 and high < _LOW_SIGNAL_LEVEL:
            return 0, high
        return 0, next(white for white in _WHITE_LEVELS if high <= white)


def fit_intensity_scale(ranges: Iterable[IntensityScale | None]) -> IntensityScale | None:
    """Return one scale that holds all `ranges`, or None if no image has a high depth."""
    if not (scales := [scale for scale in ranges if scale]):
        return None
    low, high = min(scale.black for scale in scales), max(scale.white for scale in scales)
    is_float = any(scale.is_float for scale in scales)
    if low < 0:
        return IntensityScale(low, max(high, 0), is_float)
    white_levels = (
        _WHITE_LEVELS
        if _LOW_SIGNAL_LEVEL <= high <= _WHITE_LEVELS[-1]
        else (2**bits - 1 for bits in range(1, 129))
    )
    return IntensityScale(0, next((white for white in white_levels if high <= white), high), is_float)


def describe_clipping(scale: IntensityScale | None, required: IntensityScale | None) -> list[str]:
    """Return a note if new examples, whose own scale is `required`, exceed a model's `scale`."""
    if not (scale and required) or (scale.black <= required.black and required.white <= scale.white):
        return []
    return [
        f"The new images need the range {required.black:g} to {required.white:g}, and are clipped to "
        f"the model's {scale.black:g} to {scale.white:g}. To avoid that, fit again on all examples."
    ]


def build_image(array: NDArray[Any]) -> Image.Image | HighDepthImage:
    """Return the image in `array` [H, W], [H, W, C] or [C, H, W], of integers or of floats in [0, 1]."""
    if array.ndim == 3 and array.shape[2] > 4 >= array.shape[0]:
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.dtype.kind not in "uifb" or not array.size or array.ndim not in {2, 3} or array.shape[2:] > (4,):
        raise ValueError(f"an array of shape {array.shape} and type {array.dtype} is not an image")
    if array.dtype.kind == "f":
        if not (array.min() >= -1e-3 and array.max() <= 1 + 1e-3):
            raise ValueError(
                "a float image must lie in [0, 1]; rescale it, or pass it as uint8, without normalisation"
            )
        array = array.clip(0, 1)
    if array.dtype == np.uint8:
        return Image.fromarray(array)
    if array.dtype.kind in "fb":
        return Image.fromarray(np.rint(array.astype(np.float32) * 255).astype(np.uint8))
    if array.shape[2:] in {(2,), (4,)}:
        return HighDepthImage(
            array[..., 0] if array.shape[2] == 2 else array[..., :3], scale_alpha(array[..., -1])
        )
    return HighDepthImage(array)


def scale_alpha(alpha: NDArray[Any]) -> NDArray[np.uint8]:
    """Return opacities [H, W] as bytes, by the smallest standard range that holds them."""
    white_levels = (1, *_WHITE_LEVELS) if alpha.dtype.kind == "f" else _WHITE_LEVELS
    white = next((white for white in white_levels if alpha.max() <= white), alpha.max())
    if white == _WHITE_LEVELS[-1] and alpha.dtype.kind == "u":
        return (alpha >> 8).astype(np.uint8)  # As Pillow does.
    return np.rint(np.nan_to_num(alpha * (255 / white))).clip(0, 255).astype(np.uint8)


def flatten_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # Viewers ignore a profile that is damaged or not for CMYK.
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        rgba_image = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", rgba_image.size, BACKGROUND)
        image.paste(rgba_image, mask=rgba_image)
    return image if image.mode == "RGB" else image.convert("RGB")
