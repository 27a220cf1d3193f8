"""The default head: Gaussians with one shrunk covariance, compared by Hellinger distance."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from handful.heads.base import Head, State, Support, compute_dot_products, compute_norm, normalize_vectors
from handful.heads.gaussians import LearntHellingerHead

_EPSILON = 1e-12
_GRAM_BLOCK_SIZE = 256
_RESIDUAL_SAMPLE_COUNT = 1024
_OFFSET_FRACTION = 0.9  # The full correction favours small classes on the hardest tasks.


@dataclass(frozen=True)
class SharedHellingerHead(Head):
    """Scores are -B, where B = -log(1 - H^2) is the Bhattacharyya distance.

    Two Gaussians with the covariance S have B = (a - b)' S^-1 (a - b) / 8. The query and the class means are
    centred and normalised under S^-1 first, so B = (1 - cosine) / 4 in the whitened space.
    """

    name = "hellinger-shared"
    # The ridge that is added to the scatter matrix, relative to its trace per example.
    shrinkage: float = 0.3
    # The weight of the between-class scatter. At one shot there is no within-class scatter.
    between: float = 0.1

    def get_variants(self) -> list[Self]:
        return [replace(self, shrinkage=shrinkage) for shrinkage in (0.08, 0.3, 1.0)]

    def fit(self, support: Support) -> State:
        return next(self.fit_variants([self], support))

    def fit_variants(self, variants: Sequence[Self], support: Support) -> Iterator[State]:
        support = support.normalize_embeddings()
        center = support.means.mean(1, keepdim=True)
        means = support.means - center
        rows = torch.cat([support.embeddings, self.between**0.5 * means], 1)
        residuals = rows[:, : len(support.labels)]
        residuals.sub_(support.means.index_select(1, support.labels)).mul_(support.weights[:, None].sqrt())
        gram = _compute_gram_matrix(rows if rows.shape[1] < rows.shape[2] else rows.mT)
        mean_square = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] / support.weights.sum()
        for variant in variants:
            ridge = (variant.shrinkage * mean_square).clamp_min(_EPSILON)
            whitener = _compute_whitener(rows, gram, ridge)
            directions = _multiply_by_precision(whitener, means)
            squared_norms = (directions * means).sum(2).clamp_min(_EPSILON)
            offsets = torch.zeros_like(squared_norms)
            if support.counts.max() > 1.01 * support.counts.min():
                excess_error = _estimate_excess_error(support, residuals, whitener, ridge)
                offsets = _OFFSET_FRACTION * excess_error / support.class_count
                debiased_norms = squared_norms - (1 - 2 / support.class_count) * excess_error
                squared_norms = debiased_norms.clamp(squared_norms / 2, squared_norms * 2)
            yield {
                "centre": center,
                "whitener": whitener,
                "directions": directions * squared_norms.rsqrt()[..., None],
                "offsets": (offsets * squared_norms.rsqrt())[:, None],
            }

    def score(self, state: State, queries: Tensor) -> Tensor:
        centered = normalize_vectors(queries) - state["centre"]
        projections = compute_dot_products(centered, state["directions"]) + state["offsets"]
        squared_norms = _compute_squared_mahalanobis(state["whitener"], centered).clamp_min(_EPSILON)
        return (projections * squared_norms.rsqrt() - 1) / 4


@dataclass(frozen=True)
class HellingerHead(SharedHellingerHead):
    """The default: `hellinger-learnt` on an encoder that has learnt variances, else `hellinger-shared`."""

    name = "hellinger"

    def resolve(self, has_variance: bool) -> Head:
        if type(self) is not HellingerHead:  # Replacing a user's subclass would discard its methods.
            return super().resolve(has_variance)
        return LearntHellingerHead() if has_variance else SharedHellingerHead(**self.get_settings())


def _compute_gram_matrix(rows: Tensor) -> Tensor:
    """Return `rows @ rows.mT`. Of a large matrix, only the lower triangle is computed."""
    row_count = rows.shape[1]
    if row_count <= 2 * _GRAM_BLOCK_SIZE:
        return rows @ rows.mT
    lower = rows.new_zeros(len(rows), row_count, row_count)
    for start in range(0, row_count, _GRAM_BLOCK_SIZE):
        stop = start + _GRAM_BLOCK_SIZE
        lower[:, start:, start:stop] = rows[:, start:] @ rows[:, start:stop].mT
    return lower.tril() + lower.tril(-1).mT


def _compute_whitener(rows: Tensor, gram: Tensor, ridge: Tensor) -> Tensor:
    """Return a factor W of the precision P = (I + R'R / ridge)^-1, from the smaller Gram matrix of `rows` R.

    P = W'W if W is square. Otherwise P = I - W'W, by the Woodbury identity.
    """
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    factor = torch.linalg.cholesky(torch.addcdiv(identity, gram, ridge))
    inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
    return (inverse * ridge.rsqrt()) @ rows if rows.shape[1] < rows.shape[2] else inverse


def _multiply_by_precision(whitener: Tensor, vectors: Tensor) -> Tensor:
    product = vectors @ whitener.mT @ whitener
    return vectors - product if whitener.shape[1] < whitener.shape[2] else product


def _compute_squared_mahalanobis(whitener: Tensor, vectors: Tensor) -> Tensor:
    projected = compute_norm(vectors @ whitener.mT).square()
    return compute_norm(vectors).square() - projected if whitener.shape[1] < whitener.shape[2] else projected


def _estimate_excess_error(support: Support, residuals: Tensor, whitener: Tensor, ridge: Tensor) -> Tensor:
    """Return the squared standard error of each class mean minus the average one, [E, C].

    The mean of few examples is further from its queries, which biases predictions toward larger classes.
    """
    if (groups := support.group_indices) is not None:  # The rows of a group have one error, their mean's.
        sums = residuals.new_zeros(len(residuals), int(groups.max()) + 1, residuals.shape[2])
        residuals = sums.index_add_(1, groups, residuals * support.weights[:, None].sqrt())
    residual_count = residuals.shape[1]
    if (stride := residual_count // _RESIDUAL_SAMPLE_COUNT) > 1:  # A sample that is stratified by norm.
        indices = compute_norm(residuals).argsort(1)[:, stride // 2 :: stride]
        residuals = residuals.gather(1, indices.expand(-1, -1, residuals.shape[2]))
    squared_norms = _compute_squared_mahalanobis(whitener, residuals)
    # An example's leverage gives its squared residual under the leave-one-out covariance.
    leverage = (squared_norms / ridge).clamp(0, 0.95)
    leave_one_out_error = residual_count * (squared_norms / (1 - leverage)).mean(1)
    errors = leave_one_out_error / (support.counts - 1).sum().clamp_min(1) / support.counts
    return errors - errors.mean(1, keepdim=True)
