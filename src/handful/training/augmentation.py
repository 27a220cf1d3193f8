"""The batch of one step, and its random augmentations."""

from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from handful.training.recipe import Stage


@dataclass(frozen=True)
class Batch:
    """The N images of one training step, augmented but without noise or attack.

    Attributes:
        images: `[N, 3, size, size]` in [0, 1]. In an episode, the S support images and then the Q queries.
        labels: `[N]`, indices into all training classes, or -1 for an unlabelled image.
        support_labels: `[S]`, indices into the episode's classes. Empty outside an episode.
        query_labels: `[Q]`, likewise.
        rotations: `[N]`, each image's number of quarter turns, where the stage sets `turned`.
        mixup_weights: `[N]`, the weight of the previous image in each one, where the stage sets `mixup`.
        loss_targets: What each loss's `compute_targets` returned, by name.

    Example:
        ```python
        class BrightnessLoss(handful.Loss):
            def compute_targets(self, batch):
                return batch.images.mean((1, 2, 3))

            def forward(self, inputs):
                return F.mse_loss(inputs.embeddings[:, 0], inputs.targets)
        ```
    """

    images: Tensor
    labels: Tensor
    support_labels: Tensor
    query_labels: Tensor
    rotations: Tensor | None = None
    mixup_weights: Tensor | None = None
    loss_targets: dict[str, Tensor | None] = field(default_factory=dict)


def augment_images(images: Tensor, stage: Stage) -> Tensor:
    """Apply a random shift with reflection padding, a flip, a resized crop and colour jitter."""
    count, size, device = len(images), images.shape[-1], images.device
    max_shift = round(stage.max_shift * size)
    affine = torch.eye(2, 3, device=device).repeat(count, 1, 1)
    affine[:, :, 2] = torch.randint(-max_shift, max_shift + 1, (count, 2), device=device) * (2 / size)
    if stage.flip:
        affine[:, 0, 0] = torch.randint(2, (count,), device=device) * 2 - 1
    if stage.crop_scale:
        margins = stage.crop_scale * torch.rand(count, 1, device=device)
        affine[:, :, :2] *= 1 - margins[:, :, None]
        affine[:, :, 2] += margins * (2 * torch.rand(count, 2, device=device) - 1)
    grid = F.affine_grid(affine, list(images.shape), align_corners=False)
    interpolation = "bicubic" if stage.crop_scale else "nearest"
    images = F.grid_sample(images, grid, interpolation, "reflection", align_corners=False).clamp(0, 1)
    if stage.jitter:
        offsets = 2 * torch.rand(3, count, 1, 1, 1, device=device) - 1
        brightness, contrast, saturation = 1 + stage.jitter * offsets
        images = images.mean(1, keepdim=True).lerp(images, saturation)
        images = (images.mean((1, 2, 3), keepdim=True).lerp(images, contrast) * brightness).clamp(0, 1)
    return images


def apply_rotations(batch: Batch, probability: float) -> Batch:
    if not probability:
        return batch
    rotations = torch.randint_like(batch.labels, 1, 4) * (torch.rand_like(batch.labels.float()) < probability)
    images = batch.images.clone()
    for count in (1, 2, 3):
        images[rotations == count] = images[rotations == count].rot90(count, (2, 3))
    return replace(batch, images=images, rotations=rotations)


def apply_mixup(batch: Batch, max_weight: float) -> Batch:
    if not max_weight:
        return batch
    weights = max_weight * torch.rand_like(batch.labels.float()) ** 2
    images = batch.images.lerp(batch.images.roll(1, 0), weights.view(-1, 1, 1, 1))
    return replace(batch, images=images, mixup_weights=weights)
