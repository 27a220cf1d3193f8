"""The `images`, `labels` and `groups` arguments of Python calls, converted, paired and validated."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, ParamSpec, TypeAlias, TypeVar

import numpy as np
from PIL import Image

from handful.data.adapters import (
    Rows,
    is_dataset,
    is_dataset_dict,
    list_values,
    read_rows,
    spool_images,
)
from handful.data.columns import (
    Table,
    find_label_column,
    format_cell,
    parse_groups,
    parse_labels,
    read_labelled_rows,
    select_class_index_column,
)
from handful.data.decoding import (
    EMPTY_PATH_REASON,
    ImageInput,
    convert_image,
    convert_tensor,
    describe_unread_pages,
    get_image_name,
    is_tensor,
)
from handful.data.labels import (
    Label,
    LabelledImages,
    UnlabelledDataError,
    normalize_label,
    validate_group,
    validate_label,
)
from handful.data.sources import find_images, read_labelled_images
from handful.data.splits import detect_splits, read_split
from handful.errors import HandfulError, emit_warnings, format_list, format_suggestion

if TYPE_CHECKING:
    from torch import Tensor
    from torch.utils.data import Dataset

P = ParamSpec("P")
R = TypeVar("R")
AnyImage: TypeAlias = "ImageInput | Tensor | bytes | IO[bytes]"
Images: TypeAlias = "Iterable[Any] | Dataset[Any] | AnyImage"  # An iterable of images, or a data set.

_SCIKIT_LEARN_NAMES = {"X": "images", "y": "labels"}
_NO_LABELS_MESSAGE = (
    "Pass a label for each image, or a source with its own labels: the path of a directory, CSV or "
    "Parquet file, or a DataFrame or data set with a 'label' column."
)


def accept_scikit_learn_names(method: Callable[P, R]) -> Callable[P, R]:
    """Let `method` take `X=` and `y=` for `images` and `labels`."""

    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        for alias, name in _SCIKIT_LEARN_NAMES.items():
            if alias in kwargs and name not in kwargs:
                kwargs[name] = kwargs.pop(alias)
        return method(*args, **kwargs)

    return call


def iterate_images(images: Images) -> Iterable[ImageInput]:
    """Return a list or, for a generator or an iterable data set, an iterator that copies each image."""
    if isinstance(images, str | os.PathLike):
        return find_images([Path(images)])
    if not is_dataset(images):
        return _convert_images(images)
    sources = read_rows(images, with_columns=False).images
    emit_warnings(*describe_unread_pages(sources if isinstance(sources, list) else ()))
    return sources


def collect_images(images: Images) -> list[ImageInput]:
    sources = iterate_images(images)
    return spool_images(sources) if is_dataset(images) and not isinstance(sources, list) else list(sources)


def collect_labelled_images(
    images: Images,
    labels: Iterable[Any] | None,
    groups: Iterable[Any] | None = None,
    held_out: bool = False,
    known_classes: Iterable[Label] | None = None,
) -> LabelledImages:
    """Pair `images` with `labels` and `groups`, or with their own, and warn of what is omitted.

    `held_out` and `known_classes` are as in `read_labelled_images`.
    """
    if is_dataset(images):
        data = read_labelled_dataset(images, labels, groups, held_out, known_classes)
    else:
        if isinstance(images, Mapping) and labels is None:
            labels = list(images.values())
        if labels is not None:
            if not (_is_scalar(labels) or isinstance(labels, Mapping | set | frozenset)):
                labels = list_values(labels)
            sources = list(_convert_images(images, len(labels) if isinstance(labels, list) else None))
            data = LabelledImages(sources, _align_values("labels", labels, sources, images))
        elif isinstance(images, str | os.PathLike):
            data = read_labelled_images(Path(images), held_out, known_classes)
        else:
            raise HandfulError(_NO_LABELS_MESSAGE)
        if groups is not None:
            data.groups = _align_values("groups", groups, data.images, images)
    emit_warnings(*data.notes)
    return data


def read_labelled_dataset(
    dataset: Any,
    labels: Any = None,
    groups: Any = None,
    held_out: bool = False,
    known_classes: Iterable[Label] | None = None,
) -> LabelledImages:
    """Read a DataFrame or a data set. `labels` and `groups` may also be column names.

    A class index becomes its name where the data set has class names. Values given as `labels` stay as
    they are. With `held_out`, both take the form, name or index, that `known_classes` have.
    """
    classes = None if known_classes is None else list(dict.fromkeys(known_classes))
    split_names = dataset if is_dataset_dict(dataset) and isinstance(labels, str | None) else ()
    if splits := detect_splits(split_names, lambda name: [str(name)]):
        split, data = read_split(
            "The DatasetDict",
            splits,
            held_out,
            lambda split: read_labelled_dataset(dataset[splits[split][0]], labels, groups, held_out, classes),
        )
        data.notes.insert(0, f"The DatasetDict is already split, so only '{splits[split][0]}' is used.")
        return data

    rows = read_rows(dataset)
    if not (images := list(rows.images)):
        raise UnlabelledDataError(f"{rows.source} holds no images.")
    header = list(rows.columns)

    def align_values(parameter: str, values: Any) -> list[Any]:
        if not (rows.has_row_order or _is_scalar(values) or isinstance(values, Mapping)):
            raise HandfulError(f"images is a shuffled DataLoader, which has no order to pair {parameter} by.")
        return _align_values(parameter, values, images, dataset)

    table = Table(rows.source, header, range(len(images)), rows.read_cells, "row")
    if isinstance(groups, str | None):
        group_column = None if groups is None else _find_named_column("groups", groups, table)
        group_values = parse_groups(table, group_column)
    else:
        group_values = align_values("groups", groups)

    is_column = isinstance(labels, str) and not _is_class_name(labels, header, classes, held_out)
    name = labels if is_column else select_class_index_column(rows.class_names, header)
    column = None
    if labels is None or name or rows.class_names:
        column = _find_named_column("labels", name, table) if name else find_label_column(table, None)
    if labels is None or is_column:
        has_image = [getattr(image, "reason", None) != EMPTY_PATH_REASON for image in images]
        data = read_labelled_rows(
            table,
            _read_label_column(rows, table, column),
            group_values,
            has_image,
            lambda indices, _: LabelledImages([images[index] for index in indices]),
            held_out,
        )
    else:
        data = LabelledImages(images, align_values("labels", labels), group_values)
    if held_out and classes and column is not None and (class_names := rows.class_names.get(header[column])):
        data.labels = _match_label_form(data.labels, class_names, classes)
    data.notes += describe_unread_pages(data.images)
    return data


def _read_label_column(rows: Rows, table: Table, column: int | None) -> list[Label | None]:
    """Return each row's label in its own type, or None. One-hot columns and lists give text."""
    if not table.header:
        raise UnlabelledDataError(_NO_LABELS_MESSAGE)
    values = [] if column is None else rows.read_values(column)
    if column is None or any(isinstance(value, list | dict) for value in values):
        values = parse_labels(table, None, column)
    return [
        validate_label(value, index) if format_cell(value) else None for index, value in enumerate(values)
    ]


