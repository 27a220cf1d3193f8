"""The splits that a recipe reads, and the batch of each step."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from handful._utils.torch_state import derive_seed
from handful.data.transforms import convert_to_float, resize_images
from handful.datasets.dataset import UNLABELLED, Dataset
from handful.errors import HandfulError
from handful.evaluation.episodes import sample_episodes
from handful.training.augmentation import Batch, apply_mixup, apply_rotations, augment_images
from handful.training.recipe import Recipe, Stage

_MAX_GPU_MEMORY_FRACTION = 0.3
_MIN_IMAGE_SIZE, _DEFAULT_IMAGE_SIZE = 16, 84


def get_image_size(recipe: Recipe) -> int:
    """Return the size at which a data set without one of its own is opened."""
    return recipe.network.size or _DEFAULT_IMAGE_SIZE


def load_splits(recipe: Recipe, open_split: Callable[[str], Dataset]) -> tuple[Dataset, Dataset | None]:
    """Return the training set and, if the recipe validates, the validation set."""
    if recipe.train_split == "train":
        return open_split("train"), open_split("val") if recipe.validation.count else None
    dataset = open_split("all")
    if recipe.train_split == "train+val":
        test_classes = set(open_split("test").classes)
        return dataset.select_classes([name for name in dataset.classes if name not in test_classes]), None
    if recipe.train_split == "first-half":
        return dataset.split_by_image()[0].select_classes(split_base_and_novel(dataset.classes)[0]), None
    return dataset, None


def split_base_and_novel(classes: list[str]) -> tuple[list[str], list[str]]:
    """Return the two halves of the sorted names, as FLAT divides CUB."""
    names = sorted(classes)
    return names[: len(names) // 2], names[len(names) // 2 :]


class Sampler:
    """A batch's images depend only on the seed and the batch index, which makes a resumed run exact."""

    def __init__(
        self, dataset: Dataset, image_size: int, allow_downscaling: bool, seed: int, device: torch.device
    ) -> None:
        self.dataset, self.image_size, self.allow_downscaling = dataset, image_size, allow_downscaling
        self.seed, self.device = seed, device
        self.labels = torch.from_numpy(dataset.labels)
        self.device_pixels: Tensor | None = None
        pixels = dataset.records["pixels"]
        if (
            device.type == "cuda"
            and pixels.size < _MAX_GPU_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]
        ):
            self.device_pixels = torch.from_numpy(np.asarray(pixels[dataset.rows])).to(device)

    def sample_batch(self, stage: Stage, batch_index: int) -> Batch:
        support_labels = query_labels = self.labels[:0]
        if stage.sampler == "episodes":
            layout = (stage.way, stage.shot, stage.queries, 1, derive_seed(self.seed, batch_index))
            try:
                episode = sample_episodes(self.dataset.labels, self.dataset.classes, *layout)
            except HandfulError as error:
                raise HandfulError(
                    f"The recipe's episodes do not fit the training classes. {error}"
                ) from error
            indices = torch.cat([episode.support[0], episode.queries[0]])
            support_labels, query_labels = episode.support_labels, episode.query_labels
        elif stage.sampler == "balanced":
            indices = self._sample_balanced(stage.batch_size, batch_index)
        else:
            image_count = len(self.labels)
            batch_size = min(stage.batch_size, image_count)
            epoch, offset = divmod(batch_index, image_count // batch_size)
            permutation = _compute_permutation(image_count, self.seed, epoch)
            indices = torch.from_numpy(permutation[offset * batch_size : (offset + 1) * batch_size])
        if self.device_pixels is None:
            images = self.dataset.images(indices).to(self.device)
        else:
            images = convert_to_float(self.device_pixels[indices.to(self.device)])
        size = self.image_size
        if self.allow_downscaling:
            size = max(min(_MIN_IMAGE_SIZE, size), round(stage.resolution_scale * size))
        batch = Batch(
            augment_images(resize_images(images, size), stage),
            self.labels[indices].to(self.device),
            support_labels.to(self.device),
            query_labels.to(self.device),
        )
        return apply_mixup(apply_rotations(batch, stage.rotation_probability), stage.mixup)

    def _sample_balanced(self, batch_size: int, batch_index: int) -> Tensor:
        """Cycle through shuffled classes, and draw one image of each.

        Unlabelled images, which come first in the data set, fill up to half of the batch.
        """
        labels, generator = self.dataset.labels, np.random.default_rng(derive_seed(self.seed, batch_index))
        pool_size = int((labels == UNLABELLED).sum())
        unlabelled_count = min(batch_size // 2, math.ceil(batch_size * pool_size / len(labels)))
        class_sizes, labelled_count = np.bincount(labels[pool_size:]), batch_size - unlabelled_count
        draws = range(batch_index * labelled_count, (batch_index + 1) * labelled_count)
        cycles = (divmod(draw, len(class_sizes)) for draw in draws)
        classes = np.array(
            [_compute_permutation(len(class_sizes), self.seed, cycle)[index] for cycle, index in cycles]
        )
        class_offsets = pool_size + class_sizes.cumsum() - class_sizes
        labelled = class_offsets[classes] + generator.integers(class_sizes[classes])
        unlabelled = generator.integers(pool_size or 1, size=unlabelled_count)
        return torch.from_numpy(np.concatenate([labelled, unlabelled]))


@lru_cache(maxsize=2)
def _compute_permutation(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)
