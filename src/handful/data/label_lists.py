"""Lists of images with their labels: CSV as spreadsheets save it, JSON Lines and Parquet."""

import csv
import io
import json
import re
from functools import cache, cached_property
from pathlib import Path

from handful._utils.formatting import unescape_formula
from handful.data.columns import (
    ID_HEADERS,
    LABEL_HEADERS,
    PATH_HEADERS,
    Table,
    find_path_column,
    normalize_header,
    parse_groups,
    parse_labels,
    read_labelled_rows,
)
from handful.data.decoding import EMPTY_PATH_REASON, ImageInput, MissingImage
from handful.data.image_folder import is_image
from handful.data.labels import LabelledImages, UnlabelledDataError
from handful.data.listed_paths import resolve_listed_paths
from handful.data.splits import Split, parse_split
from handful.errors import HandfulError

_Rows = list[tuple[int, list[str]]]  # Each row's line number and cells.

_PARQUET_SUFFIXES = {".parquet", ".pq"}
_LIST_SUFFIXES = {".csv", ".tsv", ".jsonl", *_PARQUET_SUFFIXES}
_PARQUET_ROW = re.compile(r"(.+\.(?:parquet|pq))#(\d+)", re.IGNORECASE)  # As `predict` names an image.
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 30


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in _PARQUET_SUFFIXES


def is_list(path: Path) -> bool:
    return path.suffix.lower() in _LIST_SUFFIXES


class ImageList:
    """A parsed list file, which holds the paths of images or, in Parquet, perhaps their bytes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._embedded_images: list[ImageInput] = []
        if is_parquet(path):
            from handful.data.parquet import read_parquet_table  # pyarrow is slow to import.

            self._table, self._embedded_images = read_parquet_table(path)
        else:
            self._table = _read_jsonl_table(path) if path.suffix.lower() == ".jsonl" else read_csv_table(path)
        self._row_count = len(self._table.row_numbers)
        self._is_prediction_list = {"confidence", "unknown"} <= set(self._table.keys)

    def has_ground_truth(self) -> bool:
        """Return whether it has a label column, however malformed, and is no prediction or submission file.

        Raise HandfulError if it has no image column.
        """
        if self._is_prediction_list or "submission" in self._path.stem.lower():
            return False
        if not self._embedded_images:
            find_path_column(self._table)
        try:
            return any(self._labels)
        except HandfulError as error:
            return not isinstance(error, UnlabelledDataError)

    def read_unlabelled(self) -> LabelledImages:
        """Return the image of every row."""
        return self._read_images(list(range(self._row_count)), None)

    def read_labelled(self, held_out: bool = False) -> LabelledImages:
        """Return the labelled rows: with a split column, those for training or, with `held_out`, testing."""
        if not self._row_count:
            raise UnlabelledDataError(f"{self._path} lists no images.")
        has_image = [True] * self._row_count if self._embedded_images else list(map(bool, self._entries))
        return read_labelled_rows(
            self._table, self._labels, parse_groups(self._table), has_image, self._read_images, held_out
        )

    @cached_property
    def _entries(self) -> list[str]:
        return self._table.read_column(find_path_column(self._table))

    @cached_property
    def _labels(self) -> list[str | None]:
        return parse_labels(self._table, None if self._embedded_images else find_path_column(self._table))

    def _read_images(self, indices: list[int], split: Split | None) -> LabelledImages:
        if self._embedded_images:
            return LabelledImages([self._embedded_images[index] for index in indices])
        cells = self._entries
        entries = {index: cells[index] for index in indices if cells[index]}
        matches = {
            index: match for index, entry in entries.items() if (match := _PARQUET_ROW.fullmatch(entry))
        }
        entries |= {index: match[1] for index, match in matches.items()}
        paths, notes = resolve_listed_paths(
            self._path, list(entries.values()), split, self._is_prediction_list
        )
        path_by_index = dict(zip(entries, paths, strict=True))

        @cache
        def read_shard(path: Path) -> list[ImageInput]:
            return ImageList(path).read_unlabelled().images

        def get_image(index: int) -> ImageInput:
            if index not in entries:
                return MissingImage(self._table.describe_row(index), EMPTY_PATH_REASON)
            if index not in matches or is_parquet(self._path):
                return path_by_index[index]
            images, row_index = read_shard(path_by_index[index]), int(matches[index][2])
            return images[row_index] if row_index < len(images) else MissingImage(cells[index], "no such row")

        return LabelledImages(list(map(get_image, indices)), notes=notes)


def _read_jsonl_table(file: Path) -> Table:
    records = []
    for line, text in enumerate(_read_text(file).split("\n"), 1):
        try:
            records += [(line, dict(json.loads(text).items()))] if text.strip() else []
        except (ValueError, AttributeError) as error:
            raise HandfulError(f"{file}, line {line}: not a JSON object.") from error
    header = list(dict.fromkeys(key for _, record in records for key in record))
    rows = [(line, [_format_json_value(record.get(key)) for key in header]) for line, record in records]
    return _build_table(file, header, rows)


def read_csv_table(file: Path) -> Table:
    text = _read_text(file)
    try:
        delimiter, header_line, header = _find_header(file, text)
        rows = [row for row in _parse_rows(text, delimiter) if row[0] > header_line]
    except csv.Error as error:
        raise HandfulError(f"{file} is not a readable CSV file: {error}.") from error
    keys = list(map(normalize_header, header))
    # Concatenated lists repeat the header.
    rows = [row for row in rows if not (header_line and _repeats_header(row[1], keys))]
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise HandfulError(
                f"{file}, line {line}: more cells than columns. "
                f"Put quotes around a value that holds {delimiter!r}."
            )
        cells += [""] * (len(header) - len(cells))
    return _build_table(file, header, rows)


def _build_table(file: Path, header: list[str], rows: _Rows) -> Table:
    return Table(
        file, header, [line for line, _ in rows], lambda column: [cells[column] for _, cells in rows]
    )


def _read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise HandfulError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error


def _format_json_value(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


def _repeats_header(cells: list[str], keys: list[str]) -> bool:
    return list(map(normalize_header, cells[: len(keys)])) == keys


def _parse_rows(text: str, delimiter: str, max_row_count: int | None = None) -> _Rows:
    """Return the line numbers and trimmed cells of the rows that are not blank."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = []
    for row in reader:
        cells = [unescape_formula(cell.strip()) for cell in row]
        if any(cells):
            rows.append((reader.line_num, cells))
        if len(rows) == max_row_count:
            break
    return rows