def _find_named_column(parameter: str, name: str, table: Table) -> int:
    if name not in table.header:
        raise HandfulError(
            f"{parameter} must name a column ({format_list(table.header) or 'there is none'}), got '{name}'."
            + format_suggestion(name, table.header)
        )
    return table.header.index(name)


def _is_class_name(text: str, header: list[str], known_classes: list[Label] | None, held_out: bool) -> bool:
    """Return whether `labels=text` is one label for all images, and not a column name or a misspelt one."""
    if known_classes is None or text in header:
        return False
    return text in known_classes or not (held_out or get_close_matches(text, header, cutoff=0.8))


def _match_label_form(labels: list[Label], class_names: list[Any], known_classes: list[Label]) -> list[Label]:
    """Return `labels` all as names or all as indices, whichever matches more of `known_classes`."""
    index_by_name = {name: index for index, name in enumerate(class_names)}
    forms = [labels]
    if all(label in index_by_name for label in labels):
        forms.append([index_by_name[label] for label in labels])
    elif all(type(label) is int and 0 <= label < len(class_names) for label in labels):
        forms.append([class_names[int(label)] for label in labels])
    keys, is_text = set(map(normalize_label, known_classes)), isinstance(known_classes[0], str)
    # Names such as "10" match indices too, and then the type decides.
    return max(
        forms,
        key=lambda form: (len(keys & set(map(normalize_label, form))), isinstance(form[0], str) == is_text),
    )


