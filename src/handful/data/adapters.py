"""DataFrames, Hugging Face data sets and PyTorch data sets as rows of images and other values.

None of those libraries is imported here: an instance can exist only where its module is already loaded.
"""

import os
import pickle
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from handful.data.columns import (
    LABEL_HEADERS,
    PATH_HEADERS,
    Table,
    apply_class_names,
    find_embedded_column,
    find_path_column,
    format_cell,
    normalize_header,
    select_embedded_column,
)
from handful.data.decoding import (
    EMPTY_PATH_REASON,
    ImageBytes,
    ImageInput,
    LazyImage,
    MissingImage,
    convert_image,
    describe_failure,
    get_image_name,
)
from handful.data.labels import Label, normalize_label
from handful.errors import HandfulError, emit_warnings

_Indices: TypeAlias = Sequence[int] | None  # The rows of a Subset, or None for all.

_TORCH_DATA, _TORCHVISION_FOLDER = "torch.utils.data", "torchvision.datasets.folder"
# Submodules, since many projects have a `datasets` module of their own.
_HUGGING_FACE_ITERABLE, _HUGGING_FACE_IMAGE = "datasets.iterable_dataset", "datasets.features.image"
_SOURCE = "The data set"
_ARROW_BATCH_SIZE = 1000
_MAX_SPOOLED_MEMORY_BYTES = 64 * 2**20


@dataclass
class Rows:
    """The images of a data set, and its other columns."""

    images: Iterable[ImageInput]  # A list, except from an iterable data set without `with_columns`.
    columns: dict[str, Any] = field(default_factory=dict)  # Each is an argument for `list_values`.
    class_names: dict[str, list[Any]] = field(default_factory=dict)  # For columns of class indices.
    source: str = _SOURCE
    has_row_order: bool = True  # False where each pass may shuffle the rows.

    def read_values(self, column: int) -> list[Any]:
        """Return a column's Python values, with class names in place of class indices."""
        name = list(self.columns)[column]
        values = map(_convert_value, list_values(self.columns[name]))
        return [apply_class_names(value, self.class_names.get(name), self.source) for value in values]

    def read_cells(self, column: int) -> list[str]:
        """Return a column as text. pandas converts integers to floats if any value is missing."""
        return [
            normalize_label(value) if isinstance(value, float) and value == value else format_cell(value)
            for value in self.read_values(column)
        ]


def _is_instance(value: object, module_name: str, *class_names: str) -> bool:
    module = sys.modules.get(module_name)
    return isinstance(value, tuple(filter(None, (getattr(module, name, None) for name in class_names))))


def is_dataset_dict(value: object) -> bool:
    return _is_instance(value, "datasets.dataset_dict", "DatasetDict", "IterableDatasetDict")


def is_dataset(value: object) -> bool:
    return (
        _is_instance(value, "pandas", "DataFrame", "Series")
        or _is_hugging_face(value)
        or is_dataset_dict(value)
        or _is_instance(value, _TORCH_DATA, "Dataset", "DataLoader")
        # PyTorch accepts any class with these two methods as a map-style data set.
        or (hasattr(value, "__getitem__") and hasattr(value, "__len__") and not isinstance(value, Iterable))
    )


def read_rows(dataset: Any, with_columns: bool = True, indices: _Indices = None) -> Rows:
    """Return the rows of anything that `is_dataset` accepts. The images are fetched on demand."""
    if _inherits_getitem(dataset, _TORCH_DATA, "Subset"):
        subset_indices = dataset.indices if indices is None else (dataset.indices[index] for index in indices)
        return read_rows(dataset.dataset, with_columns, list(map(int, subset_indices)))
    if is_dataset_dict(dataset):
        if len(dataset) != 1:
            raise HandfulError(f"images has the splits {list(dataset)}. Pass one of them.")
        return read_rows(next(iter(dataset.values())), with_columns)
    if _is_instance(dataset, "pandas", "DataFrame", "Series"):
        return _read_frame(dataset if indices is None else dataset.iloc[indices])
    if _is_hugging_face(dataset):
        return _read_hugging_face(dataset if indices is None else dataset.select(indices), with_columns)
    if _is_instance(dataset, _TORCH_DATA, "DataLoader"):
        rows = _read_iterable(_iterate_loader(dataset), with_columns)
        sampler = getattr(dataset.batch_sampler, "sampler", dataset.sampler)
        rows.has_row_order = not _is_instance(
            sampler, _TORCH_DATA, "RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler"
        )
    elif _is_instance(dataset, _TORCH_DATA, "IterableDataset"):
        rows = _read_iterable(dataset, with_columns)
    elif hasattr(dataset, "__len__"):
        rows = _read_map_style(dataset, range(len(dataset)) if indices is None else indices, with_columns)
    else:
        raise HandfulError(f"images must have a length, but {type(dataset).__name__} defines no __len__.")
    if with_columns and "label" in rows.columns and (class_names := _get_class_names(dataset)):
        labels = rows.columns["label"]
        if all(label is None or (type(label) is int and -1 <= label < len(class_names)) for label in labels):
            rows.class_names["label"] = class_names
    return rows


