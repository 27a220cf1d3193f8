"""Discovery of a benchmark's files under a root, in any published format, and selection of its images."""

import re
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO

from handful.data.columns import find_path_column, parse_labels
from handful.data.image_folder import is_image, list_directory
from handful.data.label_lists import read_csv_table
from handful.data.splits import SPLITS, parse_split
from handful.datasets.array_files import (
    CIFAR_FORMATS,
    ImagesByClass,
    is_array_file,
    read_array_files,
    read_cifar,
)
from handful.datasets.benchmarks import Benchmark
from handful.errors import HandfulError, format_list

_MemberFilter = Callable[[PurePosixPath], bool]

_ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
_WORDNET_ID = re.compile(r"n\d{8}")
_IMAGENET_FILE = re.compile(r"n\d{8}_(\d+)\.\w+")
_MINI_IMAGENET_LISTS = {f"{split}.csv" for split in SPLITS}
_CUB_LIST, _CUB_SPLIT, _CUB_MASKS = "images.txt", "train_test_split.txt", "segmentations"
_AUXILIARY_FILES = {*_MINI_IMAGENET_LISTS, _CUB_LIST, _CUB_SPLIT, *CIFAR_FORMATS[0], *CIFAR_FORMATS[1]}


@dataclass
class BenchmarkFiles:
    """The files under a root for some classes. An image's path is a string, since there may be 780,000."""

    images: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    # For each class, the file names in the benchmark's own list.
    listed_names: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    cifar_files: list[Path] = field(default_factory=list)
    array_files: list[Path] = field(default_factory=list)  # Pickles and npz files of ImageNet's subsets.
    archives: list[Path] = field(default_factory=list)
    test_stems: list[str] = field(default_factory=list)  # Of CUB's official test images.

    def list_dependencies(self) -> list[str]:
        """Return every file that the selected images depend on, apart from the lists."""
        image_paths = [path for name in sorted(self.images) for path in self.images[name]]
        return [*image_paths, *map(str, self.cifar_files + self.array_files + self.archives)]


@dataclass
class Selection:
    images: ImagesByClass
    missing_files: list[str] = field(default_factory=list)
    is_resampled: bool = False  # Whether a class was sampled from ImageNet, without miniImageNet's list.
    test_stems: frozenset[str] = frozenset()


def discover_files(benchmark: Benchmark, classes: list[str], root: Path) -> BenchmarkFiles:
    files, class_names = BenchmarkFiles(), frozenset(classes)
    if root.is_dir():
        _scan_directory(benchmark, class_names, root, files, None, set())
    elif _ARCHIVE_SUFFIX.search(root.name):
        files.archives.append(root)
    elif is_array_file(benchmark, benchmark.all_classes, root.name):
        # Its siblings hold the labels and the other splits.
        siblings = sorted(list_directory(root.parent).files, key=lambda path: path != root)
        files.array_files = [path for path in siblings if is_array_file(benchmark, class_names, path.name)]
    else:
        raise HandfulError(
            f"{root} is not a directory, a zip or tar archive, or a pickle or npz file of {benchmark.name}."
        )
    # One format only, so that an archive beside its contents does not count twice.
    if files.cifar_files:
        return BenchmarkFiles(cifar_files=files.cifar_files)
    if files.images or (files.archives and all("labels" in path.name for path in files.array_files)):
        files.array_files = []
    if files.array_files:
        return BenchmarkFiles(array_files=files.array_files)
    if files.images:
        files.archives = [path for path in files.archives if path.stem in class_names - set(files.images)]
    return files


def select_images(
    benchmark: Benchmark, classes: list[str], files: BenchmarkFiles, temporary_directory: Path
) -> Selection:
    """Return the images of each class. Archives are extracted into `temporary_directory`."""
    if files.archives:
        files = _extract_archives(benchmark, frozenset(classes), files, temporary_directory)
    if files.cifar_files:
        return Selection(read_cifar(files.cifar_files, set(classes)))
    if files.array_files and not files.images:
        return Selection(read_array_files(benchmark, classes, files.array_files, temporary_directory))
    selection = Selection({}, test_stems=frozenset(files.test_stems))
    for class_name in classes:
        paths = sorted(files.images.get(class_name, []), key=lambda path: PurePosixPath(path).name)
        names = sorted(set(files.listed_names.get(class_name, [])))
        if benchmark.per_class and paths and all(_IMAGENET_FILE.fullmatch(Path(path).name) for path in paths):
            selection.is_resampled |= len(paths) > benchmark.per_class and not names
            paths = _select_from_imagenet(paths, names, benchmark.per_class)
        elif names and paths:
            path_by_stem = {Path(path).stem: path for path in paths}
            selection.missing_files += [name for name in names if Path(name).stem not in path_by_stem]
            paths = [path_by_stem[Path(name).stem] for name in names if Path(name).stem in path_by_stem]
        selection.images[class_name] = list(paths)
    return selection


