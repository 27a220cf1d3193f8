"""Decoding of every image input to upright 8-bit RGB: from files, bytes, Pillow images and arrays."""

import hashlib
import io
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar, runtime_checkable

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from handful._utils.parallel import map_in_threads
from handful._utils.progress import track_progress
from handful.data.intensity import (
    HighDepthImage,
    IntensityScale,
    build_image,
    fit_intensity_scale,
    flatten_to_rgb,
)
from handful.data.transforms import resize_pixels
from handful.errors import UnreadableImageError, UnreadableImagesError, format_lines

if TYPE_CHECKING:
    from handful.data.tiff import TiffReader

R = TypeVar("R")

_SUFFIXES = "jpg jpeg jpe jfif mpo png apng webp bmp gif tif tiff avif heic heif hif ppm pgm pbm pnm jp2 j2k"
IMAGE_SUFFIXES = frozenset(f".{suffix}" for suffix in _SUFFIXES.split())
EMPTY_PATH_REASON = "the path is empty"
MAX_PIXELS = 150_000_000
_LARGE_IMAGE_PIXELS = 32_000_000
_MAX_IMAGES_PER_TASK, _MAX_PIXELS_PER_TASK = 64, 2**17
_THUMBNAIL_SIZE = 224
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF", "PPM", "JPEG2000")
_JPEG_FORMATS = {"JPEG", "MPO"}
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_DEPTH_OFFSET = 24
_JPEG_END = b"\xff\xd9"
# Arbitrary scan data, around each of the eight restart markers.
_JPEG_FILLER = b"".join(b"\xa5\x3c" * 32 + bytes([0xFF, 0xD0 + index]) for index in range(8))
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pillow_heif.register_heif_opener(thumbnails=False)
_large_image_lock = threading.Lock()


class LoadedImage(NamedTuple):
    image: Image.Image | HighDepthImage
    orientation: Any = None  # The EXIF value that is still to be applied.


class ImageLocation(NamedTuple):
    path: Path
    row_index: int | None = None  # In a Parquet file.


@runtime_checkable
class StoredImage(Protocol):
    """An encoded image inside another file."""

    @property
    def name(self) -> str: ...

    def read(self) -> bytes: ...


@dataclass(frozen=True)
class ImageBytes:
    name: str
    content: bytes

    def read(self) -> bytes:
        return self.content


@dataclass(frozen=True)
class MissingImage:
    """A placeholder for an image that could not be obtained, so that it is reported at its index."""

    name: str
    reason: str

    def read(self) -> bytes:
        raise ValueError(self.reason)


@dataclass(frozen=True, slots=True)
class LazyImage:
    """An item of a data set, which is fetched each time that it is decoded."""

    name: str
    fetch_image: Callable[[int], "ImageInput"]
    index: int


ImageInput: TypeAlias = str | os.PathLike[str] | StoredImage | LazyImage | Image.Image | NDArray[Any]
Pixels: TypeAlias = NDArray[np.uint8]


def get_image_name(image: ImageInput, index: int) -> str:
    """Return an image's name for messages: its path, or else its index."""
    if isinstance(image, str | os.PathLike):
        return os.fspath(image)
    if isinstance(image, LazyImage | StoredImage):
        return image.name
    return str(getattr(image, "filename", "") or f"image {index}")


def get_image_location(image: ImageInput) -> ImageLocation | None:
    """Return where the image is stored on disk, if it is."""
    path = image if isinstance(image, str | os.PathLike) else getattr(image, "filename", None)
    return ImageLocation(Path(path)) if path else getattr(image, "location", None)