def list_values(column: Any) -> list[Any]:
    """Return a column as Python values, with None for pandas' missing values."""
    if _is_instance(column, "pandas", "DataFrame") and column.shape[1] == 1:
        column = column.iloc[:, 0]
    if _is_instance(column, "pandas", "Series", "Index"):
        return [None if is_null else value for value, is_null in zip(column, column.isna(), strict=True)]
    return column.to_pylist() if hasattr(column, "to_pylist") else list(column)


def _convert_value(value: Any) -> Any:
    """Return a tensor or an array as a Python scalar if it has one element, and otherwise as a list."""
    if not hasattr(value, "tolist"):
        return value
    return value.item() if set(value.shape) <= {1} else value.tolist()


def spool_images(images: Iterable[ImageInput]) -> list[ImageInput]:
    """Return the images of a single pass as a list, whose pixels are in a temporary file."""
    stream, lock = tempfile.SpooledTemporaryFile(_MAX_SPOOLED_MEMORY_BYTES), threading.Lock()  # noqa: SIM115

    def fetch_image(offset: int) -> ImageInput:
        with lock:
            stream.seek(offset)
            return pickle.load(stream)  # Only this function has written to the anonymous file.

    weakref.finalize(fetch_image, stream.close)
    spooled_images: list[ImageInput] = []
    for index, image in enumerate(images):
        if isinstance(image, Image.Image) and image.mode == "P":
            image = image.convert("RGBA")  # Pickling drops the opacities of a palette.
        if isinstance(image, Image.Image | np.ndarray | ImageBytes):
            offset = stream.tell()
            pickle.dump(image, stream)
            image = LazyImage(get_image_name(image, index), fetch_image, offset)
        spooled_images.append(image)
    return spooled_images


def _read_frame(frame: Any) -> Rows:
    source = "The DataFrame"
    frame = frame.to_frame() if frame.ndim == 1 else frame
    if frame.columns.has_duplicates:
        raise HandfulError(
            f"{source} has two columns named '{frame.columns[frame.columns.duplicated()][0]}'."
        )
    columns = {str(name): column for name, column in frame.items()}
    samples = {name: next(iter(column.dropna().iloc[:1]), None) for name, column in columns.items()}
    cells = list_values(columns.pop(_select_image_column(source, samples)))
    return Rows([_convert_cell(cell, index) for index, cell in enumerate(cells)], columns, source=source)


def _read_hugging_face(dataset: Any, with_columns: bool) -> Rows:
    """Read the stored values, so that handful decodes the images whatever the data set's format is."""
    features = dataset.features or {}
    if _is_instance(dataset, _HUGGING_FACE_ITERABLE, "IterableDataset"):
        dataset = dataset.with_format(None)
        rows = _read_iterable(dataset.decode(False) if features else dataset, with_columns)
    else:
        if dataset.format["type"] == "custom":
            emit_warnings("The data set's transform is not applied: its stored images are read.")
        rows = _read_arrow(dataset.with_format("arrow"), with_columns)
    for name in rows.columns:
        feature = getattr(features.get(name), "feature", features.get(name))  # Inside any list feature.
        if class_names := getattr(feature, "names", None):
            rows.class_names[name] = class_names
    return rows


