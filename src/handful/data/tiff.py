"""TIFF files that Pillow misreads: high-depth, planar, floating point, or with channels on several pages."""

import logging
import math
from typing import IO, Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from handful.data.intensity import HighDepthImage, IntensityScale, scale_alpha

_MAX_CHANNELS = 3
_DEFAULT_NO_DATA, _MAX_MAGNITUDE = (
    -9999.0,
    1e30,
)  # Many files mark missing pixels without declaring the value.
_GRAY_MODES = {PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE}
_ALPHA_TYPES = {EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA}

logging.getLogger("tifffile").addHandler(logging.NullHandler())


class TiffReader:
    """The first plane of a TIFF file's first series, with all of its channels."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._file = tifffile.TiffFile(stream)
        self._series: Any = self._file.series[0]
        self._page: Any = self._series.keyframe
        self.width, self.height = self._page.imagewidth, self._page.imagelength
        self.orientation = self._page.tags.valueof("Orientation")
        # The axes that run over pages, of which only the channels are read.
        axis_count = max(0, self._series.axes.find("Y") - self._page.axes.index("Y"))
        axes, shape = self._series.axes[:axis_count], self._series.shape[:axis_count]
        self._page_indices = [0]
        if "C" in axes and self._page.samplesperpixel == 1:
            stride = math.prod(shape[axes.index("C") + 1 :])
            self._page_indices = [stride * channel for channel in range(shape[axes.index("C")])]

    @property
    def is_pillow_compatible(self) -> bool:
        """Return whether Pillow reads it correctly."""
        page = self._page
        if page.photometric not in {*_GRAY_MODES, PHOTOMETRIC.RGB}:
            return True
        has_bytes = page.dtype is not None and page.dtype.char in "B?"
        has_simple_samples = page.samplesperpixel == 1 or (
            page.photometric not in _GRAY_MODES and page.samplesperpixel <= 4
        )
        return has_bytes and has_simple_samples and len(self._page_indices) == 1

    @property
    def has_unread_planes(self) -> bool:
        page = self._page
        has_other_series = any(not series.keyframe.is_reduced for series in self._file.series[1:])
        has_other_bands = (
            page.photometric not in _GRAY_MODES
            and page.samplesperpixel > 3
            and bool(set(page.extrasamples) - _ALPHA_TYPES)
        )
        return has_other_series or has_other_bands or self._series.size > page.size * len(self._page_indices)

    def read_image(self) -> Image.Image | HighDepthImage:
        page = self._page
        has_alpha = bool(page.extrasamples) and page.extrasamples[-1] in _ALPHA_TYPES
        channel_count = len(self._page_indices) * page.samplesperpixel - has_alpha
        if channel_count > _MAX_CHANNELS and (page.photometric in _GRAY_MODES or channel_count > 4):
            raise ValueError(
                f"it has {channel_count} bands or channels, and at most {_MAX_CHANNELS} can be read; "
                "save the relevant ones as an RGB file"
            )
        samples = self._read_samples()
        values, alpha = (
            samples[..., : min(channel_count, 3)],
            scale_alpha(samples[..., -1]) if has_alpha else None,
        )
        if alpha is not None and page.extrasamples[-1] == EXTRASAMPLE.ASSOCALPHA:
            values = (values * (255 / alpha.clip(1)[..., None])).astype(values.dtype)
        if channel_count == 2:  # The second channel fills green and blue.
            values = values[..., [0, 1, 1]]
        values = values[..., 0] if channel_count == 1 else values
        image = HighDepthImage(
            values, alpha, self._find_no_data(values), page.photometric == PHOTOMETRIC.MINISWHITE
        )
        if values.dtype == np.uint8:
            return image.convert_to_bytes(IntensityScale(0, 255))
        return image

    def _read_samples(self) -> NDArray[Any]:
        """Return the samples [H, W, C]."""
        if len(self._page_indices) == 1:
            samples = self._page.asarray(squeeze=False)[:, 0]  # [separate, H, W, contiguous]
        else:
            samples = self._file.asarray(key=self._page_indices, series=0).reshape(
                -1, self.height, self.width, 1
            )
        if samples.dtype.kind == "c":
            raise ValueError("its samples are complex numbers")
        return np.moveaxis(samples, 0, 2).reshape(self.height, self.width, -1)

    def _find_no_data(self, values: NDArray[Any]) -> NDArray[np.bool_] | None:
        declared = self._page.tags.valueof("GDAL_NODATA")
        mask = values == (_DEFAULT_NO_DATA if declared is None else float(declared.replace(",", ".")))
        if values.dtype.kind == "f":
            mask |= ~(np.abs(values) < np.float32(_MAX_MAGNITUDE))
        return mask if mask.any() else None
