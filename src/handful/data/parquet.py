"""Parquet files with an image column, as Hugging Face data sets store them."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from handful.data.columns import (
    LABEL_HEADERS,
    Table,
    apply_class_names,
    format_cell,
    normalize_header,
    select_class_index_column,
    select_embedded_column,
)
from handful.data.decoding import ImageInput, ImageLocation
from handful.data.listed_paths import resolve_listed_path
from handful.errors import HandfulError

_BINARY_TYPES = (pa.binary(), pa.large_binary())


class _ImageColumn:
    """A column whose cells are read on demand. The two row groups used last stay in memory."""

    def __init__(self, file: Path, name: str, row_count: int) -> None:
        self.file = file
        self._row_count = row_count
        self._read_group = lru_cache(maxsize=2)(partial(_read_row_group, file, name))
        self._lock = threading.Lock()  # Otherwise every thread would read the same row group.

    def read_cell(self, image: "ParquetImage") -> Any:
        with self._lock:
            value = self._read_group(image.group_index)[image.index_in_group].as_py()
            if image.row_index == self._row_count - 1:  # Memory must not grow with the number of shards.
                self._read_group.cache_clear()
            return value


@dataclass(frozen=True, slots=True)
class ParquetImage:
    column: _ImageColumn
    group_index: int
    index_in_group: int
    row_index: int

    @property
    def name(self) -> str:
        return f"{self.column.file}#{self.row_index}"

    @property
    def location(self) -> ImageLocation:
        return ImageLocation(self.column.file, self.row_index)

    def read(self) -> bytes:
        cell = self.column.read_cell(self)
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, str):
            return resolve_listed_path(self.column.file.parent, cell).read_bytes()
        return cell or b""


def read_parquet_table(file: Path) -> tuple[Table, list[ImageInput]]:
    """Return the small columns as text, and the images if a column holds their bytes."""
    try:
        with pq.ParquetFile(file) as reader:
            images = _list_images(file, reader)
            columns = _read_text_columns(file, reader)
            row_count = reader.metadata.num_rows
    except (pa.ArrowException, OSError, json.JSONDecodeError) as error:
        raise HandfulError(f"{file} is not a readable Parquet file: {error}") from error
    return Table(file, list(columns), range(row_count), list(columns.values()).__getitem__, "row"), images


def count_embedded_images(file: Path) -> int:
    with suppress(pa.ArrowException, OSError), pq.ParquetFile(file) as reader:
        return reader.metadata.num_rows if _find_image_columns(reader.schema_arrow) else 0
    return 0


def _read_row_group(file: Path, column_name: str, group_index: int) -> Any:
    with pq.ParquetFile(file) as reader:
        return reader.read_row_group(group_index, [column_name]).column(0)


def _find_image_columns(schema: pa.Schema) -> list[str]:
    structs = [
        field.name
        for field in schema
        if pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0
    ]
    return structs or [field.name for field in schema if field.type in _BINARY_TYPES]


def _list_images(file: Path, reader: pq.ParquetFile) -> list[ImageInput]:
    if not (names := _find_image_columns(reader.schema_arrow)):
        return []
    column = _ImageColumn(file, select_embedded_column(file, names), reader.metadata.num_rows)
    cells = [
        (group_index, index_in_group)
        for group_index in range(reader.num_row_groups)
        for index_in_group in range(reader.metadata.row_group(group_index).num_rows)
    ]
    return [ParquetImage(column, *cell, row_index) for row_index, cell in enumerate(cells)]


def _read_text_columns(file: Path, reader: pq.ParquetFile) -> dict[str, list[str]]:
    """Return the small columns, with class names in place of class indices."""
    schema = reader.schema_arrow
    features = (
        json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    )
    class_names = {name: names for name, feature in features.items() if (names := _get_class_names(feature))}
    column_names = [field.name for field in schema if field.name in class_names or _is_small(field)]
    table = reader.read(column_names)
    columns = {
        name: [
            format_cell(apply_class_names(value, class_names.get(name), file))
            for value in table.column(name).to_pylist()
        ]
        for name in column_names
    }
    if label_name := select_class_index_column([name for name in class_names if name in columns], columns):
        labels = columns.pop(label_name)
        return {name: cells for name, cells in columns.items() if name.lower() != "label"} | {"label": labels}
    return columns


def _get_class_names(feature: Any) -> list[str] | None:
    """Return the names of a ClassLabel, which may be nested in a list feature."""
    if isinstance(feature, list) and feature:
        return _get_class_names(feature[0])
    return (
        feature.get("names") or _get_class_names(feature.get("feature"))
        if isinstance(feature, dict)
        else None
    )


def _is_small(field: pa.Field) -> bool:
    """Return whether to read the column: not images, nor lists of numbers such as embeddings."""
    if pa.types.is_nested(field.type):
        return normalize_header(field.name) in LABEL_HEADERS
    return field.type not in _BINARY_TYPES
