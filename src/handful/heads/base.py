"""The interface of a head, its support set, and the vector operations that heads share."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from handful.errors import HandfulError

State = dict[str, Tensor]

_MAX_MATMUL_CLASS_COUNT = 64  # Up to this count, a matrix product sums by class faster than `index_add_`.


@dataclass(frozen=True)
class Support:
    """The labelled embeddings that [`Head.fit`][handful.Head.fit] receives.

    It holds a batch of E episodes with S rows of dimension D each. All episodes have the same `labels`.
    A `Classifier` passes one episode, with a row for each augmented view of each example.

    Attributes:
        embeddings: Floats `[E, S, D]`.
        labels: Class indices `[S]`. Each of 0 to `class_count - 1` occurs at least once.
        class_count: The number of classes, C.
        weights: Sample weights `[S]`. The rows of one group sum to 1.
        group_indices: Each row's group `[S]`, from 0. The views and images of one object form a group.
            None puts each row in its own group.

    Example:
        ```python
        support = handful.Support.from_labels(torch.randn(8, 6, 64), torch.tensor([0, 0, 1, 1, 2, 2]))
        prototypes = support.normalize_embeddings().means  # [8, 3, 64]
        ```
    """

    embeddings: Tensor
    labels: Tensor
    class_count: int
    weights: Tensor
    group_indices: Tensor | None = None

    @classmethod
    def from_labels(cls, embeddings: Tensor, labels: Tensor) -> Self:
        """Return a support in which every row has weight 1.

        Args:
            embeddings: Floats `[E, S, D]`.
            labels: Class indices `[S]`, from 0 and without gaps.
        """
        return cls(embeddings, labels, int(labels.max()) + 1, embeddings.new_ones(len(labels)))

    def replace_embeddings(self, embeddings: Tensor) -> Self:
        """Return a copy with other embeddings, for example to average any per-row quantity by class.

        Args:
            embeddings: Floats `[E, S, D]`. E and D may differ from this support's.
        """
        return replace(self, embeddings=embeddings)

    def normalize_embeddings(self) -> Self:
        """Return a copy whose embeddings have an L2 norm of 1."""
        return self.replace_embeddings(normalize_vectors(self.embeddings))

    @cached_property
    def counts(self) -> Tensor:
        """The sum of `weights` in each class, `[C]`."""
        return self.weights.new_zeros(self.class_count).index_add_(0, self.labels, self.weights)

    @cached_property
    def class_fractions(self) -> Tensor:
        """Each row's weight as a fraction of its class's, `[S]`."""
        return self.weights / self.counts[self.labels]

    @cached_property
    def one_hot(self) -> Tensor:
        """The labels as one-hot floats, `[S, C]`."""
        return F.one_hot(self.labels, self.class_count).to(self.weights.dtype)

    @cached_property
    def means(self) -> Tensor:
        """The weighted mean embedding of each class, `[E, C, D]`."""
        if self.class_count <= _MAX_MATMUL_CLASS_COUNT:
            return (self.one_hot.T * self.class_fractions) @ self.embeddings
        sums = self.embeddings.new_zeros(len(self.embeddings), self.class_count, self.embeddings.shape[2])
        return sums.index_add_(1, self.labels, self.embeddings * self.class_fractions[:, None])


class Head(ABC):
    """A few-shot classifier on embeddings, batched over episodes.

    Shapes use E episodes, Q queries, C classes and the embedding dimension D.

    A subclass implements `fit` and `score`. To be saved in a model file, it stores each argument of its
    constructor in an attribute of the same name, as a dataclass does, and those values are JSON types.

    Attributes:
        name: Its name in results and files. The default is the name of the class.
        transductive: Whether a query's scores depend on the other queries of its episode.
        requires_variance: Whether its embeddings are means and log-variances concatenated, `[..., 2 * D]`.

    Example:
        ```python
        class ManhattanHead(handful.Head):
            def fit(self, support):
                return {"means": support.means}  # [E, C, D]

            def score(self, state, queries):
                return -torch.cdist(queries, state["means"], p=1)  # [E, Q, C]


        model = handful.Classifier(head=ManhattanHead()).fit("photos/")
        ```
    """

    name: ClassVar[str]
    transductive: ClassVar[bool] = False
    requires_variance: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.name = vars(cls).get("name", cls.__name__)  # An inherited name would identify the parent class.

    @abstractmethod
    def fit(self, support: Support) -> State:
        """Compute the state of each episode, without modifying the head or `support`.

        Args:
            support: The labelled embeddings, `[E, S, D]`.

        Returns:
            Everything that `score` needs, as tensors by name. A model file stores them.
        """

    @abstractmethod
    def score(self, state: State, queries: Tensor) -> Tensor:
        """Score the queries of each episode.

        Args:
            state: The result of `fit`.
            queries: Embeddings `[E, Q, D]`.

        Returns:
            Logits `[E, Q, C]`. Attacks and heat maps need them differentiable in `queries`.
        """

    def get_settings(self) -> dict[str, Any]:
        """Return the constructor's arguments, which are read from the attributes of the same names."""
        return {
            name: getattr(self, name)
            for name in inspect.signature(type(self)).parameters
            if hasattr(self, name)
        }

    def resolve(self, has_variance: bool) -> "Head":
        """Return the head that runs on an encoder. Results and model files record that head's name.

        Args:
            has_variance: Whether the encoder has learnt variances.
        """
        if self.requires_variance and not has_variance:
            raise HandfulError(f"The head '{self.name}' needs an encoder that has learnt variances.")
        return self

    def get_variants(self) -> list[Self]:
        """Return the heads that a `Classifier` cross-validates, the most regularised last.

        Example:
            ```python
            def get_variants(self):  # In a dataclass with the field `penalty`.
                return [dataclasses.replace(self, penalty=penalty) for penalty in (0.1, 1.0, 10.0)]
            ```
        """
        return [self]

    def fit_variants(self, variants: Sequence[Self], support: Support) -> Iterator[State]:
        """Yield the state of each variant. Override this to share computation between them.

        Args:
            variants: Heads from `get_variants`.
            support: The labelled embeddings, `[E, S, D]`.
        """
        return (variant.fit(support) for variant in variants)

    def __call__(self, support: Support, queries: Tensor) -> Tensor:
        """Fit on `support`, and return the logits `[E, Q, C]` of `queries` `[E, Q, D]`."""
        return self.compute_logits(self.fit(support), queries, support.class_count)

    def compute_logits(self, state: State, queries: Tensor, class_count: int) -> Tensor:
        """Return `score(state, queries)`, after checking that its shape is `[E, Q, class_count]`."""
        logits, expected_shape = self.score(state, queries), [*queries.shape[:2], class_count]
        if (shape := list(getattr(logits, "shape", ()))) != expected_shape:
            raise HandfulError(
                f"The head '{self.name}' must score [episodes, queries, classes] = {expected_shape}, "
                f"got {shape}."
            )
        return logits