def convert_image(image: Any, index: int = 0, copy: bool = False) -> ImageInput:
    """Return `image` in a form that decodes repeatedly. With `copy`, later changes do not affect it."""
    if isinstance(image, bytes | bytearray | memoryview):
        return ImageBytes(f"image {index}", bytes(image))
    if is_tensor(image):
        image = convert_tensor(image)
    if isinstance(image, np.ndarray):
        return image.copy() if copy else image
    try:
        if hasattr(image, "readline"):
            return _read_file_object(image, index)
        if isinstance(image, Image.Image) and copy:
            check_pixel_count(*image.size)
            duplicate: Any = image.copy()
            duplicate.filename = get_image_name(image, index)
            return duplicate
    except Exception as error:  # It is reported at its index, like any unreadable image.
        return MissingImage(get_image_name(image, index), describe_failure(error))
    return image


def is_tensor(value: Any) -> bool:
    return hasattr(value, "detach") and hasattr(value, "cpu")  # Without importing PyTorch.


def convert_tensor(tensor: Any) -> np.ndarray:
    """Return a tensor as an array, widening floats since NumPy has no bfloat16."""
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()


def _read_file_object(stream: Any, index: int) -> ImageInput:
    with suppress(AttributeError, OSError):  # From the start, as Pillow does, unless it is a pipe.
        stream.seek(0)
    if isinstance(stream.read(0), str):
        raise ValueError("the file is open in text mode; open it with 'rb'")
    name = getattr(stream, "name", None)
    return ImageBytes(name if isinstance(name, str) else f"image {index}", stream.read())


def decode_image(
    image: ImageInput, size: int | None = None, index: int = 0, scale: IntensityScale | None = None
) -> Pixels:
    """Return upright RGB [H, W, 3] or, with `size`, the whole image resized to that square.

    `scale` maps a high-depth image's values to bytes. The default depends on the image's own range.
    """
    try:
        with _load_image(image, size) as loaded:
            assert loaded
            return _convert_to_pixels(loaded, size, scale)
    except Exception as error:  # Decoders raise many types on damaged data.
        raise UnreadableImageError(get_image_name(image, index), describe_failure(error)) from error


def try_decode_image(
    image: ImageInput, size: int | None, index: int, scale: IntensityScale | None = None
) -> Pixels | UnreadableImageError:
    try:
        return decode_image(image, size, index, scale)
    except UnreadableImageError as error:
        return UnreadableImageError(error.name, error.reason)  # Without the frames that hold pixels.


