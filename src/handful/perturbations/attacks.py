"""White-box attacks on images [N, 3, H, W] in [0, 1], in an L-infinity ball of radius `epsilon`."""

import logging
from collections.abc import Callable

import torch
from torch import Generator, Tensor

# From images to one value each [N], which the attack maximises.
Objective = Callable[[Tensor], Tensor]


def compute_margin(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the largest competing logit minus the target's, which is positive for a misclassification.

    Its gradient has the direction of the cross-entropy's, but does not vanish when the softmax saturates.
    """
    target_logits = logits.gather(1, targets[:, None])
    margins = logits.scatter(1, targets[:, None], -torch.inf) - target_logits
    smooth_maximum = margins.logsumexp(1)
    return smooth_maximum + (margins.amax(1) - smooth_maximum).detach()


def run_fgsm(objective: Objective, images: Tensor, epsilon: float, random_start: bool = False) -> Tensor:
    """Take one gradient sign step: `epsilon`, or 1.25 times that with `random_start` (Wong et al., 2020)."""
    start = _sample_start(images, epsilon, None) if random_start else images
    step_size = 1.25 * epsilon if random_start else epsilon
    return _project_onto_ball(start + step_size * compute_gradient_sign(objective, start), images, epsilon)


def run_pgd(
    objective: Objective,
    images: Tensor,
    epsilon: float,
    steps: int = 20,
    generator: Generator | None = None,
    *,
    stop_threshold: float = torch.inf,
    return_last: bool = False,
) -> Tensor:
    """Take projected gradient sign steps from a random start, until all values exceed `stop_threshold`.

    Returns each image's iterate with the highest objective, or with `return_last` the last iterate, which
    saves a forward pass. The step size is `epsilon / 4`, or larger if `steps` could not cross the ball.
    """
    step_size = epsilon * max(0.25, 2 / steps)
    iterates = best_iterates = _sample_start(images, epsilon, generator)
    best_values = images.new_full((len(images),), -torch.inf)
    for step in range(steps + (not return_last)):
        values, sign = _evaluate_objective(objective, iterates, requires_grad=step < steps)
        best_iterates = torch.where((values > best_values).view(-1, 1, 1, 1), iterates, best_iterates)
        best_values = torch.maximum(best_values, values)
        if stop_threshold < torch.inf and (best_values > stop_threshold).all():
            return best_iterates
        iterates = _project_onto_ball(iterates + step_size * sign, images, epsilon)
    return iterates if return_last else best_iterates


def run_auto_attack(
    model: Callable[[Tensor], Tensor],
    images: Tensor,
    targets: Tensor,
    class_count: int,
    epsilon: float,
    seed: int = 0,
) -> Tensor:
    """Run AutoAttack's standard ensemble, without the attacks that need more than `class_count` classes."""
    from pyautoattack import AutoAttack

    dlr_attacks = ["apgd-t"] if class_count > 3 else ["apgd-dlr"] if class_count == 3 else []
    attack_names = ["apgd-ce", *dlr_attacks, "fab-t", "square"]
    attack = AutoAttack(
        model, attacks=attack_names, device=images.device, eps=epsilon, seed=seed, version="custom"
    )
    attack.apgd.n_restarts = attack.fab.n_restarts = 1
    attack.apgd_targeted.n_target_classes = attack.fab.n_target_classes = min(9, class_count - 1)
    logging.getLogger("auto-attack").setLevel(logging.ERROR)
    with torch.random.fork_rng():  # It seeds the global generator.
        adversarial_images = attack.run_standard_evaluation(images, targets, batch_size=len(images))[0]
    return _project_onto_ball(adversarial_images.detach(), images, epsilon)


def compute_gradient_sign(objective: Objective, images: Tensor) -> Tensor:
    return _evaluate_objective(objective, images)[1]


def _project_onto_ball(candidates: Tensor, images: Tensor, epsilon: float) -> Tensor:
    return candidates.clamp(images - epsilon, images + epsilon).clamp(0, 1)


def _sample_start(images: Tensor, epsilon: float, generator: Generator | None) -> Tensor:
    uniform_samples = torch.rand(images.shape, generator=generator, device=(generator or images).device)
    return (images + epsilon * (2 * uniform_samples.to(images) - 1)).clamp(0, 1)


def _evaluate_objective(
    objective: Objective, images: Tensor, requires_grad: bool = True
) -> tuple[Tensor, Tensor]:
    """Return the values [N], and the sign of their gradient, which is 0 without `requires_grad`."""
    images = images.detach().requires_grad_(requires_grad)
    with torch.set_grad_enabled(requires_grad):
        values = objective(images)
        gradient = torch.autograd.grad(values.sum(), images)[0] if requires_grad else torch.zeros_like(images)
    if not gradient.isfinite().all():
        raise FloatingPointError("The attack's gradient is not finite, so its result would be invalid.")
    return values.detach(), gradient.sign()