class TransductiveHead(Head):
    """A head that also learns from the unlabelled queries of an episode."""

    transductive = True

    def fit(self, support: Support) -> State:
        return {"embeddings": support.embeddings, "labels": support.labels}

    def score(self, state: State, queries: Tensor) -> Tensor:
        embeddings = self.preprocess_embeddings(torch.cat([state["embeddings"], queries], 1))
        support = Support.from_labels(embeddings[:, : len(state["labels"])], state["labels"])
        return self.infer_logits(support, embeddings).mT

    def preprocess_embeddings(self, embeddings: Tensor) -> Tensor:
        """Centre each episode's `embeddings` [E, N, D], and normalise them."""
        return normalize_vectors(embeddings - embeddings.mean(1, keepdim=True))

    @abstractmethod
    def infer_logits(self, support: Support, embeddings: Tensor) -> Tensor:
        """Return the query logits [E, C, Q] from preprocessed `embeddings` [E, S + Q, D], support first."""


def normalize_vectors(vectors: Tensor) -> Tensor:
    return vectors / compute_norm(vectors)


def compute_norm(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).clamp_min(1e-12)


def compute_dot_products(queries: Tensor, prototypes: Tensor) -> Tensor:
    """Map [E, Q, D] and [E, C, D] to [E, Q, C]. For a small C, this order is three times as fast."""
    return (prototypes @ queries.mT).mT


def compute_cosine_similarity(queries: Tensor, prototypes: Tensor) -> Tensor:
    return compute_dot_products(queries, normalize_vectors(prototypes)) / compute_norm(queries)


def compute_squared_distances(queries: Tensor, prototypes: Tensor) -> Tensor:
    return (
        compute_norm(queries).square()
        + compute_norm(prototypes).square().mT
        - 2 * compute_dot_products(queries, prototypes)
    ).clamp_min(0)
