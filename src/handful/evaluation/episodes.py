"""Seeded N-way K-shot episodes, and a head's outcomes on many of them at once."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from handful._utils.parallel import map_without_gradients
from handful._utils.progress import track_progress
from handful.errors import HandfulError, format_list
from handful.heads.base import Head, Support

MAX_IMAGE_COUNT = 50_000_000  # In all episodes together.
_CPU_BATCH_VALUE_COUNT, _GPU_BATCH_VALUE_COUNT = 2**20, 2**26


@dataclass(frozen=True)
class Episodes:
    """Image indices, sorted by class within an episode."""

    support: Tensor  # [E, way * shot]
    queries: Tensor  # [E, way * queries]
    way: int

    def __len__(self) -> int:
        return len(self.support)

    @property
    def support_labels(self) -> Tensor:
        return torch.arange(self.way).repeat_interleave(self.support.shape[1] // self.way)

    @property
    def query_labels(self) -> Tensor:
        return torch.arange(self.way).repeat_interleave(self.queries.shape[1] // self.way)


def sample_episodes(
    labels: NDArray[np.int64],
    classes: list[str],
    way: int,
    shot: int,
    queries: int,
    episode_count: int,
    seed: int,
) -> Episodes:
    """`labels` must ascend. A longer run with the same seed starts with the same episodes."""
    limits = {
        "way": (way, 2),
        "shot": (shot, 1),
        "queries": (queries, 1),
        "episodes": (episode_count, 1),
        "seed": (seed, 0),
    }
    for name, (value, minimum) in limits.items():
        if value < minimum:
            raise HandfulError(f"`{name}` must be at least {minimum}, got {value}.")
    if way > len(classes):
        raise HandfulError(
            f"{way}-way episodes need {way} classes, and this split has {len(classes)}. "
            "Lower `way`, or choose another `split`, such as all."
        )
    class_sizes, required_size = np.bincount(labels, minlength=len(classes)), shot + queries
    small_classes = [
        f"{name} ({size})" for name, size in zip(classes, class_sizes, strict=True) if size < required_size
    ]
    if small_classes:
        raise HandfulError(
            f"`shot` {shot} and `queries` {queries} need {required_size} images a class. "
            f"These have fewer: {format_list(small_classes)}."
        )
    if (image_count := episode_count * way * required_size) > MAX_IMAGE_COUNT:
        raise HandfulError(
            f"The episodes would hold {image_count:,} images, above the limit of {MAX_IMAGE_COUNT:,}."
        )

    uniform_samples = np.random.default_rng(seed).random((episode_count, way, 1 + required_size))
    class_indices = _sample_distinct(uniform_samples[..., 0], np.array(len(classes)))
    ranks = _sample_distinct(uniform_samples[..., 1:], class_sizes[class_indices])
    indices = torch.from_numpy(ranks + (class_sizes.cumsum() - class_sizes)[class_indices, None])
    return Episodes(indices[..., :shot].flatten(1), indices[..., shot:].flatten(1), way)


def score_episodes(
    head: Head,
    episodes: Episodes,
    embeddings: Tensor,
    query_embeddings: Tensor,
    batch_size: int | None = None,
) -> Tensor:
    """Return whether each query is labelled correctly, [E, Q]. The episodes index both tables' rows."""
    device = embeddings.device
    value_count = (episodes.support.shape[1] + episodes.queries.shape[1]) * embeddings.shape[1]
    max_value_count = _CPU_BATCH_VALUE_COUNT if device.type == "cpu" else _GPU_BATCH_VALUE_COUNT
    size = batch_size or max(1, max_value_count // value_count)
    labels, targets = episodes.support_labels.to(device), episodes.query_labels.to(device)

    def score_batch(start: int) -> Tensor:
        support = F.embedding(episodes.support[start : start + size].to(device), embeddings)
        queries = F.embedding(episodes.queries[start : start + size].to(device), query_embeddings)
        return (head(Support.from_labels(support, labels), queries).max(2).indices == targets).cpu()

    starts = range(0, len(episodes), size)
    return torch.cat(list(track_progress(map_without_gradients(score_batch, starts), "Scoring", len(starts))))


def _sample_distinct(uniform_samples: NDArray[np.float64], sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Map uniform samples [..., K] to K distinct integers below each size, every ordering equally likely."""
    sample_count = uniform_samples.shape[-1]
    # Sample k is a rank among the remaining integers. Undoing the removals, last first, makes it an index.
    ranks = (uniform_samples * (sizes[..., None] - np.arange(sample_count))).astype(np.int32)
    ranks = np.ascontiguousarray(np.moveaxis(ranks, -1, 0))
    for index in reversed(range(sample_count - 1)):
        ranks[index + 1 :] += ranks[index + 1 :] >= ranks[index]
    return np.moveaxis(ranks, 0, -1).astype(np.int64)
