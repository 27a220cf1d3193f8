"""Diagonal Gaussians and the `hellinger-learnt` head."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from handful.heads import gaussians
from handful.heads.base import Support
from handful.heads.gaussians import (
    Gaussians,
    LearntHellingerHead,
    compute_bhattacharyya,
    compute_class_gaussians,
    compute_kl_divergence,
    compute_log_density,
    compute_squared_wasserstein,
)

AXIS = np.linspace(-30, 30, 20_001)
moment_lists = st.lists(st.tuples(st.floats(-2, 2), st.floats(0.2, 4)), min_size=3, max_size=3)


@given(moment_lists, moment_lists)
def test_closed_forms_match_numerical_integration(first_moments, second_moments):
    first, second = (
        Gaussians(*torch.tensor(moments, dtype=torch.float64).T)
        for moments in (first_moments, second_moments)
    )
    quantiles = (np.arange(20_000) + 0.5) / 20_000
    coefficient, divergence, transport_cost, log_density = 1, 0, 0, 0
    for moment_pair in zip(first_moments, second_moments, strict=True):
        p, q = (stats.norm(mean, variance**0.5) for mean, variance in moment_pair)
        coefficient *= integrate.trapezoid(np.sqrt(p.pdf(AXIS) * q.pdf(AXIS)), AXIS)
        divergence += integrate.trapezoid(p.pdf(AXIS) * (p.logpdf(AXIS) - q.logpdf(AXIS)), AXIS)
        transport_cost += ((p.ppf(quantiles) - q.ppf(quantiles)) ** 2).mean()
        log_density += q.logpdf(p.mean())
    assert float(compute_bhattacharyya(first, second)) == pytest.approx(-np.log(coefficient), abs=1e-6)
    assert float(compute_kl_divergence(first, second)) == pytest.approx(divergence, abs=1e-6)
    assert float(compute_squared_wasserstein(first, second)) == pytest.approx(transport_cost, abs=1e-3)
    assert float(compute_log_density(first.mean, second)) == pytest.approx(log_density)


@pytest.mark.parametrize(
    "compute_distance",
    [
        compute_bhattacharyya,
        compute_kl_divergence,
        compute_squared_wasserstein,
        lambda p, q: compute_log_density(p.mean, q),
    ],
)
def test_gradients_match_finite_differences(compute_distance):
    def compute_distances(embeddings, queries):
        class_gaussians = compute_class_gaussians(Support.from_labels(embeddings, torch.tensor([0, 0, 1])))
        return compute_distance(Gaussians.unpack(queries), class_gaussians)

    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((1, 3, 6), (4, 1, 6))]
    assert torch.autograd.gradcheck(compute_distances, inputs)


def test_class_gaussian_has_moments_of_example_mixture():
    torch.manual_seed(0)
    examples = torch.randn(1, 3, 8)
    samples = Gaussians.unpack(examples[0].repeat(100_000, 1)).sample()
    mean, variance = compute_class_gaussians(Support.from_labels(examples, torch.zeros(3, dtype=torch.long)))
    torch.testing.assert_close(mean[0, 0], samples.mean(0), atol=0.02, rtol=0)
    torch.testing.assert_close(variance[0, 0], samples.var(0), atol=0, rtol=0.02)


def test_logits_differ_where_hellinger_distance_rounds_to_one():
    embeddings = torch.cat([torch.tensor([[3.0], [4.0]]).expand(2, 640), torch.zeros(2, 640)], 1)
    logits = LearntHellingerHead()(
        Support.from_labels(embeddings[None], torch.arange(2)), torch.zeros(1, 1, 1280)
    )
    assert logits.exp().max() == 0
    assert logits[0, 0].tolist() == pytest.approx([-640 * 9 / 8, -640 * 16 / 8])


def test_chunked_logits_equal_unchunked_logits(monkeypatch):
    torch.manual_seed(0)
    support, queries = (
        Support.from_labels(torch.randn(2, 6, 8), torch.arange(3).repeat(2)),
        torch.randn(2, 5, 8),
    )
    expected = LearntHellingerHead()(support, queries)
    monkeypatch.setattr(gaussians, "_MAX_CHUNK_VALUE_COUNT", 48)  # Two queries a chunk.
    torch.testing.assert_close(LearntHellingerHead()(support, queries), expected)
