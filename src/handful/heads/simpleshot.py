"""SimpleShot (Wang et al., 2019)."""

from dataclasses import dataclass

from torch import Tensor

from handful.heads.base import Head, State, Support, compute_cosine_similarity, normalize_vectors


@dataclass(frozen=True)
class SimpleShotHead(Head):
    """Cosine similarity to each class mean, after centring and L2 normalisation.

    The paper centres on its base classes. A pretrained encoder has none, so this uses the support's mean.
    """

    name = "simpleshot"

    def fit(self, support: Support) -> State:
        center = support.means.mean(1, keepdim=True)
        return {
            "centre": center,
            "means": support.replace_embeddings(normalize_vectors(support.embeddings - center)).means,
        }

    def score(self, state: State, queries: Tensor) -> Tensor:
        return compute_cosine_similarity(queries - state["centre"], state["means"])
