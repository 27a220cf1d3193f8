"""Adam on cosine classifiers, with the gradient in closed form.

Without autograd a step is a few tensor operations, and the result is itself differentiable.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from handful.heads.base import Support, compute_norm

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8


def optimize_cosine_weights(
    weights: Tensor,
    embeddings: Tensor,
    compute_logit_gradient: Callable[[Tensor], Tensor],
    scale: float,
    learning_rate: float,
    step_count: int,
) -> Tensor:
    """Return `weights` [E, C, D] after training on normalised `embeddings` [E, N, D].

    `compute_logit_gradient` maps logits [E, C, N] to the gradient of the loss with respect to them.
    """
    first_moment, second_moment = torch.zeros_like(weights), torch.zeros_like(weights)
    for step in range(1, step_count + 1):
        norms = compute_norm(weights)
        similarities = weights @ embeddings.mT / norms
        product_gradient = compute_logit_gradient(scale * similarities) * (scale / norms)
        radial_component = (product_gradient * similarities).sum(2, keepdim=True) / norms
        gradient = torch.addcmul(product_gradient @ embeddings, radial_component, weights, value=-1)
        first_moment = first_moment.lerp(gradient, 1 - _BETA1)
        second_moment = torch.addcmul(_BETA2 * second_moment, gradient, gradient, value=1 - _BETA2)
        bias_correction = 1 - _BETA2**step
        step_size = learning_rate * bias_correction**0.5 / (1 - _BETA1**step)
        # Epsilon is inside the square root, which keeps the root's derivative finite.
        preconditioner = (second_moment + bias_correction * _EPSILON**2).rsqrt()
        weights = torch.addcmul(weights, first_moment, preconditioner, value=-step_size)
    return weights


def compute_cross_entropy_gradient(support: Support, logits: Tensor) -> Tensor:
    """Return the gradient of the class-balanced cross-entropy with respect to `logits` [E, C, S]."""
    return (logits.softmax(1) - support.one_hot.T) * (support.class_fractions / support.class_count)
