"""The clean, noisy, attacked and warped views of a batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from handful.perturbations.attacks import compute_gradient_sign, run_fgsm, run_pgd
from handful.perturbations.noise import add_noise
from handful.perturbations.warps import warp_images
from handful.training.augmentation import Batch
from handful.training.learner import Learner
from handful.training.recipe import Stage


def create_views(
    learner: Learner, stage: Stage, batch: Batch, epsilon: float
) -> tuple[Tensor, Tensor | None]:
    """Return the stage's views, concatenated, and what an attack adds to their first feature map."""
    images = {"clean": batch.images, "attacked": batch.images}
    feature_perturbation = None
    if "noisy" in stage.views:
        images["noisy"] = add_noise(batch.images, stage.noise_std)
    if "warped" in stage.views:
        images["warped"] = warp_images(batch.images, stage.warps.sample(len(batch.images)))
    if "attacked" in stage.views:
        with _freeze_parameters(learner):
            if stage.attack == "features":
                perturbation = _attack_features(learner, stage, batch, epsilon)
                feature_perturbation = torch.cat(
                    [perturbation * (view == "attacked") for view in stage.views]
                )
            else:
                images["attacked"] = _attack_pixels(learner, stage, batch, epsilon)
    return torch.cat([images[view] for view in stage.views]), feature_perturbation


def compute_pgd_loss_ratio(learner: Learner, stage: Stage, batch: Batch, epsilon: float) -> Tensor:
    """Return the loss under PGD over that under FGSM, which rises sharply in catastrophic overfitting."""
    losses = []
    with _freeze_parameters(learner):
        for attack_stage in (stage.with_pgd(), stage):
            # With a gradient, so that the attack's compiled graph is reused.
            images = _attack_pixels(learner, attack_stage, batch, epsilon).requires_grad_()
            losses.append(_compute_loss(learner, stage, batch, images).detach())
    return losses[0] / losses[1]


def _attack_pixels(learner: Learner, stage: Stage, batch: Batch, epsilon: float) -> Tensor:
    compute_loss, images = partial(_compute_loss, learner, stage, batch), batch.images
    if noisy_count := round(stage.noisy_attack_fraction * len(images)):
        noisy_images = add_noise(images[-noisy_count:], stage.noise_std * float(torch.rand(())))
        images = torch.cat([images[:-noisy_count], noisy_images])
    if stage.attack == "pgd":
        return run_pgd(compute_loss, images, epsilon, stage.attack_steps, return_last=True)
    return run_fgsm(compute_loss, images, epsilon, stage.random_start)


def _attack_features(learner: Learner, stage: Stage, batch: Batch, epsilon: float) -> Tensor:
    images = batch.images
    zeros = images.new_zeros(len(images), *learner.backbone.compute_stem_shape(images.shape[-1]))
    return epsilon * compute_gradient_sign(partial(_compute_loss, learner, stage, batch, images), zeros)


def _compute_loss(learner: Learner, stage: Stage, batch: Batch, *inputs: Tensor) -> Tensor:
    return learner.compute_losses(stage, batch, learner.embed(*inputs))["loss"]


@contextmanager
def _freeze_parameters(module: nn.Module) -> Iterator[None]:
    """A compiled graph computes the gradient of every parameter that requires one, even if it is unused."""
    parameters = [
        parameter.requires_grad_(False) for parameter in module.parameters() if parameter.requires_grad
    ]
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)
