"""`handful predict`, and its output formats."""

import csv
import io
import json
from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from handful._utils.file_kinds import is_onnx
from handful._utils.formatting import escape_formula
from handful.cli.output import escape_unprintable, handle_stdout_errors, print_warning
from handful.errors import UnreadableImageError

if TYPE_CHECKING:
    from handful.classifier.model import Model
    from handful.export.onnx_model import OnnxModel

Row = dict[str, Any]

_CSV_COLUMNS = ("path", "label", "confidence", "unknown", "error")
_MAX_LABEL_WIDTH = 40


class Format(StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSONL = "jsonl"


def predict(
    model_file: Annotated[Path, Argument(metavar="MODEL", help="A file from `handful fit` or `export`.")],
    paths: Annotated[
        list[Path], Argument(metavar="PATH...", help="Images, directories, CSV lists or Parquet files.")
    ],
    output_format: Annotated[Format, Option("--format", help="table, csv or jsonl.")] = Format.TABLE,
) -> None:
    """Label images. Exits with 1 if some cannot be read."""
    from handful.data.sources import find_images

    images, model = find_images(paths), _load_predictor(model_file)
    results = model.predict(images)
    header, format_row = _select_formatter(output_format, [str(label) for label in model.classes])
    if header:
        _print_line(header)
    failure_count = 0
    for result in results:
        if isinstance(result, UnreadableImageError):
            failure_count += 1
            _print_line(format_row({"path": result.name, "error": result.reason}))
        else:
            _print_line(format_row(result.to_row()))
    if failure_count:
        print_warning(f"{failure_count} of {len(images)} image(s) could not be read.")
        raise Exit(1)


def _load_predictor(path: Path) -> "Model | OnnxModel":
    if is_onnx(path):
        from handful.export.onnx_model import OnnxModel

        return OnnxModel(path)
    from handful.classifier.serialization import load_model

    return load_model(path)


def _print_line(line: str) -> None:
    with handle_stdout_errors():
        print(line)


def _select_formatter(output_format: Format, class_names: Sequence[str]) -> tuple[str, Callable[[Row], str]]:
    """Return the header line, which may be empty, and the function that formats a row."""
    if output_format is Format.JSONL:
        return "", json.dumps
    if output_format is Format.CSV:
        return ",".join(_CSV_COLUMNS), _format_csv_row
    label_width = min(_MAX_LABEL_WIDTH, max(map(len, [*class_names, "label"])))
    return f"{'label':{label_width}}  confidence  flag     path", partial(_format_table_row, label_width)


def _format_table_row(label_width: int, row: Row) -> str:
    if "error" in row:
        return escape_unprintable(f"{'':{label_width}}  {'':10}  error    {row['path']}: {row['error']}")
    # The confidence is conditional on a known class, so it does not apply to an unknown image.
    confidence, flag = ("-", "unknown") if row["unknown"] else (f"{row['confidence']:.1%}", "")
    return escape_unprintable(f"{row['label']!s:{label_width}}  {confidence:>10}  {flag:7}  {row['path']}")


def _format_csv_row(row: Row) -> str:
    values = (row.get(column, "") for column in _CSV_COLUMNS)
    cells = [escape_formula(value) if isinstance(value, str) else json.dumps(value) for value in values]
    csv.writer(buffer := io.StringIO()).writerow(cells)
    return buffer.getvalue().removesuffix("\r\n")
