"""CIFAR-100, miniImageNet and tieredImageNet as their published pickles, npz files and binary records."""

import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from handful.data.decoding import ImageBytes, ImageInput
from handful.data.splits import SPLITS
from handful.datasets.benchmarks import Benchmark
from handful.datasets.unpickling import decode_text, load_pickle
from handful.errors import HandfulError

ImagesByClass = dict[str, list[ImageInput]]

# In each format, the first file holds the class names.
CIFAR_FORMATS = (("meta", "train", "test"), ("fine_label_names.txt", "train.bin", "test.bin"))
_CIFAR_RECORD_BYTES = 2 + 3 * 32 * 32  # The coarse label, the fine label, then the colour planes.
# MetaOptNet's `train_phase_val` and `train_phase_test` files hold images outside the benchmark.
_MINI_FILE = re.compile(
    r"mini-imagenet-cache-(train|val|validation|test)\.pkl"
    r"|miniImageNet_category_split_(train_phase_train|val|test)\.pickle",
    re.IGNORECASE,
)
_TIERED_FILE = re.compile(
    r"(?P<prefix>(tiered-imagenet-)?(?P<split>train|val|test))_(images\.npz|images_png\.pkl|labels\.pkl)"
)


def is_array_file(benchmark: Benchmark, classes: frozenset[str], file_name: str) -> bool:
    """Return whether a file of that name may hold images or labels of `classes`."""
    if benchmark.name == "tiered-imagenet" and (match := _TIERED_FILE.fullmatch(file_name)):
        return not classes.isdisjoint(benchmark.list_classes(match["split"]))
    return benchmark.name == "mini-imagenet" and bool(_MINI_FILE.fullmatch(file_name))


def list_numbered_classes(benchmark: Benchmark, split: str) -> list[str]:
    """Return the names for the classes of a labels file that has none, such as `tiered-imagenet-val-007`."""
    if split == "all":
        return [name for split_name in SPLITS for name in list_numbered_classes(benchmark, split_name)]
    return [f"{benchmark.name}-{split}-{index:03}" for index in range(len(benchmark.list_classes(split)))]


def read_cifar(paths: list[Path], classes: Collection[str]) -> ImagesByClass:
    """Return the images of `classes`, from the files of one of CIFAR_FORMATS."""
    images: ImagesByClass = {}
    is_binary = paths[0].suffix == ".txt"
    with _report_malformed_file(paths[0]):
        if is_binary:
            names = paths[0].read_text("utf-8").split()
        else:
            names = list(map(decode_text, load_pickle(paths[0])["fine_label_names"]))
    for path in paths[1:]:
        with _report_malformed_file(path):
            if is_binary:
                records = np.fromfile(path, np.uint8).reshape(-1, _CIFAR_RECORD_BYTES)
                labels, planes = records[:, 1], records[:, 2:]
            else:
                batch = load_pickle(path)
                labels, planes = batch["fine_labels"], batch["data"]
            for label, image in zip(labels, planes.reshape(-1, 3, 32, 32), strict=True):
                if names[label] in classes:
                    images.setdefault(names[label], []).append(image.transpose(1, 2, 0))
    return images


def read_array_files(
    benchmark: Benchmark, classes: list[str], paths: list[Path], temporary_directory: Path
) -> ImagesByClass:
    """Return the RGB images of `classes`. Of several copies under one root, the first is read."""
    if benchmark.name == "mini-imagenet":
        return _read_mini_imagenet(benchmark, classes, paths)
    images: ImagesByClass = {}
    matches = {path: match for path in paths if (match := _TIERED_FILE.fullmatch(path.name))}
    for split in SPLITS:
        if split_paths := [path for path, match in matches.items() if match["split"] == split]:
            # An npz file comes first, because it need not fit in memory.
            path = min(split_paths, key=lambda path: ("labels" in path.name, path.suffix != ".npz"))
            labels_path = path.with_name(f"{matches[path]['prefix']}_labels.pkl")
            if path == labels_path:
                raise HandfulError(f"{path} needs {split}_images.npz or {split}_images_png.pkl beside it.")
            if labels_path not in paths:
                raise HandfulError(f"{path} needs {labels_path.name} beside it.")
            images |= _read_tiered_split(benchmark, split, path, labels_path, temporary_directory / split)
    return images


