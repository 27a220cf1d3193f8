"""A data set's images to embeddings, with a disk cache so that another head or shot costs no encoding."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from handful._utils.tensor_file import compute_checksum, open_tensor_file, write_tensor_file
from handful.datasets.dataset import Dataset
from handful.encoders.encoder import Encoder
from handful.errors import HandfulError
from handful.inference.engine import FeatureFunction, InferenceEngine, check_finite, map_batches
from handful.version import __version__

_MAX_FILES_PER_DATASET = 8


def encode_dataset(
    engine: InferenceEngine,
    dataset: Dataset,
    indices: Tensor,
    transform: Callable[[Tensor, int], Tensor] | None = None,
    function: FeatureFunction = Encoder.forward,
) -> Tensor:
    """Return a row for each of `indices`. `transform` first gets each image [1, 3, H, W] and its index."""

    def encode_batch(batch_indices: list[int]) -> list[Tensor]:
        images = dataset.images(batch_indices)
        if transform:
            images = torch.cat(list(map(transform, images.split(1), batch_indices)))
        return list(engine.run(function, images))

    embeddings = torch.stack(list(map_batches(engine, encode_batch, indices.tolist(), "Encoding")))
    check_finite(engine, embeddings)
    return embeddings.to(engine.device)


def encode_with_cache(engine: InferenceEngine, dataset: Dataset, indices: Tensor) -> Tensor:
    """Return `encode_dataset`, and encode only the images that no earlier run has."""
    encoder = engine.encoder
    if encoder.spec.is_custom:  # No key can cover all the code that a user's network runs.
        return encode_dataset(engine, dataset, indices)
    checksum = compute_checksum(repr(encoder.spec), encoder.network.state_dict())
    engine_key = (engine.precision, engine.device.type, engine.batch_size, __version__, torch.__version__)
    digest = hashlib.sha256(repr((checksum, dataset.digest, engine_key)).encode()).hexdigest()[:16]
    path = dataset.file.with_suffix(f".{digest}.safetensors")

    cached_indices, embeddings = indices[:0], torch.empty(0)
    with suppress(HandfulError), open_tensor_file(path) as file:  # A missing or damaged file is rebuilt.
        cached_indices, embeddings = file.tensors["images.indices"], file.tensors["images.embeddings"]
    missing_indices = indices[~torch.isin(indices, cached_indices)]
    if len(missing_indices):
        cached_indices, order = torch.cat([cached_indices, missing_indices]).sort()
        embeddings = torch.cat([embeddings, encode_dataset(engine, dataset, missing_indices).cpu()])[order]
        with suppress(HandfulError):  # A full or read-only cache must not cost the result.
            tensors = {"indices": cached_indices, "embeddings": embeddings}
            write_tensor_file(path, {"kind": "embeddings"}, {"images": tensors})
        _evict_oldest_files(dataset.file)
    return embeddings[torch.searchsorted(cached_indices, indices)].to(engine.device)


def _evict_oldest_files(dataset_path: Path) -> None:
    with suppress(OSError):
        paths = dataset_path.parent.glob(f"{dataset_path.stem}.*.safetensors")
        for path in sorted(paths, key=lambda path: path.stat().st_mtime)[:-_MAX_FILES_PER_DATASET]:
            path.unlink()