def try_decode_images(
    images: Sequence[ImageInput], size: int, scale: IntensityScale | None = None
) -> Iterator[Pixels | UnreadableImageError]:
    images_per_task = max(1, min(_MAX_IMAGES_PER_TASK, _MAX_PIXELS_PER_TASK // size**2))
    results = _map_indices(
        lambda index: try_decode_image(images[index], size, index, scale), len(images), images_per_task
    )
    return track_progress(results, "Reading", len(images))


def decode_images(
    images: Sequence[ImageInput], size: int, scale: IntensityScale | None = None
) -> Iterator[tuple[int, Pixels]]:
    """Yield each index with its pixels, using all cores. Then raise an error naming any unreadable images."""
    failures = []
    for index, pixels in enumerate(try_decode_images(images, size, scale)):
        if isinstance(pixels, UnreadableImageError):
            failures.append(pixels)
        else:
            yield index, pixels
    if failures:
        raise UnreadableImagesError(
            f"{len(failures)} image(s) cannot be read. Fix or remove them:{format_lines(failures)}"
        )


def learn_intensity_scale(images: Sequence[ImageInput]) -> IntensityScale | None:
    """Return one scale for the high-depth `images`, or None if there are none. It loads no other image."""

    def measure_range(index: int) -> IntensityScale | None:
        # Decoding reports an unreadable image.
        with suppress(Exception), _load_image(images[index], None, high_depth_only=True) as loaded:
            return (
                loaded.image.measure_range() if loaded and isinstance(loaded.image, HighDepthImage) else None
            )
        return None

    return fit_intensity_scale(_map_indices(measure_range, len(images), _MAX_IMAGES_PER_TASK // 8))


def describe_unread_pages(images: Iterable[ImageInput]) -> list[str]:
    """Return a note on the TIFF files among `images` that hold more than the image that is read."""
    paths = [
        Path(image) for image in images if isinstance(image, str | os.PathLike) and _has_unread_pages(image)
    ]
    return (
        [f"Left out the further pages or bands of {len(paths)} TIFF file(s), like {paths[0]}."]
        if paths
        else []
    )


def compute_fingerprint(pixels: Pixels) -> str:
    return hashlib.sha256(pixels.data).hexdigest()[:24]


def create_thumbnail(image: ImageInput, scale: IntensityScale | None = None) -> bytes:
    """Return a JPEG without metadata of the whole image, resized to a square as it is for an encoder."""
    pixels = decode_image(image, _THUMBNAIL_SIZE, scale=scale)
    Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG", quality=85)
    return stream.getvalue()


def _has_unread_pages(path: str | os.PathLike[str]) -> bool:
    with suppress(Exception):  # Decoding reports an unreadable image.
        if os.fspath(path).lower().endswith((".tif", ".tiff")) and Path(path).is_file():
            with Path(path).open("rb") as stream:
                return bool((tiff := _open_tiff(stream)) and tiff.has_unread_planes)
    return False


def _map_indices(function: Callable[[int], R], count: int, indices_per_task: int) -> Iterator[R]:
    """Map in chunks, since dispatching one small image to a thread costs more than decoding it."""
    tasks = (
        range(start, min(start + indices_per_task, count)) for start in range(0, count, indices_per_task)
    )
    return chain.from_iterable(map_in_threads(lambda indices: list(map(function, indices)), tasks))


def _load_image(
    image: ImageInput, size: int | None, high_depth_only: bool = False
) -> AbstractContextManager[LoadedImage | None]:
    if isinstance(image, LazyImage):
        image = image.fetch_image(image.index)
    if isinstance(image, str | os.PathLike):
        return _load_file(Path(image), size, high_depth_only)
    if isinstance(image, Image.Image):
        check_pixel_count(*image.size)
        return nullcontext(_load_pillow_image(image))
    if not isinstance(image, np.ndarray) and isinstance(image, StoredImage):
        return _load_file(image.read(), size, high_depth_only)
    array_image = build_image(np.asarray(image))
    check_pixel_count(
        *(array_image.values.shape[:2] if isinstance(array_image, HighDepthImage) else array_image.size)
    )
    return nullcontext(LoadedImage(array_image))


def _convert_to_pixels(loaded: LoadedImage, size: int | None, scale: IntensityScale | None) -> Pixels:
    image = flatten_to_rgb(
        loaded.image.convert_to_bytes(scale) if isinstance(loaded.image, HighDepthImage) else loaded.image
    )
    if (transpose := _TRANSPOSES.get(_parse_orientation(loaded.orientation))) is not None:
        image = image.transpose(transpose)
    return resize_pixels(image, size) if size else np.array(image)


def _parse_orientation(value: Any) -> int:
    """Return the EXIF orientation, which cameras store in any of TIFF's types."""
    with suppress(TypeError, ValueError, IndexError):
        return int(value[0] if isinstance(value, bytes | tuple) else value)
    return 1


def describe_failure(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"larger than the limit of {MAX_PIXELS // 10**6} megapixels"
    if isinstance(error, UnidentifiedImageError):
        return "not an image, or in a format that handful does not read"
    if isinstance(error, OSError):
        return error.strerror.lower() if error.strerror else f"damaged or cut short ({error})"
    return str(error).strip() or type(error).__name__


@contextmanager
def _load_file(
    source: Path | bytes, size: int | None, high_depth_only: bool = False
) -> Iterator[LoadedImage | None]:
    """Yield the first frame, which a JPEG reduces toward `size`. One large image is loaded at a time.

    With `high_depth_only`, yield None for a file whose header shows 8-bit samples.
    """
    with _open_stream(source) as stream:
        if (tiff := _open_tiff(stream)) and not tiff.is_pillow_compatible:
            with _limit_memory(tiff.width, tiff.height):
                yield LoadedImage(tiff.read_image(), tiff.orientation)
            return
        with Image.open(stream, formats=_FORMATS) as pillow_image:
            if high_depth_only and not (_is_high_depth_gray(pillow_image) or _is_high_depth_png(stream)):
                yield None
                return
            check_pixel_count(*pillow_image.size)
            with _limit_memory(*_request_reduced_size(pillow_image, size).size):
                yield _load_first_frame(pillow_image, stream, size)


def _open_tiff(stream: IO[bytes]) -> "TiffReader | None":
    """Return a reader, or None for another format or a header that only Pillow might accept."""
    if not (signature := stream.read(4)):
        raise ValueError("the file is empty")
    stream.seek(0)
    if signature not in _TIFF_SIGNATURES:
        return None
    from handful.data.tiff import TiffReader

    with suppress(ValueError, IndexError):
        return TiffReader(stream)
    return None


def _load_pillow_image(image: Image.Image) -> LoadedImage:
    image.load()
    orientation = None
    with suppress(Exception):  # Damaged metadata raises many types, and leaves the pixels intact.
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    if not _is_high_depth_gray(image):
        return LoadedImage(image, orientation)
    values, alpha = np.asarray(image), None
    if "transparency" in image.info:
        alpha = np.where(values == image.info["transparency"], 0, 255).astype(np.uint8)
    is_missing = ~np.isfinite(values)
    return LoadedImage(HighDepthImage(values, alpha, is_missing if is_missing.any() else None), orientation)


def check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if not width * height:
        raise ValueError("the image has no pixels")


def _open_stream(source: Path | bytes) -> IO[bytes]:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if source.is_file():
        return source.open("rb")
    if source.is_symlink() and not source.exists():
        raise ValueError(f"a dangling link to {source.readlink()}")
    source.stat()  # Raises the reason for a missing file.
    raise ValueError("not a regular file")


@contextmanager
def _limit_memory(width: int, height: int) -> Iterator[None]:
    check_pixel_count(width, height)
    with _large_image_lock if width * height > _LARGE_IMAGE_PIXELS else nullcontext():
        yield


def _request_reduced_size(pillow_image: Image.Image, size: int | None) -> Image.Image:
    if size and pillow_image.format in _JPEG_FORMATS:
        pillow_image.draft(None, (size, size))
    return pillow_image


def _load_first_frame(pillow_image: Image.Image, stream: IO[bytes], size: int | None) -> LoadedImage:
    if not _is_high_depth_gray(pillow_image) and _is_high_depth_png(stream):
        return _load_high_depth_png(pillow_image, stream)
    try:
        return _load_pillow_image(pillow_image)
    except OSError:
        stream.seek(0)
        if pillow_image.format not in _JPEG_FORMATS or not _has_every_pixel(content := stream.read()):
            raise
        return _load_pillow_image(_request_reduced_size(Image.open(io.BytesIO(content + _JPEG_END)), size))


def _has_every_pixel(jpeg: bytes) -> bool:
    """Return whether `jpeg` lacks only its end marker, so that data after it changes no pixel."""
    first, second = (
        Image.open(io.BytesIO(jpeg + tail + _JPEG_END)).tobytes() for tail in (b"", _JPEG_FILLER)
    )
    return first == second


def _is_high_depth_gray(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def _is_high_depth_png(stream: IO[bytes]) -> bool:
    stream.seek(0)
    header = stream.read(_PNG_DEPTH_OFFSET + 1)
    return header.startswith(b"\x89PNG") and header[_PNG_DEPTH_OFFSET] == 16


def _load_high_depth_png(pillow_image: Image.Image, stream: IO[bytes]) -> LoadedImage:
    """Decode 16-bit colour, of which Pillow keeps only the high byte, leaving 12-bit data black."""
    from imagecodecs import png_decode

    orientation = _load_pillow_image(pillow_image).orientation
    stream.seek(0)
    return LoadedImage(build_image(png_decode(stream.read())), orientation)
