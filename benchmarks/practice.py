"""The practice protocol: episodes of all classes of a task, with K support images and 10 queries a class."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from handful.data.sources import read_labelled_images

QUERIES_PER_CLASS = 10


@dataclass(frozen=True)
class Episode:
    """Indices into a task's `image_paths`, with one row for each class."""

    support: np.ndarray
    queries: np.ndarray


@dataclass(frozen=True)
class Task:
    name: str
    image_paths: list[Path]
    targets: np.ndarray

    def sample_episodes(self, shot_count: int, episode_count: int, seed: int = 0) -> Iterator[Episode]:
        """Yield episodes with shuffled classes, so that the first half of the rows is a random half."""
        generator = np.random.default_rng([seed, shot_count])
        for _ in range(episode_count):
            classes = generator.permutation(self.targets.max() + 1)
            rows = [generator.permutation(np.flatnonzero(self.targets == target)) for target in classes]
            indices = np.stack([row[: shot_count + QUERIES_PER_CLASS] for row in rows])
            yield Episode(indices[:, :shot_count], indices[:, shot_count:])

    def select_paths(self, indices: np.ndarray) -> list[Path]:
        return [self.image_paths[index] for index in indices.ravel()]


def read_task(directory: Path) -> Task:
    data = read_labelled_images(directory)
    targets = np.unique(data.labels, return_inverse=True)[1]
    return Task(directory.name, [Path(str(image)) for image in data.images], targets)


def read_tasks(*roots: Path) -> list[Task]:
    return [read_task(path) for root in roots for path in sorted(root.iterdir()) if path.is_dir()]


def build_targets(indices: np.ndarray) -> np.ndarray:
    """Return the row number of each element of `indices` [classes, count], flattened."""
    return np.repeat(np.arange(len(indices)), indices.shape[1])
