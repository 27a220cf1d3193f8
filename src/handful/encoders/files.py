"""Encoders from names, modules and files, and their stored form."""

from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import safetensors.torch
import torch
from torch import Tensor, nn

from handful._utils.tensor_file import (
    FORMAT_VERSION,
    ForeignFileError,
    TensorFile,
    open_tensor_file,
    write_tensor_file,
)
from handful._utils.torch_state import fork_random_state, use_torch_defaults
from handful.encoders.encoder import Encoder
from handful.encoders.factory import (
    create_custom_encoder,
    create_empty_encoder,
    is_custom_backbone,
    load_pretrained,
)
from handful.errors import HandfulError
from handful.schema import dump_record, parse_encoder_spec

EncoderSource: TypeAlias = str | PathLike[str] | nn.Module

_TEST_PATTERN_TOLERANCE = 1e-3  # Relative to the norm of the embeddings.


@use_torch_defaults()
def load_encoder(
    source: EncoderSource,
    weights: str | PathLike[str] | None = None,
    size: int | None = None,
    *,
    default_size: int | None = None,
) -> Encoder:
    """Return an [`Encoder`][handful.Encoder] on the CPU, in evaluation mode.

    Args:
        source: A timm model name, a registered backbone's name, or an encoder or model file. An `Encoder`
            or any other `nn.Module` is copied.
        weights: A local weights file for a name, in place of the download. A registered backbone takes a
            safetensors file of its state dict.
        size: The side of the square that images are resized to. The default is the timm model's own. A
            registered backbone or a plain module has none, and needs it.
        default_size: The size for those two where `size` is None.

    Example:
        ```python
        encoder = handful.load_encoder("runs/baseline/encoder.safetensors")
        embeddings = encoder(torch.rand(8, 3, 32, 32))  # [8, embedding_dim]
        ```
    """
    if isinstance(source, nn.Module):
        encoder = (
            source
            if isinstance(source, Encoder)
            else Encoder.from_module(source, _require_size(size or default_size))
        )
        encoder = encoder.copy_frozen()
    elif not isinstance(source, str | PathLike):
        raise HandfulError(f"encoder must be a name, a path or an nn.Module instance, got {source!r}.")
    elif Path(source).is_file() or Path(source).suffix == ".safetensors":
        encoder = _read_encoder_file(Path(source))
    elif is_custom_backbone(str(source)):
        return _load_custom_backbone(str(source), weights, _require_size(size or default_size))
    else:
        return load_pretrained(str(source), Path(weights) if weights else None, size)
    if weights or size not in {None, encoder.spec.size}:
        raise HandfulError(
            f"The encoder {encoder.spec.name} has its own weights and size ({encoder.spec.size}), so "
            "`weights` and `size` do not apply."
        )
    return encoder


def save_encoder(
    encoder: Encoder,
    path: str | PathLike[str],
    training: dict[str, Any] | None = None,
    loss_state: dict[str, Tensor] | None = None,
) -> None:
    """Write an encoder file, which `load_encoder` and `--encoder` open.

    Args:
        encoder: The encoder to save.
        path: The file to write.
        training: A description of the run that made it.
        loss_state: The weights of that run's losses.

    Example:
        ```python
        handful.save_encoder(Encoder.from_module(MyNetwork(), size=32), "encoder.safetensors")
        ```
    """
    stored_spec, groups = serialize_encoder(encoder)
    header = {"kind": "encoder", "encoder": stored_spec, "training": training}
    write_tensor_file(Path(path), header, groups | {"terms": loss_state or {}}, FORMAT_VERSION)


def serialize_encoder(encoder: Encoder) -> tuple[dict[str, Any], dict[str, dict[str, Tensor]]]:
    """Return the header's `encoder` entry, and the tensor groups."""
    groups = {"encoder": encoder.network.state_dict()}
    if encoder.spec.is_custom:
        groups["test_pattern"] = {"embeddings": encoder.embed_test_pattern()}
    return dump_record(encoder.spec), groups


def deserialize_encoder(file: TensorFile) -> Encoder:
    if "encoder" not in file.header:
        raise HandfulError(
            f"That file holds a {file.header['kind']}, not an encoder. Use the run's encoder.safetensors."
        )
    encoder = create_empty_encoder(parse_encoder_spec(file.header["encoder"]))
    if encoder.spec.is_custom:
        _load_custom_weights(encoder, file.get_group("encoder"))
        expected = file.tensors["test_pattern.embeddings"]
        actual = encoder.embed_test_pattern()
        if (
            actual.shape != expected.shape
            or torch.dist(actual, expected) > _TEST_PATTERN_TOLERANCE * expected.norm()
        ):
            raise HandfulError(
                f"The registered backbone '{encoder.spec.name}' computes other embeddings than the one that "
                "was saved. Register it with the code and the arguments that it had then."
            )
    else:
        encoder.network.load_state_dict(file.get_group("encoder"), assign=True)
    return encoder.float().requires_grad_(False)


def _read_encoder_file(path: Path) -> Encoder:
    try:
        with open_tensor_file(path) as file:
            return deserialize_encoder(file)
    except ForeignFileError as error:
        raise HandfulError(
            f"{error} If it holds timm weights, pass it as `weights`, with the model's name as `encoder`."
        ) from error


def _load_custom_backbone(name: str, weights: str | PathLike[str] | None, size: int) -> Encoder:
    with fork_random_state(seed=0):
        encoder = create_custom_encoder(name, size)
    if weights:
        try:
            _load_custom_weights(encoder, safetensors.torch.load_file(weights))
        except (OSError, safetensors.SafetensorError) as error:
            raise HandfulError(f"`weights` must be a safetensors file, got {weights}: {error}") from error
    return encoder.copy_frozen()


def _load_custom_weights(encoder: Encoder, state: dict[str, Tensor]) -> None:
    try:
        encoder.network.load_state_dict(state)
    except RuntimeError as error:
        reason = " ".join(str(error).split())
        raise HandfulError(f"The weights do not fit the backbone '{encoder.spec.name}': {reason}") from error


def _require_size(size: int | None) -> int:
    if size is None:
        raise HandfulError("Your own network needs `size`, the side in pixels of the images that it takes.")
    return size
