"""The kinds of file that handful writes, each recognised by its content, whole or damaged."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_HEAD_BYTES, _TAIL_BYTES = 2048, 4096
_MAX_HEADER_BYTES = 100_000_000  # The limit of safetensors.
_TENSOR_FILE_KEY = re.compile(rb'"(handful|format_version|crc32)":"')
_TENSOR_FILE_KIND = re.compile(rb'\\"kind\\": \\"(classifier|encoder|checkpoint|embeddings)\\"')
_TENSOR_HEADER_START = b'{"__metadata__":{"'
_ONNX_START = re.compile(rb"\x08.\x12.", re.DOTALL)
_ONNX_PRODUCER = re.compile(rb"\x08.\x12\x07handful", re.DOTALL)
_ONNX_SIZE_PROPERTY = re.compile(rb"\n\x04size\x12.\d+\Z", re.DOTALL)
# Images, documents, archives and pickles.
_OTHER_FORMATS = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|II[*+]\0|MM\0[*+]|RIFF|....ftyp|%PDF|PK\x03\x04|\x1f\x8b\x08|\x80[\x02-\x05]|\s*<[!?a-z]",
    re.DOTALL,
)
_REPORT_START = b"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:;"""
_FIGURE = re.compile(
    rb"\x89PNG.{,64}Software\0Matplotlib|%PDF-1.4\n%\xac\xdc \xab\xba|<\?xml.*Matplotlib v", re.DOTALL
)


class FileKind(NamedTuple):
    description: str
    matches: Callable[[Path], bool]  # For a file that is not empty.


def is_onnx_export(path: Path) -> bool:
    head = _read_head(path)
    if not _ONNX_START.match(head):
        return False
    with path.open("rb") as stream:
        stream.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return bool(_ONNX_PRODUCER.match(head) or _ONNX_SIZE_PROPERTY.search(stream.read()))


def is_onnx(path: Path) -> bool:
    """Return whether to open `path` as an ONNX file: by its content, or else by its name."""
    if not path.is_file():
        return False
    return is_onnx_export(path) or (path.suffix.lower() == ".onnx" and _read_tensor_header(path) is None)


def build_tensor_file_kind(kind: str) -> FileKind:
    """Return the kind of safetensors file whose header names `kind`."""

    def matches(path: Path) -> bool:
        if (header := _read_tensor_header(path)) is None:
            return _is_unidentified(path, ".safetensors")
        if stored_kind := _TENSOR_FILE_KIND.search(header):
            return stored_kind[1].decode() == kind
        is_truncated = _TENSOR_HEADER_START.startswith(header[:18]) and len(header) < 40
        return is_truncated or bool(_TENSOR_FILE_KEY.search(header))

    return FileKind(f"a handful {kind}", matches)


def build_pattern_kind(description: str, pattern: bytes) -> FileKind:
    """Return the kind of file whose start matches the regular expression `pattern`."""
    return FileKind(description, lambda path: bool(re.match(pattern, _read_head(path), re.DOTALL)))


def _is_report(path: Path) -> bool:
    head = _read_head(path).replace(b"\r\n", b"\n").lstrip()
    return _REPORT_START.startswith(head[: len(_REPORT_START)])


def _is_unidentified(path: Path, suffix: str) -> bool:
    """Return whether only its `suffix` says what a file is, as when its first bytes are damaged."""
    head = _read_head(path)
    is_identified = _OTHER_FORMATS.match(head) or _ONNX_START.match(head) or _read_tensor_header(path)
    return path.suffix.lower() == suffix and not is_identified


def _read_tensor_header(path: Path) -> bytes | None:
    """Return as much of a safetensors header as the file holds, or None for another format."""
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = stream.read(length if length <= _MAX_HEADER_BYTES else _HEAD_BYTES)
    return header if header.startswith(b'{"') else None


def _read_head(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(_HEAD_BYTES)


MODEL = build_tensor_file_kind("classifier")
ONNX = FileKind(
    "an ONNX file from handful", lambda path: is_onnx_export(path) or _is_unidentified(path, ".onnx")
)
REPORT = FileKind("a handful report", _is_report)
FIGURE = FileKind("a plot", lambda path: bool(_FIGURE.match(_read_head(path))))
SWEEP = build_pattern_kind("the results of a sweep", rb'\[\s*\{.*"ci95"')
TRAINING_LOG = build_pattern_kind("a training log", rb'\{"step"')
TABLE_MARKDOWN = build_pattern_kind("a results table", rb"# [^\n]*\n\s*\n\| ")
TABLE_JSON = build_pattern_kind("a results table", rb'\{\s*"title"')
PNG = build_pattern_kind("a PNG image", rb"\x89PNG")
JSON_OBJECT = build_pattern_kind("a JSON object", rb"\{")
CACHE = FileKind("a cache file", lambda _: True)  # handful chooses their names.
