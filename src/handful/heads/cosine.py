"""Baseline++ (Chen et al., 2019)."""

from dataclasses import dataclass
from functools import partial

from handful.heads.base import State, Support
from handful.heads.imprint import ImprintHead
from handful.heads.optimization import compute_cross_entropy_gradient, optimize_cosine_weights


@dataclass(frozen=True)
class CosineHead(ImprintHead):
    """A cosine classifier that is initialised with the class means and trained on the support."""

    name = "cosine"
    steps: int = 50
    rate: float = 1e-3  # The learning rate.

    def fit(self, support: Support) -> State:
        support = support.normalize_embeddings()
        compute_gradient = partial(compute_cross_entropy_gradient, support)
        weights = optimize_cosine_weights(
            support.means, support.embeddings, compute_gradient, self.scale, self.rate, self.steps
        )
        return {"weights": weights}
