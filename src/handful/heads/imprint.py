"""Weight imprinting (Qi et al., 2018)."""

from dataclasses import dataclass

from torch import Tensor

from handful.heads.base import Head, State, Support, compute_cosine_similarity, normalize_vectors


@dataclass(frozen=True)
class ImprintHead(Head):
    """A cosine classifier whose weights are the renormalised means of the normalised embeddings."""

    name = "imprint"
    scale: float = 10.0

    def fit(self, support: Support) -> State:
        return {"weights": normalize_vectors(support.normalize_embeddings().means)}

    def score(self, state: State, queries: Tensor) -> Tensor:
        return self.scale * compute_cosine_similarity(queries, state["weights"])