def _scan_directory(
    benchmark: Benchmark,
    classes: frozenset[str],
    path: Path,
    files: BenchmarkFiles,
    parent_class: str | None,
    visited_paths: set[Path],
) -> None:
    """Add the files of `classes` below `path` to `files`."""
    if (real_path := path.resolve()) in visited_paths:
        return
    visited_paths.add(real_path)
    directory = list_directory(path)
    for file in directory.files:
        if is_image(file):
            class_name = parent_class or _parse_wordnet_id(file.name)
            if class_name and class_name in classes and not file.name.startswith("ILSVRC2012_val"):
                files.images[class_name].append(str(file))
        elif _ARCHIVE_SUFFIX.search(file.name) and (
            file.stem in classes or re.search(benchmark.archive_pattern, file.name, re.IGNORECASE)
        ):
            files.archives.append(file)
        elif is_array_file(benchmark, classes, file.name):
            files.array_files.append(file)
        elif not parent_class:
            for label, file_name in _read_official_list(benchmark, file):
                if label in classes:
                    files.listed_names[label].append(file_name)
    file_names = {file.name for file in directory.files}
    if benchmark.name == "cub" and {_CUB_LIST, _CUB_SPLIT} <= file_names:
        files.test_stems += _read_cub_test_stems(path)
    for format_names in CIFAR_FORMATS:
        if benchmark.size == 32 and file_names.issuperset(format_names):
            files.cifar_files = [path / name for name in format_names]
    for child in directory.subdirectories:
        is_class = child.name in benchmark.all_classes or _WORDNET_ID.fullmatch(child.name)
        # "train" is a class of CIFAR-100, and also a split that holds classes.
        if child.name in classes or parse_split(child.name) or not (is_class or child.name == _CUB_MASKS):
            _scan_directory(
                benchmark, classes, child, files, child.name if is_class else parent_class, visited_paths
            )


def _parse_wordnet_id(file_name: str) -> str | None:
    """Return the class with which a file name of ImageNet or miniImageNet starts."""
    return match[0] if (match := _WORDNET_ID.match(file_name)) else None


def _read_official_list(benchmark: Benchmark, file: Path) -> list[tuple[str, str]]:
    """Return the class and file name of each row, if `file` is one of the benchmark's lists."""
    if benchmark.name == "mini-imagenet" and file.name in _MINI_IMAGENET_LISTS:
        column = find_path_column(table := read_csv_table(file))
        rows = zip(parse_labels(table, column), table.get_cells(column), strict=True)
        return [(label, PurePosixPath(path.replace("\\", "/")).name) for label, path in rows if label]
    if benchmark.name == "cub" and file.name == _CUB_LIST:
        return [(path.parent.name, path.name) for path in map(PurePosixPath, _read_cub_list(file).values())]
    return []


def _read_cub_test_stems(directory: Path) -> list[str]:
    training_flags, paths = _read_cub_list(directory / _CUB_SPLIT), _read_cub_list(directory / _CUB_LIST)
    return [
        PurePosixPath(path).stem for image_id, path in paths.items() if training_flags.get(image_id) == "0"
    ]


def _read_cub_list(file: Path) -> dict[str, str]:
    """Return the value on each line by its image ID."""
    tokens = file.read_text("utf-8-sig", "replace").split()
    return dict(zip(tokens[::2], tokens[1::2], strict=False))


def _select_from_imagenet(paths: list[str], listed_names: list[str], count: int) -> list[str]:
    """Return `count` images of a class. miniImageNet's list names each by its rank, from 1, in ImageNet."""
    ranked_paths = sorted(paths, key=lambda path: int(Path(path).stem.rpartition("_")[2]))
    if len(paths) <= count:
        return ranked_paths
    if not listed_names:
        return [ranked_paths[index * len(paths) // count] for index in range(count)]
    path_by_name = {Path(path).name: path for path in paths}
    path_by_name |= {f"{Path(path).name[:9]}{rank:08}.jpg": path for rank, path in enumerate(ranked_paths, 1)}
    if missing_names := [name for name in listed_names if name not in path_by_name]:
        raise HandfulError(
            f"The ImageNet directory lacks images that miniImageNet lists: {format_list(missing_names)}."
        )
    return [path_by_name[name] for name in listed_names]


def _extract_archives(
    benchmark: Benchmark, classes: frozenset[str], files: BenchmarkFiles, directory: Path
) -> BenchmarkFiles:
    """Return `files` with the members that `classes` need in place of its archives."""

    def is_required(member: PurePosixPath) -> bool:
        if is_image(Path(member.name)) or member.suffix == ".tar":
            return _parse_wordnet_id(member.name) in classes or not classes.isdisjoint(member.parts)
        return member.name in _AUXILIARY_FILES or is_array_file(benchmark, classes, member.name)

    images = defaultdict(list, {name: list(paths) for name, paths in files.images.items()})
    extracted_files = BenchmarkFiles(images, files.listed_names, test_stems=files.test_stems)
    for index, path in enumerate(files.archives):
        (output_directory := directory / str(index)).mkdir(parents=True)
        try:
            with path.open("rb") as stream:
                extract = _extract_zip if path.suffix.lower() == ".zip" else _extract_tar
                extract(stream, output_directory, is_required)
        except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
            raise HandfulError(f"Cannot unpack {path}: {error}") from error
        _scan_directory(benchmark, classes, output_directory, extracted_files, None, set())
    return extracted_files


def _extract_zip(stream: IO[bytes], output_directory: Path, member_filter: _MemberFilter) -> None:
    with zipfile.ZipFile(stream) as archive:
        archive.extractall(
            output_directory, [name for name in archive.namelist() if member_filter(PurePosixPath(name))]
        )


def _extract_tar(stream: IO[bytes], output_directory: Path, member_filter: _MemberFilter) -> None:
    """Extract members. A nested tar, which is how ImageNet stores a class, becomes a directory."""
    with tarfile.open(fileobj=stream) as archive:
        for member in archive:
            name = PurePosixPath(member.name)
            if not member.isfile() or not member_filter(name):
                continue
            if name.suffix == ".tar" and (member_stream := archive.extractfile(member)):
                _extract_tar(member_stream, output_directory / name.stem.lstrip("."), member_filter)
            else:
                archive.extract(member, output_directory, set_attrs=False, filter="data")
