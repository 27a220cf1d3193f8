"""Diagonal Gaussians, the distances between them, and the head for encoders that learn a variance."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from handful.heads.base import Head, State, Support

_MAX_CHUNK_VALUE_COUNT = 2**24


class Gaussians(NamedTuple):
    mean: Tensor
    variance: Tensor

    @classmethod
    def unpack(cls, embeddings: Tensor) -> Self:
        """Split `embeddings` [..., 2 * D] into means and log-variances."""
        mean, log_variance = embeddings.chunk(2, -1)
        return cls(mean, log_variance.exp())

    def unsqueeze(self, dim: int) -> Self:
        return type(self)(self.mean.unsqueeze(dim), self.variance.unsqueeze(dim))

    def sample(self) -> Tensor:
        return self.mean + self.variance.sqrt() * torch.randn_like(self.mean)


def compute_class_gaussians(support: Support) -> Gaussians:
    """Return the moments [E, C, D] of each class's mixture of Gaussians, by the law of total variance."""
    examples = Gaussians.unpack(support.embeddings)
    mean = support.replace_embeddings(examples.mean).means
    second_moments = examples.variance + (examples.mean - mean[:, support.labels]).square()
    return Gaussians(mean, support.replace_embeddings(second_moments).means)


def compute_bhattacharyya(first: Gaussians, second: Gaussians) -> Tensor:
    """Return B = -log(1 - H^2) for the Hellinger distance H, summed over the last dimension."""
    variance = (first.variance + second.variance) / 2
    joint_term = ((first.mean - second.mean).square() / (8 * variance) + variance.log() / 2).sum(-1)
    return joint_term - (first.variance.log().sum(-1) + second.variance.log().sum(-1)) / 4


def compute_kl_divergence(first: Gaussians, second: Gaussians) -> Tensor:
    """Return KL(first || second)."""
    ratio = first.variance / second.variance
    return (ratio - 1 - ratio.log() + (first.mean - second.mean).square() / second.variance).sum(-1) / 2


def compute_squared_wasserstein(first: Gaussians, second: Gaussians) -> Tensor:
    """Return the squared Wasserstein-2 distance."""
    return (
        (first.mean - second.mean).square() + (first.variance.sqrt() - second.variance.sqrt()).square()
    ).sum(-1)


def compute_log_density(points: Tensor, gaussians: Gaussians) -> Tensor:
    squared_z_scores = (points - gaussians.mean).square() / gaussians.variance
    return -(squared_z_scores + (2 * math.pi * gaussians.variance).log()).sum(-1) / 2


@dataclass(frozen=True)
class LearntHellingerHead(Head):
    """The negative Bhattacharyya distance from the query's Gaussian to each class's."""

    name = "hellinger-learnt"
    requires_variance = True

    def fit(self, support: Support) -> State:
        mean, variance = compute_class_gaussians(support)
        return {"mean": mean, "variance": variance}

    def score(self, state: State, queries: Tensor) -> Tensor:
        class_gaussians = Gaussians(state["mean"], state["variance"]).unsqueeze(1)
        chunks = queries.split(max(1, _MAX_CHUNK_VALUE_COUNT // class_gaussians.mean.numel()), 1)
        return -torch.cat(
            [
                compute_bhattacharyya(Gaussians.unpack(chunk).unsqueeze(2), class_gaussians)
                for chunk in chunks
            ],
            1,
        )