def _convert_images(images: Any, label_count: int | None = None) -> Iterable[ImageInput]:
    was_tensor = is_tensor(images)
    images = convert_tensor(images) if was_tensor else images
    if isinstance(images, np.ndarray) and images.dtype.kind in "uifb":
        return [images] if _is_single_image(images.shape, was_tensor, label_count) else list(images)
    if isinstance(images, np.ndarray) and images.shape[1:] == (1,):
        images = images[:, 0]
    if (
        _is_scalar(images)
        or isinstance(images, Image.Image | bytearray | memoryview)
        or hasattr(images, "readline")
    ):
        images = [images]
    if not isinstance(images, list | tuple | set | frozenset | Mapping | np.ndarray):
        return _copy_images(images)
    converted = [convert_image(image, index) for index, image in enumerate(images)]
    emit_warnings(*describe_unread_pages(converted))
    return converted


def _copy_images(images: Iterable[Any]) -> Iterator[ImageInput]:
    for index, image in enumerate(images):
        emit_warnings(*describe_unread_pages([image]))
        yield convert_image(image, index, copy=True)


def _is_single_image(shape: tuple[int, ...], was_tensor: bool, label_count: int | None) -> bool:
    """Return whether an array is one image. With three axes, it may be a batch of grey frames."""
    if len(shape) != 3:
        return len(shape) == 2
    if label_count is not None:
        return label_count != shape[0] and (shape[0] <= 4 or shape[2] <= 4)
    if was_tensor and shape[0] == 4 and shape[2] > 4:
        raise HandfulError(
            f"images of shape {list(shape)} may be one RGBA image or four grey frames. "
            "Pass images[None] for the first, or images[:, None] for the second."
        )
    return shape[2] in {1, 3, 4} or shape[0] in {1, 3}


def _is_scalar(value: Any) -> bool:
    return (
        isinstance(value, str | bytes) or not isinstance(value, Iterable) or getattr(value, "ndim", None) == 0
    )


def _align_values(parameter: str, values: Any, sources: list[ImageInput], images: Any) -> list[Any]:
    """Return a valid value for each of `sources`: the only one, the one at its index, or its path's."""
    validate_value = validate_label if parameter == "labels" else validate_group
    return [
        validate_value(value, index)
        for index, value in enumerate(_pair_values(parameter, values, sources, images))
    ]


def _pair_values(parameter: str, values: Any, sources: list[ImageInput], images: Any) -> list[Any]:
    if _is_scalar(values):
        return [values] * len(sources)
    if isinstance(values, Mapping):
        value_by_path = {
            Path(key).absolute(): value for key, value in values.items() if isinstance(key, str | os.PathLike)
        }
        paths = [Path(get_image_name(source, index)) for index, source in enumerate(sources)]
        if missing_paths := [path for path in paths if path.absolute() not in value_by_path]:
            raise HandfulError(
                f"{parameter} is a mapping, so it needs each image's path as a key, "
                f"but lacks {missing_paths[0]}."
            )
        return [value_by_path[path.absolute()] for path in paths]
    for name, argument in (("images", images), (parameter, values)):
        if isinstance(argument, set | frozenset):
            raise HandfulError(
                f"{name} is a set, which has no order to pair images and {parameter} by. Pass a list."
            )
    if len(values := list_values(values)) != len(sources):
        raise HandfulError(
            f"There are {len(sources)} images but {len(values)} {parameter}. Give one for each."
        )
    return values
