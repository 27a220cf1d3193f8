"""Matching networks (Vinyals et al., 2016), without the trained context encoders."""

from dataclasses import dataclass

from torch import Tensor

from handful.heads.base import Head, State, Support, compute_norm, normalize_vectors


@dataclass(frozen=True)
class MatchingHead(Head):
    """The log of each class's mean attention weight, under a softmax over cosine similarities."""

    name = "matching"
    scale: float = 10.0

    def fit(self, support: Support) -> State:
        return {
            "keys": normalize_vectors(support.embeddings),
            "labels": support.labels,
            "shares": support.class_fractions,
        }

    def score(self, state: State, queries: Tensor) -> Tensor:
        similarities = state["keys"] @ queries.mT / compute_norm(queries).mT
        attention = (self.scale * similarities).softmax(1) * state["shares"][:, None]
        class_scores = attention.new_zeros(len(queries), int(state["labels"].max()) + 1, queries.shape[1])
        class_scores = class_scores.index_add(1, state["labels"], attention)
        return (class_scores / class_scores.sum(1, keepdim=True)).log().mT
