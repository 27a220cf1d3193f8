"""The Hellinger head with a shared covariance, and the head that the name `hellinger` resolves to."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import integrate, stats

from handful import Classifier, Evaluator, HandfulError, evaluate_classifier, load, make_head, open_dataset
from handful.encoders.factory import create_encoder
from handful.heads import hellinger
from handful.heads.base import Support
from handful.heads.gaussians import LearntHellingerHead
from handful.heads.hellinger import HellingerHead, SharedHellingerHead

HEAD = SharedHellingerHead()


def compute_reference_gaussians(embeddings, labels, query):
    """Return the covariance, the class means and the query by their definitions, in NumPy."""
    embeddings = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    means = np.stack([embeddings[labels == label].mean(0) for label in np.unique(labels)])
    residuals, center = embeddings - means[labels], means.mean(0)
    scatter = residuals.T @ residuals + HEAD.between * (means - center).T @ (means - center)
    covariance = scatter + HEAD.shrinkage * np.trace(scatter) / len(labels) * np.eye(len(scatter))
    vectors = np.vstack([means, query / np.linalg.norm(query)]) - center
    vectors /= np.sqrt(np.einsum("nd,de,ne->n", vectors, np.linalg.inv(covariance), vectors))[:, None]
    return covariance, vectors[:-1], vectors[-1]


def compute_logits(embeddings, labels, query):
    support = Support.from_labels(torch.tensor(embeddings)[None], torch.tensor(labels))
    return HEAD(support, torch.tensor(query)[None, None])[0, 0].numpy()


def generate_episode(class_count, shot, embedding_dim, seed):
    generator = np.random.default_rng(seed)
    embeddings = generator.normal(size=(class_count * shot, embedding_dim))
    return embeddings, np.arange(class_count).repeat(shot), generator.normal(size=embedding_dim)


@example(class_count=70, shot=9, embedding_dim=600, seed=0)  # Large enough for the blockwise Gram matrix.
@example(class_count=70, shot=8, embedding_dim=700, seed=0)
@given(st.integers(2, 5), st.integers(1, 6), st.integers(2, 30), st.integers(0, 999))
def test_primal_and_dual_solvers_match_bhattacharyya_distance(class_count, shot, embedding_dim, seed):
    episode = generate_episode(class_count, shot, embedding_dim, seed)
    covariance, means, query = compute_reference_gaussians(*episode)
    expected = [(mean - query) @ np.linalg.solve(covariance, mean - query) / 8 for mean in means]
    np.testing.assert_allclose(-compute_logits(*episode), expected, atol=1e-8)


def test_logit_is_log_of_one_minus_squared_hellinger_distance():
    episode = generate_episode(3, 3, 2, seed=0)
    covariance, means, query = compute_reference_gaussians(*episode)
    axis = np.linspace(-25, 25, 501)
    grid = np.dstack(np.meshgrid(axis, axis))
    roots = [np.sqrt(stats.multivariate_normal(mean, covariance).pdf(grid)) for mean in (means[0], query)]
    squared_distance = integrate.trapezoid(integrate.trapezoid((roots[0] - roots[1]) ** 2, axis), axis) / 2
    assert compute_logits(*episode)[0] == pytest.approx(np.log(1 - squared_distance), abs=1e-6)


@pytest.mark.parametrize("class_count", [2, 5])
def test_class_imbalance_does_not_bias_predictions(class_count):
    torch.manual_seed(0)
    class_means = 0.45 * torch.randn(40, class_count, 64) + 1
    labels = torch.cat([torch.zeros(1), torch.arange(1, class_count).repeat_interleave(500)]).long()
    targets = torch.arange(class_count).repeat(50)
    embeddings, queries = (
        class_means[:, indices] + torch.randn(40, len(indices), 64) for indices in (labels, targets)
    )
    predictions = HEAD(Support.from_labels(embeddings, labels), queries).argmax(2)
    assert 0.85 < (predictions == 0).float().mean() * class_count < 1.35


def test_sampled_residuals_approximate_exact_offsets(monkeypatch):
    torch.manual_seed(0)
    labels = torch.arange(40).repeat_interleave(torch.randint(1, 200, (40,)))
    noise = torch.randn(len(labels), 64) * torch.rand(len(labels), 1) * torch.rand(64)
    support = Support.from_labels((torch.randn(40, 64)[labels] + noise)[None], labels)
    sampled_offsets = HEAD.fit(support)["offsets"]
    monkeypatch.setattr(hellinger, "_RESIDUAL_SAMPLE_COUNT", len(labels))
    exact_offsets = HEAD.fit(support)["offsets"]
    assert not torch.equal(sampled_offsets, exact_offsets)
    torch.testing.assert_close(sampled_offsets, exact_offsets, rtol=0.02, atol=0)


def test_hellinger_resolves_by_variance_and_keeps_settings():
    head = make_head("hellinger", shrinkage=2.0, between=0.5)
    assert head.resolve(has_variance=False) == SharedHellingerHead(shrinkage=2.0, between=0.5)
    assert head.resolve(has_variance=True) == LearntHellingerHead()


def test_learnt_head_rejects_encoder_without_variances():
    with pytest.raises(HandfulError, match=r"'hellinger-learnt' needs an encoder that has learnt variances"):
        make_head("hellinger-learnt").resolve(has_variance=False)


@pytest.mark.parametrize("has_variance", [False, True])
def test_subclass_is_not_replaced(has_variance):
    class CustomHead(HellingerHead):
        pass

    head = CustomHead()
    assert head.resolve(has_variance) is head


@pytest.mark.parametrize(
    ("name", "has_variance", "expected_name"),
    [
        ("hellinger", False, "hellinger-shared"),
        ("hellinger", True, "hellinger-learnt"),
        ("hellinger-shared", True, "hellinger-shared"),
    ],
)
def test_results_and_model_files_name_resolved_head(
    name, has_variance, expected_name, train_directory, tmp_path
):
    torch.manual_seed(0)
    encoder = create_encoder("conv4", 16, [], gaussian=has_variance)[0]
    evaluator = Evaluator(encoder, open_dataset(train_directory, split="all", photo_size=16), 3, 2, 2, 2)
    for result in (evaluator.run(name), evaluate_classifier(evaluator, name)):
        assert result.as_dict()["resolved_head"] == expected_name
        assert result.as_dict()["learnt_variances"] == (expected_name == "hellinger-learnt")
        assert any(line.startswith(f"Head: {expected_name}") for line in result.format_settings())
    Classifier(encoder=encoder, head=name).fit(train_directory).save(tmp_path / "model.safetensors")
    assert load(tmp_path / "model.safetensors").model_.head.name == expected_name
