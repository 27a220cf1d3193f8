"""Transductive information maximisation (Boudiaf et al., 2020)."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from handful.heads.base import Support, TransductiveHead, normalize_vectors
from handful.heads.optimization import compute_cross_entropy_gradient, optimize_cosine_weights


@dataclass(frozen=True)
class TimHead(TransductiveHead):
    """A cosine classifier trained on the support's cross-entropy and the queries' mutual information."""

    name = "tim"
    scale: float = 10.0
    steps: int = 50
    rate: float = 1e-3  # The learning rate.
    support_weight: float = 1.0  # Of the cross-entropy.
    sureness_weight: float = 0.1  # Of the conditional entropy.

    def infer_logits(self, support: Support, embeddings: Tensor) -> Tensor:
        compute_gradient = partial(self._compute_logit_gradient, support)
        weights = optimize_cosine_weights(
            support.means, embeddings, compute_gradient, self.scale, self.rate, self.steps
        )
        return self.scale * normalize_vectors(weights) @ embeddings[:, len(support.labels) :].mT

    def _compute_logit_gradient(self, support: Support, logits: Tensor) -> Tensor:
        """Differentiate the weighted cross-entropy and conditional entropy, minus the marginal entropy."""
        support_logits, query_logits = logits[..., : len(support.labels)], logits[..., len(support.labels) :]
        log_probabilities = query_logits.log_softmax(1)
        probabilities = log_probabilities.exp()
        log_marginal = probabilities.mean(2, keepdim=True).log()
        probability_gradient = log_marginal.sub(log_probabilities, alpha=self.sureness_weight)
        centered_gradient = probability_gradient - (probabilities * probability_gradient).sum(1, keepdim=True)
        query_gradient = probabilities * centered_gradient / query_logits.shape[2]
        support_gradient = self.support_weight * compute_cross_entropy_gradient(support, support_logits)
        return torch.cat([support_gradient, query_gradient], 2)
