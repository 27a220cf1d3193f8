"""A data set from a benchmark's name, checked against the official one, or from custom images."""

import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from handful._utils.filesystem import check_writable, create_temporary_path, get_cache_directory
from handful.data.adapters import is_dataset
from handful.data.decoding import (
    compute_fingerprint,
    decode_images,
    get_image_location,
    get_image_name,
    learn_intensity_scale,
)
from handful.data.image_folder import list_directory
from handful.data.in_memory import read_labelled_dataset
from handful.data.labels import LabelledImages, UnlabelledDataError, describe_omitted, normalize_label
from handful.data.sources import read_labelled_images
from handful.data.splits import SPLITS, Split, detect_splits
from handful.datasets.array_files import list_numbered_classes
from handful.datasets.benchmarks import BENCHMARKS, Benchmark, download_archive, find_benchmark
from handful.datasets.dataset import Dataset, compute_cache_path, open_cache, write_cache
from handful.datasets.discovery import discover_files, select_images
from handful.errors import HandfulError, format_lines, format_list, format_suggestion

_STANDARD_WAY = 5
_DECODING_VERSION = 2  # Increment it when the decoding of users' formats changes.
_RESAMPLED_NOTE = (
    "The images were sampled from ImageNet and are not miniImageNet's own. For those, put its train.csv, "
    "val.csv and test.csv under the root."
)
_NUMBERED_NOTE = "The labels file has no class names, so the classes are numbered and match no WordNet ID."


def open_dataset(
    data: Any,
    root: str | os.PathLike[str] | None = None,
    split: str = "test",
    *,
    photo_size: int = 84,
    partial: bool = False,
    split_seed: int = 0,
) -> Dataset:
    """Return one split of a benchmark or of your own images, as a [`Dataset`][handful.Dataset].

    The splits share no class. The images are decoded once, into a cache.

    Args:
        data: "cifar-fs", "fc100", "mini-imagenet", "tiered-imagenet" or "cub"; the path of a directory of
            class directories, a label list or a Parquet file; or a labelled DataFrame, Hugging Face data set
            or PyTorch data set.
        root: A benchmark's directory, archive or array file. The default is its official download.
        split: "train", "val", "test" or "all".
        photo_size: The side in pixels for data without a size of its own: CUB and your own images.
        partial: Whether to accept a benchmark with missing classes or images.
        split_seed: The seed that assigns your own classes to splits, unless their directories do.

    Example:
        ```python
        dataset = handful.open_dataset("cifar-fs", "data/", split="val")
        images = dataset.images(range(8))  # [8, 3, 32, 32]
        ```
    """
    if split not in {*SPLITS, "all"}:
        raise HandfulError(f"`split` must be {', '.join(SPLITS)} or all, got '{split}'.")
    if not isinstance(data, str | os.PathLike):
        if not is_dataset(data):
            raise HandfulError(f"`data` must be a name, a path or a data set, got a {type(data).__name__}.")
        if root:
            raise HandfulError(f"Only a benchmark takes `root`, and `data` is a {type(data).__name__}.")
        return _open_custom(data, split, photo_size, split_seed)
    if isinstance(data, str) and (benchmark := find_benchmark(data)):
        if root is None and Path(data).is_dir():
            root = data
        return _open_benchmark(
            benchmark, split, Path(root) if root else None, benchmark.size or photo_size, partial
        )
    if root or not Path(data).exists():
        problem = (
            "not a benchmark, so it takes no `root`" if root else "neither a benchmark nor a path that exists"
        )
        suggestion = format_suggestion(str(data).lower(), BENCHMARKS)
        raise HandfulError(f"'{data}' is {problem}.{suggestion} Benchmarks: {', '.join(BENCHMARKS)}.")
    return _open_custom(Path(data), split, photo_size, split_seed)