def _read_mini_imagenet(benchmark: Benchmark, classes: list[str], paths: list[Path]) -> ImagesByClass:
    """Select by WordNet ID. A file name only sets the order, since a copy may swap val and test."""
    split = next(split for split in SPLITS if classes[0] in benchmark.list_classes(split))
    images: ImagesByClass = {}
    for path in sorted(paths, key=lambda path: split not in path.name):
        if len(images) == len(classes):
            break
        content = load_pickle(path)
        with _report_malformed_file(path):
            if "class_dict" in content:
                pixels, class_indices = _check_pixels(content["image_data"]), content["class_dict"]
            else:
                pixels = _check_pixels(content["data"])
                label_indices = _group_indices(content["labels"], len(pixels))
                class_indices = {
                    name: label_indices.get(label, []) for name, label in content["catname2label"].items()
                }
            for name, indices in class_indices.items():
                if decode_text(name) in classes and len(indices):
                    images.setdefault(decode_text(name), [pixels[index] for index in indices])
    return images


def _read_tiered_split(
    benchmark: Benchmark, split: str, images_path: Path, labels_path: Path, temporary_directory: Path
) -> ImagesByClass:
    content = load_pickle(labels_path)
    with _report_malformed_file(images_path):
        images = (
            _map_npz(images_path, temporary_directory)
            if images_path.suffix == ".npz"
            else _load_pngs(images_path)
        )
    with _report_malformed_file(labels_path):
        has_names = "label_specific_str" in content
        labels_key = "label_specific" if "label_specific" in content else "labels"
        label_indices = _group_indices(content[labels_key], len(images))
        if has_names:
            descriptions = [decode_text(content["label_specific_str"][label]) for label in label_indices]
            names = _find_wordnet_ids(benchmark, descriptions)
        else:
            names = list_numbered_classes(benchmark, split)
        if len(label_indices) > len(names):
            raise ValueError(f"it has {len(label_indices)} classes, but the {split} split has {len(names)}")
    return {
        name: [images[index] for index in indices]
        for name, indices in zip(names, label_indices.values(), strict=False)
    }


def _map_npz(path: Path, temporary_directory: Path) -> list[ImageInput]:
    """Extract the array, which NumPy cannot memory-map inside an npz file, and reverse OpenCV's BGR."""
    with zipfile.ZipFile(path) as archive:
        extracted_path = archive.extract("images.npy", temporary_directory)
    return list(_check_pixels(np.load(extracted_path, mmap_mode="r", allow_pickle=False))[..., ::-1])


def _load_pngs(path: Path) -> list[ImageInput]:
    """Return PNG files, which decode to RGB although OpenCV encoded them from BGR arrays."""
    images = list(load_pickle(path))
    for index, png in enumerate(images):  # In place, so that memory holds one copy.
        images[index] = ImageBytes(f"{path}#{index}", memoryview(png).tobytes())
    return images


def _find_wordnet_ids(benchmark: Benchmark, descriptions: list[str]) -> list[str]:
    """Match descriptions by their first lemma, which is unique among tieredImageNet's classes."""
    from timm.data import ImageNetInfo

    get_description = ImageNetInfo().label_name_to_description
    wordnet_ids = {get_description(name).partition(",")[0]: name for name in benchmark.all_classes}
    lemmas = [description.partition(",")[0].strip() for description in descriptions]
    if unknown_lemmas := [lemma for lemma in lemmas if lemma not in wordnet_ids]:
        raise ValueError(f"'{unknown_lemmas[0]}' is not a class of {benchmark.name}")
    return [wordnet_ids[lemma] for lemma in lemmas]


def _group_indices(labels: Any, image_count: int) -> dict[int, list[int]]:
    """Return the image indices of each label, in ascending order of label."""
    if len(labels) != image_count:
        raise ValueError(f"it has {len(labels):,} labels for {image_count:,} images")
    label_indices: dict[int, list[int]] = {}
    for index, label in enumerate(labels):
        label_indices.setdefault(int(label), []).append(index)
    return dict(sorted(label_indices.items()))


def _check_pixels(content: Any) -> NDArray[np.uint8]:
    pixels = np.asarray(content)
    if pixels.dtype != np.uint8 or pixels.shape[3:] != (3,):
        raise ValueError(f"the images must be uint8 [N, H, W, 3], got {pixels.dtype} {list(pixels.shape)}")
    return pixels


@contextmanager
def _report_malformed_file(path: Path) -> Iterator[None]:
    try:
        yield
    except HandfulError:
        raise
    except KeyError as error:
        raise HandfulError(f"Cannot read {path}: an entry is missing ({error}).") from error
    except (
        AttributeError,
        EOFError,
        IndexError,
        TypeError,
        ValueError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise HandfulError(f"Cannot read {path}: {error}.") from error