def _find_header(file: Path, text: str) -> tuple[str, int, list[str]]:
    """Return the delimiter, the header's line or 0 if the names are inferred, and the column names."""
    tables = {delimiter: _parse_rows(text, delimiter, _HEADER_SEARCH_ROWS) for delimiter in _DELIMITERS}
    if not tables[","]:
        raise HandfulError(f"{file} is empty.")
    candidates = []
    for delimiter, rows in tables.items():
        for line, cells in rows:
            if any(is_image(Path(cell)) for cell in cells):
                break
            keys = set(map(normalize_header, cells)) - {""}
            if keys & {*PATH_HEADERS, *ID_HEADERS}:
                rank = bool(keys & {*LABEL_HEADERS}), bool(keys & {*PATH_HEADERS}), len(keys), -line
                candidates.append((rank, (delimiter, line, cells)))
    if candidates:
        return max(candidates, key=lambda candidate: candidate[0])[1]
    for delimiter, rows in sorted(tables.items(), key=lambda table: -len(table[1][0][1] if table[1] else ())):
        if rows and (header := _infer_header(rows[0][1])):
            return delimiter, 0, header
    raise HandfulError(f"{file} has no header that names a 'path' column and a 'label' column.")


def _infer_header(cells: list[str]) -> list[str] | None:
    """Return column names for a path and a label in either order, after any split."""
    while not cells[-1] and len(cells) > 2:
        cells = cells[:-1]
    has_split = len(cells) == 3 and bool(parse_split(cells[0]) or cells[0].lower() == "unassigned")
    names = ["path" if is_image(Path(cell)) else "label" for cell in cells[has_split:]]
    is_unambiguous = sorted(names) in (["path"], ["label", "path"])
    return ["split"] * has_split + names if is_unambiguous else None