def split_classes(names: list[str], seed: int) -> dict[str, list[str]]:
    """Split classes 64:16:20, with at least five for testing and then for validation, if there are enough."""
    order = sorted(names, key=lambda name: hashlib.sha256(os.fsencode(f"{seed}:{name}")).digest())
    test_count = max(_STANDARD_WAY, round(0.2 * len(names)))
    val_count = min(max(_STANDARD_WAY, round(0.16 * len(names))), max(0, len(names) - test_count) // 2)
    return {
        "test": sorted(order[:test_count]),
        "val": sorted(order[test_count : test_count + val_count]),
        "train": sorted(order[test_count + val_count :]),
        "all": sorted(order),
    }


def _open_benchmark(benchmark: Benchmark, split: str, root: Path | None, size: int, partial: bool) -> Dataset:
    if root is None:
        if benchmark.download is None:
            raise HandfulError(f"{benchmark.name} has no official download. Pass its images with `root`.")
        root = download_archive(benchmark.download, get_cache_directory() / "downloads")
    if not root.exists():
        raise HandfulError(f"{root} does not exist.")
    classes = benchmark.list_classes(split)
    # Cached labels index the official names, followed by those for files without names.
    class_names = classes + list_numbered_classes(benchmark, split)
    files = discover_files(benchmark, classes, root.resolve())
    identity = (benchmark.name, split, size, str(root.resolve()))
    path = compute_cache_path(identity, [files.listed_names, files.test_stems], files.list_dependencies())

    def build_cache() -> None:
        with create_temporary_path(path.parent) as temporary_directory:
            check_writable(path)
            selection = select_images(benchmark, classes, files, temporary_directory)
            counts = [len(selection.images.get(name, [])) for name in class_names]
            _check_completeness(benchmark, split, root, counts, partial, selection.missing_files)
            labels = np.repeat(np.arange(len(counts)), counts).tolist()
            images = [image for name in class_names for image in selection.images.get(name, [])]
            test_stems = selection.test_stems
            test_mask = [Path(str(image)).stem in test_stems for image in images] if test_stems else []
            write_cache(path, images, labels, size, selection.is_resampled, test_mask)

    records = open_cache(path, build_cache)
    counts = np.bincount(records["label"], minlength=len(class_names)).tolist()
    notes = _check_completeness(benchmark, split, root, counts, partial, [])
    if records["resampled"][0]:
        notes.append(_RESAMPLED_NOTE)
    class_indices, labels = np.unique(records["label"], return_inverse=True)
    # CIFAR's formats order their images differently. Sorted by content, they all give the same episodes.
    rows = np.lexsort((records["fingerprint"], labels)) if benchmark.size == 32 else np.arange(len(records))
    names, is_partial = [class_names[index] for index in class_indices], bool(notes)
    if not benchmark.all_classes.issuperset(names):
        notes.append(_NUMBERED_NOTE)
    return Dataset(benchmark.name, split, names, labels[rows], records, rows, is_partial, notes)


def _check_completeness(
    benchmark: Benchmark, split: str, root: Path, counts: list[int], partial: bool, missing_files: list[str]
) -> list[str]:
    """Return how the images differ from the official ones, which is an error unless `partial` is set."""
    official_counts, numbered_counts = np.reshape(counts, (2, -1))
    classes = (
        list_numbered_classes(benchmark, split) if numbered_counts.any() else benchmark.list_classes(split)
    )
    class_sizes = list(zip(classes, (official_counts + numbered_counts).tolist(), strict=True))
    if not any(counts):
        raise HandfulError(
            f"{root} holds none of the {split} classes of {benchmark.name}: {format_list(classes)}."
        )
    max_size, min_size = benchmark.per_class, benchmark.per_class or benchmark.min_class_size
    if max_size and (oversized := [f"{name} ({size})" for name, size in class_sizes if size > max_size]):
        raise HandfulError(
            f"These classes have more than {max_size} images, so {root} may hold two copies of "
            f"{benchmark.name}. Set `root` to one: {format_list(oversized)}."
        )
    differences = []
    if missing := [name for name, size in class_sizes if not size]:
        differences.append(
            f"{len(missing)} of {len(classes)} classes are missing: {format_list(missing, 50)}."
        )
    if undersized := [f"{name} ({size})" for name, size in class_sizes if 0 < size < min_size]:
        differences.append(f"Classes with fewer than {min_size} images: {format_list(undersized)}.")
    if missing_files:
        differences.append(f"Missing images: {format_list(missing_files)}.")
    if sum(counts) != (expected_count := benchmark.count_images(split)):
        differences.append(f"There are {sum(counts):,} images instead of {expected_count:,}.")
    if differences and not partial:
        raise HandfulError(
            f"{root} does not hold exactly the {split} split of {benchmark.name}. "
            f"Pass `partial=True` to use it anyway.{format_lines(differences)}"
        )
    return differences


def _open_custom(source: Any, split: str, size: int, seed: int) -> Dataset:
    name = str(source) if isinstance(source, Path) else type(source).__name__
    data, classes = _read_custom(source, split, seed)
    if not classes:
        raise HandfulError(
            f"{name} has too few classes for a {split} split. Add classes, or set `split` to all."
        )
    class_indices = {class_name: index for index, class_name in enumerate(classes)}
    indices = [index for index, label in enumerate(data.labels) if label in class_indices]
    indices.sort(key=lambda index: class_indices[data.labels[index]])
    labels = [class_indices[data.labels[index]] for index in indices]
    images = [data.images[index] for index in indices]

    names = [get_image_name(image, index) for image, index in zip(images, indices, strict=True)]
    contents = [_DECODING_VERSION, classes, labels, names]
    get_scale = cache(lambda: learn_intensity_scale(data.images))  # One scale serves all splits.
    if isinstance(source, Path):
        files = dict.fromkeys(
            str(location.path) for location in map(get_image_location, data.images) if location
        )
        path = compute_cache_path((str(source.resolve()), split, size, seed), contents, files)
    else:  # No file reflects a change in memory, so the pixels are hashed.
        fingerprints = [compute_fingerprint(pixels) for _, pixels in decode_images(images, size, get_scale())]
        path = compute_cache_path((name, split, size, contents), fingerprints, ())
    records = open_cache(path, lambda: write_cache(path, images, labels, size, intensity_scale=get_scale()))

    # A duplicate could be in both the support set and the queries of an episode.
    rows = np.sort(np.unique(records["fingerprint"], return_index=True)[1])
    duplicate_names = [names[row] for row in np.setdiff1d(np.arange(len(records)), rows)]
    notes = data.notes + describe_omitted(duplicate_names, "repeated image(s)")
    return Dataset(name, split, classes, records["label"][rows].astype(np.int64), records, rows, notes=notes)


def _read_custom(source: Any, split: str, seed: int) -> tuple[LabelledImages, list[str]]:
    """Return the images of all splits, and the classes of `split`."""
    if not isinstance(source, Path):
        data = read_labelled_dataset(source)
        data.labels = list(map(normalize_label, data.labels))
    elif splits := _read_disjoint_splits(source):
        data, classes = LabelledImages(), set[str]()
        for directory_split, split_data in splits:
            data.extend(split_data)
            classes.update(split_data.labels if split in {directory_split, "all"} else ())
        return data, sorted(classes)
    else:
        data = read_labelled_images(source)
    return data, split_classes(sorted(set(data.labels)), seed)[split]


def _read_disjoint_splits(source: Path) -> list[tuple[Split, LabelledImages]]:
    """Return the images of each split directory if they share no class, and otherwise nothing."""
    children = list_directory(source).children if source.is_dir() else []
    splits = detect_splits(children, lambda child: [child.path.name])
    directories = [
        (split, child) for split in SPLITS for child in splits.get(split, ()) if child.subdirectories
    ]
    directories.sort(key=lambda pair: pair[1].path.name)
    names = [path.name for _, child in directories for path in child.subdirectories]
    if len({split for split, _ in directories}) > 1 and len(set(names)) == len(names):
        with suppress(UnlabelledDataError):
            results = [(split, read_labelled_images(child.path)) for split, child in directories]
            classes = [label for _, data in results for label in set(data.labels)]
            return results if len(set(classes)) == len(classes) else []
    return []
