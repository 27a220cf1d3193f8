"""Baseline (Chen et al., 2019)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from handful.heads.base import Head, State, Support, compute_dot_products, normalize_vectors
from handful.heads.optimization import compute_cross_entropy_gradient


@dataclass(frozen=True)
class LinearHead(Head):
    """Softmax regression on normalised embeddings, by Nesterov's accelerated gradient descent."""

    name = "linear"
    steps: int = 100
    # The inverse of the L2 penalty on the summed loss, as scikit-learn's C.
    freedom: float = 100.0

    def fit(self, support: Support) -> State:
        support = support.normalize_embeddings()
        center = support.means.mean(1, keepdim=True)
        centered = support.embeddings - center
        # A constant feature implements the bias. A larger one would require a smaller step size.
        constant = centered.square().sum(2, keepdim=True).mean(1, keepdim=True).sqrt() / 4
        features = torch.cat([centered, constant.expand(-1, centered.shape[1], 1)], 2)
        weights = self._fit_dual_coefficients(support, features) @ features
        return {"centre": center, "weights": weights[..., :-1], "bias": weights[..., -1:].mT * constant}

    def score(self, state: State, queries: Tensor) -> Tensor:
        return (
            compute_dot_products(normalize_vectors(queries) - state["centre"], state["weights"])
            + state["bias"]
        )

    def _fit_dual_coefficients(self, support: Support, features: Tensor) -> Tensor:
        """Return the weights as linear combinations [E, C, S] of `features`, which is cheap for a small S."""
        gram = features @ features.mT if features.shape[1] < features.shape[2] else None
        penalty = 1 / (self.freedom * support.weights.sum())
        # Half the Frobenius norm of the second moment bounds the curvature of the cross-entropy.
        row_scales = (support.class_fractions / support.class_count).sqrt()[:, None]
        if gram is None:
            second_moment = (features * row_scales).mT @ (features * row_scales)
        else:
            second_moment = gram * row_scales * row_scales.T
        curvature = torch.linalg.matrix_norm(second_moment, keepdim=True) / 2 + penalty
        coefficients = lookahead = features.new_zeros(len(features), support.class_count, features.shape[1])
        for step in range(self.steps):
            logits = lookahead @ features @ features.mT if gram is None else lookahead @ gram
            updated = (
                lookahead
                - (compute_cross_entropy_gradient(support, logits) + penalty * lookahead) / curvature
            )
            coefficients, lookahead = updated, updated + step / (step + 3) * (updated - coefficients)
        return coefficients