def _read_arrow(dataset: Any, with_columns: bool) -> Rows:
    if not len(dataset):
        return Rows([])
    (samples,) = dataset[0].to_pylist()
    for name, feature in dataset.features.items():
        if _is_instance(feature, _HUGGING_FACE_IMAGE, "Image"):  # The first row's may be null.
            samples[name] = b""
    image_name = _select_image_column(_SOURCE, samples)
    image_column = dataset.select_columns([image_name])
    dtype = dataset.features[image_name].dtype if hasattr(dataset.features[image_name], "shape") else None

    def fetch_image(index: int) -> ImageInput:
        cell = image_column[index].column(0).to_pylist()[0]
        return _convert_cell(np.array(cell, dtype) if isinstance(cell, list) else cell, index)

    images: list[ImageInput] = []
    for batch in image_column.iter(_ARROW_BATCH_SIZE):
        for cell in batch.column(0):  # Arrow scalars, which copy no bytes.
            path, is_embedded = None, True
            if cell.is_valid and isinstance(cell, Mapping):
                path, is_embedded = cell["path"].as_py() if "path" in cell else None, cell["bytes"].is_valid
            elif isinstance(samples[image_name], str):
                path, is_embedded = cell.as_py(), False
            if cell.is_valid and (is_embedded or "://" in (path or "")):
                images.append(LazyImage(path or f"image {len(images)}", fetch_image, len(images)))
            else:
                images.append(_convert_cell(path, len(images)))
    names = [name for name, value in samples.items() if name != image_name and _is_small(name, value)]
    return Rows(images, {name: dataset[name] for name in names if with_columns})


def _read_map_style(dataset: Any, indices: Sequence[int], with_columns: bool) -> Rows:
    lock = threading.Lock()  # PyTorch reads in processes, so a data set need not be thread-safe.

    def fetch_image(index: int) -> ImageInput:
        with lock:
            return _split_item(dataset[index], index)[0]

    if _inherits_getitem(dataset, _TORCHVISION_FOLDER, "DatasetFolder"):
        samples = [dataset.samples[index] for index in indices]
        paths = [os.fspath(path) for path, _ in samples]
        labels = [
            _convert_value((dataset.target_transform or _convert_value)(target)) for _, target in samples
        ]
        # handful's own decoding keeps orientation, transparency and bit depth.
        if dataset.transform is None and dataset.loader is sys.modules[_TORCHVISION_FOLDER].default_loader:
            return Rows(paths, {"label": labels})
        return Rows(list(map(LazyImage, paths, [fetch_image] * len(paths), indices)), {"label": labels})

    images: list[ImageInput] = [LazyImage(f"image {index}", fetch_image, index) for index in indices]
    records: list[dict[str, Any] | None] = []
    for row_index, index in enumerate(indices if with_columns else ()):
        try:
            item = dataset[index]
        except Exception as error:  # It is reported like any unreadable image.
            images[row_index] = MissingImage(f"image {index}", describe_failure(error))
            if len(records) == len(indices) - 1 and not any(record is not None for record in records):
                raise HandfulError(f"Cannot read any item of {type(dataset).__name__}: {error!r}") from error
            records.append(None)
            continue
        image, record = _split_item(item, index)
        if isinstance(image, str | os.PathLike):
            images[row_index] = image
        records.append(record)
    # An unreadable item takes another's values, so that it is reported as unreadable and not as unlabelled.
    substitute = next(filter(None, records), {})
    return Rows(images, _collect_columns([substitute if record is None else record for record in records]))


def _read_iterable(items: Iterable[Any], with_columns: bool) -> Rows:
    records = []

    def iterate_images() -> Iterator[ImageInput]:
        for index, item in enumerate(items):
            image, record = _split_item(item, index)
            if with_columns:
                records.append(record)
            yield image

    return (
        Rows(spool_images(iterate_images()), _collect_columns(records))
        if with_columns
        else Rows(iterate_images())
    )


def _iterate_loader(loader: Any) -> Iterator[Any]:
    """Yield the items of a DataLoader's batches, so that its sampler applies."""

    def split_batch(batch: Any) -> Iterable[Any]:
        if isinstance(batch, Mapping):
            return (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=False))
        if not isinstance(batch, list | tuple):
            return batch
        first = batch[0]  # The images of a collated batch, or else one item.
        if loader.collate_fn is sys.modules[_TORCH_DATA].default_collate:
            is_collated = not isinstance(first, str | bytes)
        elif isinstance(first, tuple | list):
            is_collated = all(map(_is_embedded_image, first))
        else:
            is_collated = getattr(first, "ndim", 0) == 4
        return zip(*batch, strict=False) if is_collated else batch

    for batch in loader:
        yield from [batch] if loader.batch_sampler is None else split_batch(batch)


