"""Images from a path: class directories, a label list or Parquet shards, each perhaps split."""

import glob
import os
from collections.abc import Container, Iterable
from contextlib import suppress
from functools import cache
from itertools import compress
from pathlib import Path

from handful.data.decoding import ImageInput, describe_unread_pages, try_decode_images
from handful.data.image_folder import Directory, describe_unread, is_image, list_directory
from handful.data.label_lists import ImageList, is_list, is_parquet
from handful.data.labels import LabelledImages, UnlabelledDataError, describe_omitted
from handful.data.splits import Split, detect_splits, parse_split, read_split
from handful.errors import HandfulError, UnreadableImageError, emit_warnings, format_lines, format_list

# Hugging Face and Roboflow give these names to the list that labels a directory.
_STANDARD_LIST_STEMS = {"metadata", "_classes"}
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".7z", ".rar")
_READABILITY_SIZE = 32


def read_labelled_images(
    path: Path, held_out: bool = False, known_classes: Iterable[object] | None = None
) -> LabelledImages:
    """Read a directory of class directories or Parquet shards, or a label list.

    Data that is already split gives its training split or, with `held_out`, a split for testing. A model's
    `known_classes` distinguish a single class with subdirectories from a parent of class directories.
    """
    if not path.exists():
        raise HandfulError(f"{path} does not exist.")
    if path.is_dir():
        class_names = None if known_classes is None else set(map(str, known_classes))
        data = _DirectoryReader(held_out, class_names).read_root(list_directory(path))
    elif is_list(path):
        data = ImageList(path).read_labelled(held_out)
    else:
        _check_not_archive(path)
        raise HandfulError(
            f"{path} is not a directory of class directories, a .csv or .jsonl list, or a .parquet file."
        )
    data.notes += describe_unread_pages(data.images)
    return data


def find_images(paths: Iterable[Path]) -> list[ImageInput]:
    """Return the images of files, directories, lists and patterns, and warn of what is omitted."""
    all_data = LabelledImages()
    for path in (match for pattern in paths for match in _expand_wildcards(pattern)):
        data = read_unlabelled_images(path)
        if not data.images:
            raise HandfulError("\n".join([f"{path} holds no images.", *data.notes]))
        all_data.extend(data)
    emit_warnings(*all_data.notes, *describe_unread_pages(all_data.images))
    return all_data.images


def read_unlabelled_images(path: Path) -> LabelledImages:
    if os.path.isdir(path):  # noqa: PTH112  Unlike Path.is_dir, it accepts a name of any length.
        files = (directory := list_directory(path)).list_all_files()
        data, shards = LabelledImages([*filter(is_image, files)]), _select_shards(files)
        for shard in shards:
            data.extend(ImageList(shard).read_unlabelled())
        unread_files = sorted({file for file in files if not is_image(file)} - {*shards})
        data.notes += describe_unread(unread_files, directory.list_all_hidden())
        return data
    if is_list(path) and path.exists():
        return ImageList(path).read_unlabelled()
    _check_not_archive(path)
    return LabelledImages([path])  # A missing file is reported with the other unreadable ones.


def drop_unreadable(data: LabelledImages) -> LabelledImages:
    """Return `data` without the images that cannot be decoded, and warn of each of those."""
    keep_mask = []
    for result in try_decode_images(data.images, _READABILITY_SIZE):
        keep_mask.append(not isinstance(result, UnreadableImageError))
        if not keep_mask[-1]:
            emit_warnings(f"Skipped {result}")
    columns = (data.images, data.labels, data.groups)
    images, labels, groups = (list(compress(column, keep_mask)) for column in columns)
    return LabelledImages(images, labels, groups)


