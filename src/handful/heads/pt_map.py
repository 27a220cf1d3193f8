"""PT-MAP (Hu et al., 2021)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from handful.heads.base import Support, TransductiveHead, compute_norm, normalize_vectors


@dataclass(frozen=True)
class PtMapHead(TransductiveHead):
    """Class means updated by optimal transport of the queries, which it assumes to be class-balanced."""

    name = "pt-map"
    sharpness: float = 10.0  # The inverse of the entropic regularisation, the paper's lambda.
    steps: int = 10
    rate: float = 0.2  # The learning rate of the means.
    sinkhorn_steps: int = 10  # In each step, warm-started from the previous step.

    def preprocess_embeddings(self, embeddings: Tensor) -> Tensor:
        """Apply the paper's power transform, as a signed square root that also takes negative features."""
        transformed = embeddings * (embeddings.abs() + 1e-6).rsqrt()
        return super().preprocess_embeddings(normalize_vectors(transformed))

    def infer_logits(self, support: Support, embeddings: Tensor) -> Tensor:
        queries = embeddings[:, len(support.labels) :].contiguous()
        means, counts = support.means, support.counts[:, None]
        sums, queries_per_class = means * counts, queries.shape[1] / support.class_count
        class_scaling = torch.ones_like(means[..., :1])
        for step in range(self.steps + 1):
            # The negative squared distance, without the query's squared norm, which is 1.
            logits = self.sharpness * (2 * means @ queries.mT - compute_norm(means).square())
            kernel = logits.softmax(1)
            for _ in range(self.sinkhorn_steps):
                query_scaling = (kernel * class_scaling).sum(1, keepdim=True).reciprocal()
                class_scaling = queries_per_class / (kernel * query_scaling).sum(2, keepdim=True)
            if step < self.steps:
                plan = kernel * class_scaling * query_scaling
                means = means.lerp((sums + plan @ queries) / (counts + plan.sum(2, keepdim=True)), self.rate)
        return logits + class_scaling.log()
