"""BD-CSPN (Liu et al., 2020)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from handful.heads.base import Support, TransductiveHead, compute_norm, normalize_vectors


@dataclass(frozen=True)
class BdCspnHead(TransductiveHead):
    """Cosine similarity to prototypes that are rectified with pseudo-labelled queries."""

    name = "bd-cspn"

    def infer_logits(self, support: Support, embeddings: Tensor) -> Tensor:
        prototypes = normalize_vectors(rectify_prototypes(support, embeddings))
        return prototypes @ embeddings[:, len(support.labels) :].mT


def rectify_prototypes(support: Support, embeddings: Tensor) -> Tensor:
    """Return the class means [E, C, D] of the support and pseudo-labelled queries, weighted by exp(cosine).

    `embeddings` is [E, S + Q, D]. The queries are first shifted so that their mean is the support's.
    """
    queries = embeddings[:, len(support.labels) :]
    shifted = queries + (support.embeddings.mean(1, keepdim=True) - queries.mean(1, keepdim=True))
    prototypes = normalize_vectors(support.means)
    similarities = prototypes @ shifted.mT / compute_norm(shifted).mT
    pseudo_labels = torch.zeros_like(similarities).scatter_(1, similarities.max(1, keepdim=True).indices, 1)
    query_weights = pseudo_labels * similarities.exp()
    support_weights = support.one_hot.T * (prototypes @ support.embeddings.mT).exp()
    total_weights = support_weights.sum(2, keepdim=True) + query_weights.sum(2, keepdim=True)
    return (support_weights @ support.embeddings + query_weights @ shifted) / total_weights