class _DirectoryReader:
    """One read of a directory tree, in which each directory is listed and each list is parsed once."""

    def __init__(self, held_out: bool, known_classes: Container[str] | None) -> None:
        self._held_out = held_out
        self._known_classes = known_classes
        self._open_list = cache(ImageList)

    def read_root(self, root: Directory) -> LabelledImages:
        files = root.list_all_files()
        if shards := _select_shards(files):
            data = self._read_lists(root.path, shards)
            data.notes += describe_omitted([*filter(is_image, files)], "image(s) beside the Parquet files")
            return data
        if not root.has_images:
            for path in files:
                _check_not_archive(path)
        return self._read_layout(root)

    def _read_layout(self, root: Directory) -> LabelledImages:
        lists, children = self._find_label_lists(root), root.children_with_images
        if splits := _find_split_directories(children, bool(lists)):
            has_split_lists = all(parse_split(path.stem) for path in lists)
            needs_list = not (_is_labelled(splits.get("train", [root])[0]) or has_split_lists)
        else:
            needs_list = len(children) < 2
        standard_lists = [path for path in lists if path.stem.lower() in _STANDARD_LIST_STEMS]
        if used_lists := standard_lists or (lists if needs_list else []):
            data = self._read_lists(root.path, used_lists)
            data.notes += describe_omitted(
                [path for path in lists if path not in used_lists], "label list(s)"
            )
            data.notes += _describe_unlisted(root, data)
            return data
        if splits:
            data, used_lists = self._read_split_directories(root.path, splits, lists)
            other_paths = [child.path for child in children if not parse_split(child.path.name)]
            data.notes += describe_omitted(other_paths, "directory(ies) beside the splits")
        elif len(children) == 1 and self._is_wrapper(children[0]):
            data = self._read_layout(children[0])
            data.notes.insert(0, f"{root.path} holds one directory, so {children[0].path} is read.")
        else:
            data = self._read_class_directories(root)
        other_files = [path for path in root.files if not is_image(path) and path not in lists]
        unused_lists = [path for path in lists if path not in used_lists]
        data.notes += [
            *(f"The label list {path} is not used. To use it, pass it." for path in unused_lists),
            *describe_omitted([*filter(is_image, root.files)], "image(s) that are in no class directory"),
            *describe_unread(other_files, root.hidden_entries),
        ]
        return data

    def _read_split_directories(
        self, root: Path, splits: dict[Split, list[Directory]], lists: list[Path]
    ) -> tuple[LabelledImages, list[Path]]:
        """Return one split, and those of `lists` that label it, as train.csv labels train_images."""

        def select_lists(split: Split) -> list[Path]:
            split_lists = [path for path in lists if parse_split(path.stem) == split]
            return [] if _is_labelled(splits[split][0]) else split_lists

        def read_images(split: Split) -> LabelledImages:
            if split_lists := select_lists(split):
                data = self._read_lists(root, split_lists)
                data.notes += _describe_unlisted(splits[split][0], data)
                return data
            if len(paths := [directory.path for directory in splits[split]]) > 1:
                raise HandfulError(
                    f"Several directories may be the {split} split: {format_list(paths)}. Pass one of them."
                )
            return self._read_layout(splits[split][0])

        split, data = read_split(root, splits, self._held_out, read_images)
        data.notes.insert(0, f"{root} is already split, so only {splits[split][0].path} is used.")
        return data, select_lists(split)

    def _read_lists(self, root: Path, paths: list[Path]) -> LabelledImages:
        """Read one split of Parquet shards, or of label lists."""

        def read_files(paths: list[Path]) -> LabelledImages:
            if len(paths) > 1 and not all(map(is_parquet, paths)):
                raise HandfulError(f"{root} has several label lists: {format_list(paths)}. Pass one of them.")
            data, failures = LabelledImages(), []
            for path in paths:
                try:
                    data.extend(self._open_list(path).read_labelled(self._held_out))
                except UnlabelledDataError as error:
                    failures.append(str(error))
            if not data.images:
                raise UnlabelledDataError(failures[0])
            data.notes += failures + [f"The labels are read from {paths[0]}."] * (not is_parquet(paths[0]))
            return data

        splits = detect_splits(
            paths, lambda path: reversed(path.relative_to(root).with_suffix("").parts), "unlabelled"
        )
        if not splits:
            return read_files(paths)
        if "unlabelled" in splits:  # Files without a split's name, beside `test`.
            splits.setdefault("train", splits["unlabelled"])
        split, data = read_split(root, splits, self._held_out, lambda split: read_files(splits[split]))
        data.notes.insert(0, f"{root} is already split, so only its '{split}' files are used.")
        return data

    def _read_class_directories(self, root: Directory) -> LabelledImages:
        """Read one class for each subdirectory, with every image at any depth below it."""
        data, unread_files, hidden_entries = LabelledImages(), [], []
        for child in root.children:
            images = list(filter(is_image, files := child.list_all_files()))
            unread_files += [path for path in files if not is_image(path)]
            hidden_entries += child.list_all_hidden()
            data.images += images
            data.labels += [child.path.name] * len(images)
        if not data.images:
            content = "images but no classes: it has no class directories" if root.has_images else "no images"
            lists = list(filter(is_list, root.files))
            advice = f"If {lists[0]} labels them, pass that file" if lists else "Or list them in a CSV file"
            raise UnlabelledDataError(
                f"{root.path} holds {content}. Put the images of each class in a subdirectory of its name. "
                f"{advice}, with a 'path' and a 'label' column."
            )
        empty_paths = [child.path for child in root.children if not child.has_images]
        if empty_paths and not self._held_out:
            raise HandfulError(
                f"These class directories hold no images. Fill or remove them:{format_lines(empty_paths)}"
            )
        data.notes += describe_omitted(empty_paths, "class directory(ies) with no images")
        data.notes += describe_unread(unread_files, hidden_entries)
        return data

    def _find_label_lists(self, directory: Directory) -> list[Path]:
        paths = []
        for path in filter(is_list, directory.files):
            with suppress(HandfulError, OSError):
                paths += [path] if self._open_list(path).has_ground_truth() else []
        return paths

    def _is_wrapper(self, directory: Directory) -> bool:
        """Return whether a directory without siblings holds the data set, and is not one class."""
        if self._find_label_lists(directory):
            return True
        children, name, classes = directory.children_with_images, directory.path.name, self._known_classes
        if not children or sum(map(is_image, directory.files)) > len(children):
            return False
        if classes is None or name == directory.path.parent.name:
            return True
        return name not in classes and any(
            child.path.name in classes or parse_split(child.path.name) or self._is_wrapper(child)
            for child in children
        )