def _split_item(item: Any, index: int) -> tuple[ImageInput, dict[str, Any]]:
    """Return a copy of the image in an item, and its other values by name."""
    image, record = item, {}
    if isinstance(item, Mapping):
        record = {str(name): value for name, value in item.items()}
        image = record.pop(_select_image_column(_SOURCE, record))
    elif isinstance(item, tuple | list):
        image, record = item[0], dict(zip(["label"], item[1:], strict=False))
    record = {name: _convert_value(value) for name, value in record.items() if _is_small(name, value)}
    return _convert_cell(image, index, copy=True), record


def _collect_columns(records: list[dict[str, Any]]) -> dict[str, Any]:
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name) for record in records] for name in names}


def _select_image_column(source: str, samples: dict[str, Any]) -> str:
    """Return the name of the image column, given one value of each column."""
    if len(samples) == 1:
        return next(iter(samples))
    embedded_names = [name for name, value in samples.items() if _is_embedded_image(value)]
    if name := find_embedded_column(embedded_names):
        return name
    if embedded_names:  # A mask may accompany a path, and an image may accompany its former file name.
        for name, value in samples.items():
            is_path = normalize_header(name) in PATH_HEADERS and isinstance(value, str | os.PathLike)
            if is_path and os.path.isfile(value):  # noqa: PTH113  Unlike Path.is_file, it accepts any text.
                return name
        return select_embedded_column(source, embedded_names)
    table = Table(source, list(samples), (), lambda _: [])
    name = table.header[find_path_column(table)]
    if not isinstance(samples[name], str | os.PathLike | None):
        raise HandfulError(f"{source} has no 'path' or 'image' column: '{name}' holds {samples[name]!r}.")
    return name


def _is_embedded_image(value: Any) -> bool:
    is_nested_list = isinstance(value, list) and bool(value) and isinstance(value[0], list)
    is_encoded = isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value)
    return is_nested_list or is_encoded or isinstance(value, Image.Image) or getattr(value, "ndim", 0) >= 2


def _is_small(name: str, value: Any) -> bool:
    """Return whether to keep a value: not a mask or an embedding, whose total size is unbounded."""
    is_scalar = isinstance(value, str | int | float | None) or set(getattr(value, "shape", [0])) <= {1}
    return is_scalar or (normalize_header(name) in LABEL_HEADERS and not _is_embedded_image(value))


def _convert_cell(cell: Any, index: int, copy: bool = False) -> ImageInput:
    if isinstance(cell, dict):  # An undecoded Hugging Face image.
        content, path = cell.get("bytes"), cell.get("path")
        if content:
            return ImageBytes(path or f"image {index}", content)
        if (
            path and "://" in path and (module := sys.modules.get(_HUGGING_FACE_IMAGE))
        ):  # An archive or a URL.
            return module.Image().decode_example(cell)
        cell = path
    if cell is None or (isinstance(cell, str) and not cell):
        return MissingImage(f"image {index}", EMPTY_PATH_REASON)
    return convert_image(cell, index, copy)


def _is_hugging_face(value: object) -> bool:
    return _is_instance(value, "datasets.arrow_dataset", "Dataset") or _is_instance(
        value, _HUGGING_FACE_ITERABLE, "IterableDataset"
    )


def _inherits_getitem(dataset: Any, module_name: str, class_name: str) -> bool:
    """Return whether `dataset` is of that class, and its attributes therefore describe its items."""
    return _is_instance(dataset, module_name, class_name) and (
        type(dataset).__getitem__ is getattr(sys.modules[module_name], class_name).__getitem__
    )


def _get_class_names(dataset: Any) -> list[Any] | None:
    """Return torchvision's `classes`, unless the targets may no longer index it."""
    if _is_instance(dataset, _TORCH_DATA, "Subset", "DataLoader"):
        return _get_class_names(dataset.dataset)
    if _is_instance(dataset, _TORCH_DATA, "ConcatDataset"):
        class_names, *other_names = map(_get_class_names, dataset.datasets)
        if any(names != class_names for names in other_names):
            raise HandfulError(
                "The parts of the ConcatDataset have different `classes`, so their class indices conflict. "
                "Pass one part to `fit`, and the others to `add`."
            )
        return class_names
    if _is_hugging_face(dataset):
        return getattr((dataset.features or {}).get("label"), "names", None)
    classes = getattr(dataset, "classes", None)
    if getattr(dataset, "target_transform", None) or not isinstance(classes, list | tuple | np.ndarray):
        return None
    names = list(map(_convert_value, classes))
    # Equal names would merge two classes.
    return names if all(isinstance(name, Label) for name in names) and len(set(names)) == len(names) else None
