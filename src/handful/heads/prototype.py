"""Prototypical networks (Snell et al., 2017)."""

from dataclasses import dataclass

from torch import Tensor

from handful.heads.base import Head, State, Support, compute_squared_distances


@dataclass(frozen=True)
class PrototypeHead(Head):
    """The negative squared Euclidean distance to each class mean, on unnormalised embeddings."""

    name = "prototype"

    def fit(self, support: Support) -> State:
        return {"means": support.means}

    def score(self, state: State, queries: Tensor) -> Tensor:
        return -compute_squared_distances(queries, state["means"])
