"""One split of a data set, and the memory-mapped cache of decoded images that holds it."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from handful._utils.file_kinds import CACHE
from handful._utils.filesystem import get_cache_directory, lock_file, open_atomic_writer, wrap_cache_errors
from handful.data.decoding import ImageInput, compute_fingerprint, decode_images
from handful.data.intensity import IntensityScale
from handful.data.transforms import convert_to_float

UNLABELLED = -1  # The class index of an image without a label.
_LAYOUT_VERSION = 1  # Increment it when decoding or the records change; caches are then rebuilt.


@dataclass(frozen=True)
class Dataset:
    """One split of a data set: N decoded square images, sorted by class. `open_dataset` returns one.

    Args:
        name: The benchmark's name, or the source's path.
        split: "train", "val", "test" or "all".
        classes: The class names.
        labels: Each image's index in `classes`, `[N]`, ascending.
        records: The memory-mapped cache, whose `pixels` field holds bytes `[record_count, size, size, 3]`.
        rows: Each image's index in `records`, `[N]`.
        partial: Whether the images differ from the official benchmark's.
        notes: Warning messages about what is omitted or differs.

    Example:
        ```python
        dataset = handful.open_dataset("photos/", split="all", photo_size=84)
        images = dataset.images([0, 1])  # [2, 3, 84, 84]
        print(dataset.classes[dataset.labels[0]])
        ```
    """

    name: str
    split: str
    classes: list[str]
    labels: NDArray[np.int64]
    records: NDArray[Any] = field(repr=False)
    rows: NDArray[np.int64] = field(repr=False)
    partial: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def file(self) -> Path:
        """The path of the cache."""
        return Path(self.records.filename)  # type: ignore[attr-defined]

    @property
    def size(self) -> int:
        """The side of each image, in pixels."""
        return int(self.records["pixels"].shape[1])

    @cached_property
    def digest(self) -> str:
        """A hash that changes with any image, label or class name."""
        parts = (
            self.records["fingerprint"][self.rows].tobytes(),
            self.labels.tobytes(),
            ascii(self.classes).encode(),
        )
        return hashlib.sha256(b"".join(parts)).hexdigest()[:16]

    def images(self, positions: ArrayLike) -> Tensor:
        """Return floats `[K, 3, size, size]` in [0, 1].

        Args:
            positions: The indices `[K]` of the images.

        Example:
            ```python
            images = dataset.images((dataset.labels == 0).nonzero()[0])
            ```
        """
        pixels = self.records["pixels"][self.rows[np.asarray(positions)]]
        return convert_to_float(torch.from_numpy(np.asarray(pixels)))

    def get_fingerprints(self) -> list[str]:
        """Return the hash of each image's pixels."""
        return self.records["fingerprint"][self.rows].astype(str).tolist()

    def select_rows(self, indices: ArrayLike) -> Self:
        """Return the images at `indices`, or under a mask, in order of class. `classes` is unchanged."""
        indices = np.asarray(indices)
        return replace(self, labels=self.labels[indices], rows=self.rows[indices])

    def select_classes(self, names: list[str]) -> Self:
        """Return only the classes `names`, in that order."""
        class_indices = {name: index for index, name in enumerate(names)}
        labels = np.array([class_indices.get(name, UNLABELLED) for name in self.classes])[self.labels]
        indices = labels.argsort(kind="stable")[(labels == UNLABELLED).sum() :]
        return replace(self, classes=names, labels=labels).select_rows(indices)

    def compute_ranks(self, seed: int | None = None) -> NDArray[np.int64]:
        """Return each image's index within its class, `[N]`, shuffled if there is a `seed`."""
        image_count = len(self.labels)
        ranks = np.arange(image_count) - np.searchsorted(self.labels, self.labels)
        if seed is None:
            return ranks
        return ranks[np.lexsort((np.random.default_rng(seed).random(image_count), self.labels))]

    def split_by_image(self) -> tuple[Self, Self]:
        """Return the training and the test images of every class: CUB's official ones, or else halves."""
        if "for_testing" in (self.records.dtype.names or ()):
            test_mask = self.records["for_testing"][self.rows]
        else:
            test_mask = self.compute_ranks(0) % 2 == 1
        return self.select_rows(~test_mask), self.select_rows(test_mask)


def compute_cache_path(identity: object, contents: object, files: Iterable[str]) -> Path:
    """Return a path whose prefix hashes `identity`, and whose rest changes with `contents` and `files`."""
    state = hashlib.sha256(json.dumps([_LAYOUT_VERSION, contents]).encode())
    for file in files:
        with suppress(FileNotFoundError):  # Decoding reports it.
            status = os.stat(file)  # noqa: PTH116
            state.update(repr((file, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    prefix = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    return get_cache_directory() / f"{prefix}-{state.hexdigest()[:16]}.npy"


def open_cache(path: Path, build_cache: Callable[[], None]) -> NDArray[Any]:
    """Return the records at `path`. If there are none, one process builds them while the others wait."""

    def load_records() -> NDArray[Any] | None:
        with suppress(FileNotFoundError, EOFError, ValueError):
            return np.load(path, mmap_mode="r")
        return None

    if (records := load_records()) is None:
        with wrap_cache_errors(), lock_file(path):
            if (records := load_records()) is None:
                build_cache()
                return np.load(path, mmap_mode="r")
    return records


def write_cache(
    path: Path,
    images: Sequence[ImageInput],
    labels: Sequence[int],
    size: int,
    is_resampled: bool = False,
    test_mask: Sequence[bool] = (),
    intensity_scale: IntensityScale | None = None,
) -> None:
    """Decode the images directly to disk, and delete the caches of their source's earlier states."""
    fields = [("label", "<i4"), ("resampled", "?"), ("fingerprint", "S24"), ("pixels", "u1", (size, size, 3))]
    record = np.zeros((), fields + [("for_testing", "?")] * bool(test_mask))
    header = {
        "descr": np.lib.format.dtype_to_descr(record.dtype),
        "fortran_order": False,
        "shape": (len(images),),
    }
    with open_atomic_writer(path, CACHE) as temporary_path, temporary_path.open("wb") as stream:
        np.lib.format.write_array_header_1_0(stream, header)
        for index, pixels in decode_images(images, size, intensity_scale):
            fingerprint = compute_fingerprint(pixels)
            record[()] = (labels[index], is_resampled, fingerprint, pixels, *test_mask[index : index + 1])
            stream.write(record.tobytes())
    for other_path in path.parent.glob(f"{path.name.partition('-')[0]}-*"):
        if not other_path.name.startswith(path.stem):
            with suppress(OSError):  # Windows keeps a file that another run has open.
                other_path.unlink()
