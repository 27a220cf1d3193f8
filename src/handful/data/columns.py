"""Tables of images: their image, label, group and split columns, and the rows to use."""

import ast
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from handful.data.labels import LabelledImages, UnlabelledDataError, describe_omitted
from handful.data.splits import Split, detect_splits, parse_split, read_split
from handful.errors import HandfulError, format_list

# Header names, in order of preference, in lower case and without separators.
PATH_HEADERS = (
    *("path", "filepath", "imagepath", "filename", "file", "image", "imagename", "img", "photo"),
    *("filepaths", "imgpath", "imgname", "imagefile", "imagefilename", "fname"),
)
_EMBEDDED_HEADERS = ("image", "img", "path", "file", "filename", "imagepath", "images", "pixelvalues")
ID_HEADERS = ("imageid", "imgid", "fileid", "idcode", "id")
LABEL_HEADERS = (
    *("label", "labels", "finelabel", "class", "classname", "category", "target", "labelname", "classes"),
    *("categories", "choice", "choices", "tag", "tags", "species", "breed", "diagnosis"),
    *("classid", "categoryid"),
)
_PLURAL_HEADERS = {"labels", "classes", "categories", "choices", "tags"}
_GROUP_HEADERS = ("group", "groups", "groupid", "groupname")
_SPLIT_HEADERS = ("split", "set", "subset", "partition", "dataset", "datasplit", "usage", "phase", "mode")
_LABEL_STUDIO_HEADERS = {"annotationid", "annotator", "createdat", "updatedat", "leadtime", "id", "agreement"}
_MISSING_VALUES = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null"}
_BOOLEANS = {"1": True, "true": True, "0": False, "false": False, "": False}
_ROBOFLOW_LIST, _ROBOFLOW_NO_CLASS = "_classes.csv", "Unlabeled"
_UNLABELLED_CLASS_INDEX = -1


