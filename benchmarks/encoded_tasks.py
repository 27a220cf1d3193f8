"""Every image of a task, and simulated bursts of some, encoded once for all episodes."""

import io
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from practice import Task, build_targets
from torch import Tensor

from handful import defaults, load_encoder, make_head
from handful.classifier.features import compute_features_and_signatures, create_views, split_signatures
from handful.classifier.model import Model, build_model
from handful.classifier.model_selection import select_head
from handful.classifier.support_set import (
    Example,
    SupportSet,
    count_views,
    create_empty_support_set,
    decode_examples,
)
from handful.data.decoding import ImageBytes, ImageInput, decode_image
from handful.data.labels import LabelledImages
from handful.encoders.encoder import Encoder
from handful.inference.engine import InferenceEngine, create_engine, map_batches

BURSTS_PER_CLASS = 8
COPIES_PER_BURST = 4  # At most, beside the source image.
DEFAULT_HEAD = make_head(defaults.HEAD).resolve(has_variance=False)


@cache
def get_default_encoder() -> Encoder:
    return load_encoder(defaults.ENCODER)


@cache
def get_default_engine() -> InferenceEngine:
    return create_engine(get_default_encoder())


@cache
def get_empty_support_set() -> SupportSet:
    return create_empty_support_set(get_default_encoder())


def fit_default_model(support_set: SupportSet) -> Model:
    return build_model(get_default_encoder(), support_set, select_head(support_set, DEFAULT_HEAD))


def load_or_compute(cache_directory: Path | None, name: str, compute: Callable[[], dict]) -> dict:
    if cache_directory is None:
        return compute()
    path = cache_directory / f"{name}.pt"
    if not path.exists():
        cache_directory.mkdir(parents=True, exist_ok=True)
        torch.save(compute(), path)
    return torch.load(path)


def encode_images(images: list[ImageInput], with_views: bool) -> dict:
    """Return `features` [N, views, D], `signatures` and `fingerprints`."""
    engine = get_default_engine()
    decoded = decode_examples(LabelledImages(images, [0] * len(images)), engine.encoder.spec.size)

    def encode_batch(batch: list) -> list[tuple[Tensor, Tensor]]:
        inputs = [
            create_views(item.load_image(), item.seed) if with_views else item.load_image() for item in batch
        ]
        rows = engine.run(compute_features_and_signatures, torch.cat(inputs))
        return [split_signatures(part) for part in rows.chunk(len(batch))]

    features, signatures = zip(*map_batches(engine, encode_batch, decoded, "Encoding"), strict=True)
    return {
        "features": torch.stack(features),
        "signatures": torch.stack([views[0] for views in signatures]),
        "fingerprints": [item.example.fingerprint for item in decoded],
    }


def generate_burst(image_path: Path) -> list[ImageBytes]:
    """Return JPEG copies: cropped to 85% to 97% of the side, rotated by up to 2 degrees, and re-exposed."""
    generator = np.random.default_rng(zlib.crc32(image_path.name.encode()))
    image, copies = Image.fromarray(decode_image(image_path)), []
    for index in range(COPIES_PER_BURST):
        crop_size = generator.uniform(0.85, 0.97) * np.array(image.size)
        corner = generator.uniform(size=2) * (image.size - crop_size)
        rotated = image.rotate(generator.uniform(-2, 2), Image.Resampling.BICUBIC)
        cropped = rotated.resize(image.size, Image.Resampling.BICUBIC, (*corner, *(corner + crop_size)))
        exposed = np.clip(np.asarray(cropped) * generator.uniform(0.7, 1.3), 0, 255).astype(np.uint8)
        Image.fromarray(exposed).save(stream := io.BytesIO(), "JPEG", quality=int(generator.integers(60, 96)))
        copies.append(ImageBytes(f"{image_path.stem}-{index}.jpg", stream.getvalue()))
    return copies


def select_burst_sources(task: Task) -> np.ndarray:
    """Return the indices [classes, BURSTS_PER_CLASS] of the images that have bursts."""
    generator = np.random.default_rng(0)
    members = (np.flatnonzero(task.targets == target) for target in np.unique(task.targets))
    return np.stack([generator.permutation(indices)[:BURSTS_PER_CLASS] for indices in members])


@dataclass(frozen=True)
class EncodedTask:
    task: Task
    cache_directory: Path | None

    @cached_property
    def originals(self) -> dict:
        compute = partial(encode_images, self.task.image_paths, with_views=True)
        return load_or_compute(self.cache_directory, self.task.name, compute)

    @cached_property
    def burst_copies(self) -> dict:
        """The encoded copies of each of `select_burst_sources`, in that order."""

        def encode_bursts() -> dict:
            paths = self.task.select_paths(select_burst_sources(self.task))
            return encode_images([copy for path in paths for copy in generate_burst(path)], with_views=False)

        return load_or_compute(self.cache_directory, f"{self.task.name}-bursts", encode_bursts)

    def get_query_features(self, indices: np.ndarray) -> Tensor:
        return self.originals["features"][indices.ravel(), 0]

    def build_support_set(
        self, indices: np.ndarray, labels: np.ndarray | None = None, burst_sizes: Sequence[int] = ()
    ) -> SupportSet:
        """Return the images `indices` in bursts of `burst_sizes`, each named by its source's index.

        Without `labels`, each row of `indices` is a class.
        """
        pairs = list(zip(indices.ravel(), build_targets(indices) if labels is None else labels, strict=True))
        rows = [(self.originals, index, index, label) for index, label in pairs]
        sources = select_burst_sources(self.task).ravel().tolist() if len(burst_sizes) else []
        for (index, label), burst_size in zip(pairs, burst_sizes, strict=False):
            start = sources.index(index) * COPIES_PER_BURST
            rows += [(self.burst_copies, start + offset, index, label) for offset in range(burst_size - 1)]
        examples = [
            Example(str(source), int(label), encoded["fingerprints"][row])
            for encoded, row, source, label in rows
        ]
        view_features = [encoded["features"][row] for encoded, row, _, _ in rows]
        return get_empty_support_set().replace_examples(
            examples,
            [views[:count] for views, count in zip(view_features, count_views(examples), strict=True)],
            torch.stack([encoded["signatures"][row] for encoded, row, _, _ in rows]),
        )
