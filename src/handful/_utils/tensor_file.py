"""The container of model and encoder files: safetensors with one JSON header, a version and a checksum."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from handful._utils.file_kinds import build_tensor_file_kind, is_onnx_export
from handful._utils.filesystem import open_atomic_writer
from handful.errors import HandfulError

FORMAT_VERSION = 2  # The newest. Each kind of file is written in the oldest version that holds it.


class ForeignFileError(HandfulError):
    """A valid safetensors file that handful did not write."""


@dataclass(frozen=True)
class TensorFile:
    header: dict[str, Any]
    tensors: dict[str, Tensor]
    version: int

    def get_group(self, name: str) -> dict[str, Tensor]:
        prefix = f"{name}."
        return {
            key.removeprefix(prefix): value for key, value in self.tensors.items() if key.startswith(prefix)
        }


def write_tensor_file(
    path: Path, header: dict[str, Any], groups: dict[str, dict[str, Tensor]], version: int = 1
) -> None:
    with open_atomic_writer(path, build_tensor_file_kind(header["kind"])) as temporary_path:
        temporary_path.write_bytes(serialize_tensor_file(header, groups, version))


def serialize_tensor_file(
    header: dict[str, Any], groups: dict[str, dict[str, Tensor]], version: int = 1
) -> bytes:
    tensors = {
        f"{group}.{name}": tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for group, members in groups.items()
        for name, tensor in members.items()
    }
    text = json.dumps(header)
    metadata = {
        "handful": text,
        "format_version": str(version),
        "crc32": compute_checksum(text, tensors, version),
    }
    return safetensors.torch.save(tensors, metadata)


@contextmanager
def open_tensor_file(path: Path) -> Iterator[TensorFile]:
    """Yield the checked contents. A missing or malformed entry, read in the block, is reported as damage."""
    contents = _read_tensor_file(path)
    try:
        yield contents
    except HandfulError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        detail = str(error).partition("\n")[0]
        raise HandfulError(f"{path} is damaged: its parts do not fit together ({detail}).") from error


def deserialize_tensor_file(content: bytes) -> TensorFile:
    """Return the contents of a result of `serialize_tensor_file`."""
    metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
    return TensorFile(
        json.loads(metadata["handful"]), safetensors.torch.load(content), int(metadata["format_version"])
    )


def _read_tensor_file(path: Path) -> TensorFile:
    if not path.is_file():
        raise HandfulError(
            f"{path} is a directory, not a file." if path.is_dir() else f"{path} does not exist."
        )
    try:
        if is_onnx_export(path):
            raise HandfulError(
                f"{path} is an exported ONNX file, which only predicts. Use the model that it came from."
            )
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if "handful" not in metadata:
                raise ForeignFileError(f"{path} is a safetensors file, but not one that handful wrote.")
            version = metadata.get("format_version", "")
            if version.isdecimal() and int(version) > FORMAT_VERSION:
                raise HandfulError(
                    f"{path} has format version {version}, newer than the {FORMAT_VERSION} that this "
                    "handful reads. Upgrade handful."
                )
            # Copied, so that a model in use does not depend on the file staying as it is.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise HandfulError(f"{path} is damaged, cut short or not a handful file ({error}).") from error
    except OSError as error:
        raise HandfulError(f"Cannot read {path}: {error.strerror or error}.") from error
    is_known_version = version in map(str, range(1, FORMAT_VERSION + 1))
    if not is_known_version or metadata.get("crc32") != compute_checksum(
        metadata["handful"], tensors, int(version)
    ):
        raise HandfulError(f"{path} is damaged: its checksum does not match its contents.")
    return TensorFile(json.loads(metadata["handful"]), tensors, int(version))


def compute_checksum(header: str, tensors: dict[str, Tensor], version: int = 1) -> str:
    crc = zlib.crc32(header.encode(), version - 1)
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(name.encode(), crc)
        crc = zlib.crc32(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