def _find_split_directories(directories: list[Directory], has_lists: bool) -> dict[Split, list[Directory]]:
    """Return the directories of each split, or none if they are classes, as `train` is beside `bus`."""
    if len(directories) == 1 and parse_split(directories[0].path.name) == "train":
        return {"train": directories} if _is_labelled(directories[0]) else {}
    splits = detect_splits(directories, lambda directory: [directory.path.name])
    has_only_splits = sum(map(len, splits.values())) == len(directories)
    return splits if has_only_splits or has_lists or any(map(_is_labelled, splits.get("train", ()))) else {}


def _is_labelled(directory: Directory) -> bool:
    return bool(directory.children_with_images) or any(map(is_list, directory.files))


def _describe_unlisted(directory: Directory, data: LabelledImages) -> list[str]:
    listed_paths = {image.absolute() for image in data.images if isinstance(image, Path)}
    paths = [
        path for path in filter(is_image, directory.list_all_files()) if path.absolute() not in listed_paths
    ]
    return describe_omitted(paths, "image(s) that no row in use names")


def _select_shards(files: list[Path]) -> list[Path]:
    """Return the Parquet files, if they hold more images than there are image files."""
    shards, image_count = list(filter(is_parquet, files)), sum(map(is_image, files))
    if not (shards and image_count):
        return shards
    from handful.data.parquet import count_embedded_images

    counts = {shard: count for shard in shards if (count := count_embedded_images(shard))}
    return list(counts) if sum(counts.values()) > image_count else []


def _check_not_archive(path: Path) -> None:
    if path.name.lower().endswith(_ARCHIVE_SUFFIXES) and path.is_file():
        raise HandfulError(f"{path} is an archive. Extract (unzip) it, and pass the directory.")


def _expand_wildcards(path: Path) -> list[Path]:
    """Expand `*` and `?`, which Windows shells leave to the program. Brackets stay literal, as there."""
    if not {"*", "?"} & set(str(path)) or os.path.lexists(path):
        return [path]
    return sorted(map(Path, glob.glob(str(path).replace("[", "[[]")))) or [path]  # noqa: PTH207