def normalize_header(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


@dataclass(frozen=True)
class Table:
    source: Path | str  # A file, or the description of an object in memory.
    header: list[str]
    row_numbers: Sequence[int]
    read_column: Callable[[int], list[str]]  # From a column's index to its cells.
    row_noun: str = "line"

    @cached_property
    def keys(self) -> list[str]:
        return list(map(normalize_header, self.header))

    @property
    def is_roboflow(self) -> bool:
        """Whether every column but the path is a class, whatever its name."""
        return Path(self.source).name == _ROBOFLOW_LIST

    def describe_row(self, index: int) -> str:
        return f"{self.source}, {self.row_noun} {self.row_numbers[index]}"

    def find_column(self, keys: Sequence[str]) -> int | None:
        key = next((key for key in keys if key in self.keys), None)
        if key and self.keys.count(key) > 1:
            raise HandfulError(f"{self.source} has two columns named '{key}'. Rename or remove one.")
        return self.keys.index(key) if key else None

    def get_cells(self, column: int) -> list[str]:
        """Return cells without the special spaces of pasted text, which would split a class or a group."""
        return [cell.replace("\xa0", " ").strip("\0\u200b ") for cell in self.read_column(column)]


def format_cell(value: Any) -> str:
    """Return a Python value as the text of a cell."""
    if isinstance(value, list):
        return repr(list(map(format_cell, value)))
    if isinstance(value, dict):
        return repr(list(value.values()))
    return "" if value is None or value != value else str(value)


def apply_class_names(value: Any, class_names: Sequence[Any] | None, source: object) -> Any:
    """Return a class index, or each in a list, as its name. The index -1 gives None."""
    if isinstance(value, list):
        return [apply_class_names(item, class_names, source) for item in value]
    if not class_names or not isinstance(value, int):
        return value
    if not _UNLABELLED_CLASS_INDEX <= value < len(class_names):
        raise HandfulError(f"{source} has {len(class_names)} class names, but the class index {value}.")
    return None if value == _UNLABELLED_CLASS_INDEX else class_names[value]


def find_path_column(table: Table) -> int:
    if (column := table.find_column(PATH_HEADERS + ID_HEADERS)) is None:
        raise HandfulError(f"{table.source} has no 'path' column, only {format_list(table.header)}.")
    return column


def find_embedded_column(names: Sequence[str]) -> str | None:
    """Return the standard name of an image column, as opposed to a mask's, if `names` include one."""
    return next((name for key in _EMBEDDED_HEADERS for name in names if normalize_header(name) == key), None)


def select_embedded_column(source: object, names: Sequence[str]) -> str:
    """Return the image column among those that hold pixels or encoded images."""
    if not (name := find_embedded_column(names)) and len(names) > 1:
        raise HandfulError(f"{source} has several image columns ({format_list(names)}). Name one 'image'.")
    return name or names[0]


def select_class_index_column(names: Iterable[str], header: Iterable[str]) -> str | None:
    """Return the only one of the columns with class names, which holds the labels whatever its name."""
    has_label_column = any(normalize_header(name) in LABEL_HEADERS for name in header)
    ignored_keys = {"split", *(_GROUP_HEADERS if has_label_column else ())}
    candidates = [name for name in names if normalize_header(name) not in ignored_keys]
    return candidates[0] if len(candidates) == 1 else None


def find_label_column(table: Table, path_column: int | None) -> int | None:
    column = None if table.is_roboflow else table.find_column(LABEL_HEADERS)
    if column is None and {"annotationid", "annotator"} <= set(table.keys):
        # In a Label Studio export, the user names the label column.
        columns = _list_label_candidates(table, path_column)
        candidates = [index for index in columns if table.keys[index] not in _LABEL_STUDIO_HEADERS]
        return candidates[0] if len(candidates) == 1 else None
    return column


def parse_labels(table: Table, path_column: int | None, column: int | None = None) -> list[str | None]:
    """Return each row's label, or None where it has none. By default, the header selects `column`."""
    if column is None:
        column = find_label_column(table, path_column)
    if column is None:
        tags = _parse_one_hot(table, _list_label_candidates(table, path_column))
    else:
        tags = list(map(_parse_tags, table.get_cells(column)))
        _check_joined_tags(table, column, tags)
    for index, row_tags in enumerate(tags):
        if len(row_tags) > 1:
            raise HandfulError(
                f"{table.describe_row(index)}: several labels ({format_list(row_tags)}). An image takes one."
            )
        if row_tags and "\n" in row_tags[0]:
            raise HandfulError(f"{table.describe_row(index)}: the label spans lines. Is a quote unclosed?")
    return [row_tags[0] if row_tags else None for row_tags in tags]


def parse_groups(table: Table, column: int | None = None) -> list[str | None]:
    """Return each row's group, or an empty list if there is no group column."""
    if column is None and (table.is_roboflow or (column := table.find_column(_GROUP_HEADERS)) is None):
        return []
    return [None if cell.lower() in _MISSING_VALUES else cell for cell in table.get_cells(column)]


def read_labelled_rows(
    table: Table,
    labels: Sequence[Any],
    groups: Sequence[Any],
    has_image: Sequence[bool],
    read_images: Callable[[list[int], Split | None], LabelledImages],
    held_out: bool,
) -> LabelledImages:
    """Return the rows with an image and a label. A split column limits them as in `read_split`."""

    def read_rows(indices: Sequence[int], split: Split | None = None) -> LabelledImages:
        unlabelled = [table.describe_row(index) for index in indices if labels[index] is None]
        indices = [index for index in indices if labels[index] is not None]
        pathless = [table.describe_row(index) for index in indices if not has_image[index]]
        if not (indices := [index for index in indices if has_image[index]]):
            cause = f"{unlabelled[0]} has no label" if unlabelled else f"{pathless[0]} has no path"
            raise UnlabelledDataError(
                f"{cause}, and no other {f'{split} ' * bool(split)}row is a labelled image."
            )
        data = read_images(indices, split)
        data.labels = [labels[index] for index in indices]
        data.groups = [groups[index] for index in indices] if groups else []
        data.notes += describe_omitted(unlabelled, "row(s) with no label")
        data.notes += describe_omitted(pathless, "row(s) with no path")
        return data

    if not (splits := _group_rows_by_split(table)):
        return read_rows(range(len(labels)))
    split, data = read_split(table.source, splits, held_out, lambda split: read_rows(splits[split], split))
    row_counts = f"{len(splits[split])} '{split}' rows of {len(labels)}"
    data.notes.insert(0, f"{table.source} is already split, so only its {row_counts} are used.")
    return data


def _group_rows_by_split(table: Table) -> dict[Split, list[int]]:
    """Return the row indices of each split, if a column names two. A row without one is for training."""

    def group_rows(names: list[str], default: Split | None = None) -> dict[Split, list[int]]:
        return detect_splits(range(len(names)), lambda index: [names[index]], default)

    if table.is_roboflow:
        return {}
    for key in _SPLIT_HEADERS:
        if (column := table.find_column([key])) is None:
            continue
        cells = table.get_cells(column)
        names = ["train" if cell.lower() in _MISSING_VALUES | {"unassigned"} else cell for cell in cells]
        # Under its standard name, the column is a split even if only one of its values is recognised.
        default: Split | None = "unlabelled" if key == "split" else None
        if any(map(parse_split, set(cells))) and (splits := group_rows(names, default)):
            if invalid_indices := [index for index, name in enumerate(names) if not parse_split(name)]:
                raise HandfulError(
                    f"{table.describe_row(invalid_indices[0])}: '{table.header[column]}' must be train, val "
                    f"or test, got '{cells[invalid_indices[0]]}'."
                )
            return splits
    if (column := table.find_column(["isvalid"])) is None:
        return {}
    return group_rows(["val" if flag else "train" for flag in _parse_flags(table, column) or ()])


def _list_label_candidates(table: Table, path_column: int | None) -> list[int]:
    ignored_keys = () if table.is_roboflow else (*_GROUP_HEADERS, *_SPLIT_HEADERS, *ID_HEADERS, "isvalid")
    return [
        index
        for index, key in enumerate(table.keys)
        if index != path_column and table.header[index] and key not in ignored_keys
    ]


def _parse_tags(cell: str) -> list[str]:
    """Parse a cell that holds a label, a list of labels, or Label Studio's {"choices": [...]}."""
    if cell.startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            value = ast.literal_eval(cell)
            value = value.get("choices") if isinstance(value, dict) else value
            if isinstance(value, list):
                # NumPy writes no commas, and Python would join its strings into one.
                quoted_tags = re.findall(r"'([^']*)'", cell) if "' '" in cell else None
                return list(dict.fromkeys(filter(None, (str(tag).strip() for tag in quoted_tags or value))))
    return [cell] if cell else []


def _check_joined_tags(table: Table, column: int, tags: list[list[str]]) -> None:
    """Refuse a label such as 'scab rust' if it joins several tags."""
    labels = {row_tags[0] for row_tags in tags if len(row_tags) == 1}
    is_plural = table.keys[column] in _PLURAL_HEADERS

    def is_multi_label(label: str) -> bool:
        if len(parts := [part.strip() for part in re.split("[;|]", label)]) > 1:
            return is_plural or any(part in labels for part in parts)
        if len(parts := [part.strip() for part in label.split(",")]) > 1:
            return (any if is_plural else all)(part in labels for part in parts)
        return is_plural and len(parts := label.split()) > 1 and any(part in labels for part in parts)

    multi_labels = set(filter(is_multi_label, labels))
    if indices := [index for index, row_tags in enumerate(tags) if multi_labels & {*row_tags}]:
        index = indices[0]
        advice = (
            f"rename the column '{table.header[column]}' to 'label'" if is_plural else "remove its separator"
        )
        raise HandfulError(
            f"{table.describe_row(index)}: '{tags[index][0]}' looks like several labels, and an image "
            f"takes one. If it is the name of one class, {advice}."
        )


def _parse_flags(table: Table, column: int) -> list[bool] | None:
    cells = [re.sub(r"[.,]0+$", "", cell.lower()) for cell in table.get_cells(column)]
    return [_BOOLEANS[cell] for cell in cells] if _BOOLEANS.keys() >= set(cells) else None


def _parse_one_hot(table: Table, columns: list[int]) -> list[list[str]]:
    flags = {table.header[column]: values for column in columns if (values := _parse_flags(table, column))}
    rows = [
        [name for name, values in flags.items() if values[index]] for index in range(len(table.row_numbers))
    ]
    # Beside columns of other kinds, flags are classes only if they partition the rows.
    is_one_hot = len(flags) == len(columns) or table.is_roboflow or all(len(row) == 1 for row in rows)
    if len(flags) < 2 or not is_one_hot:
        raise UnlabelledDataError(
            f"{table.source} has no label column among {format_list(list(filter(None, table.header)))}. "
            "Name one 'label'."
        )
    return [[name for name in row if name != _ROBOFLOW_NO_CLASS] for row in rows]
