"""LaplacianShot (Ziko et al., 2020)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from handful.heads.base import Support, TransductiveHead, compute_squared_distances
from handful.heads.bd_cspn import rectify_prototypes


@dataclass(frozen=True)
class LaplacianHead(TransductiveHead):
    """Distances to rectified prototypes, with Laplacian regularisation on the queries' k-NN graph."""

    name = "laplacian"
    neighbours: int = 2
    agreement: float = 0.7  # The weight of the Laplacian term, the paper's lambda.
    steps: int = 20

    def infer_logits(self, support: Support, embeddings: Tensor) -> Tensor:
        queries = embeddings[:, len(support.labels) :]
        prototypes = rectify_prototypes(support, embeddings)
        logits = unary_logits = -compute_squared_distances(queries, prototypes).mT.contiguous()
        similarities = queries.detach() @ queries.detach().mT
        similarities.diagonal(dim1=1, dim2=2).fill_(-torch.inf)
        neighbor_indices = similarities.topk(min(self.neighbours, queries.shape[1] - 1), sorted=False).indices
        affinity = torch.zeros_like(similarities).scatter_(1, neighbor_indices.mT, self.agreement)
        for _ in range(self.steps):
            logits = torch.baddbmm(unary_logits, logits.softmax(1), affinity)
        return logits
