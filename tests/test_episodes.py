"""Episode sampling, batched scoring and confidence intervals."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from handful import HandfulError
from handful.evaluation.episodes import sample_episodes, score_episodes
from handful.evaluation.metrics import compute_accuracies, compute_mean_and_interval
from handful.heads.base import Support
from handful.heads.registry import make_head


def sample_from_class_sizes(class_sizes, way, shot, query_count, episode_count, seed=0):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    classes = [f"c{index}" for index in range(len(class_sizes))]
    return labels, sample_episodes(labels, classes, way, shot, query_count, episode_count, seed)


@given(
    st.lists(st.integers(8, 30), min_size=5, max_size=9),
    st.integers(2, 5),
    st.integers(1, 4),
    st.integers(1, 4),
)
def test_episodes_have_distinct_images_and_consistent_labels(class_sizes, way, shot, query_count):
    labels, episodes = sample_from_class_sizes(class_sizes, way, shot, query_count, 20)
    for support, queries in zip(episodes.support, episodes.queries, strict=True):
        assert len({*support.tolist(), *queries.tolist()}) == way * (shot + query_count)
        classes = labels[support[::shot]]
        assert len(set(classes)) == way
        assert np.array_equal(labels[support], classes[episodes.support_labels])
        assert np.array_equal(labels[queries], classes[episodes.query_labels])


def test_episodes_depend_on_seed_but_not_on_episode_count():
    short_run, long_run, reseeded_run = (
        sample_from_class_sizes([20] * 8, 5, 2, 3, *arguments)[1] for arguments in ((10, 0), (50, 0), (10, 1))
    )
    assert torch.equal(short_run.queries, long_run.queries[:10])
    assert not torch.equal(short_run.queries, reseeded_run.queries)


def test_every_ordering_is_equally_likely():
    episodes = sample_from_class_sizes([4] * 3, 2, 1, 2, 30_000)[1]
    first_class_indices = torch.cat([episodes.support[:, :1], episodes.queries[:, :2]], 1)
    counts = first_class_indices.unique(dim=0, return_counts=True)[1]
    assert len(counts) == 3 * 4 * 3 * 2
    assert stats.chisquare(counts.numpy()).pvalue > 0.001


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ((2, 5, 15, 1), r"c1 \(7\)"),
        ((4, 1, 1, 1), "has 3"),
        ((1, 1, 1, 1), "`way` must be at least 2, got 1"),
        ((2, 1, 1, 10**9), "limit"),
    ],
)
def test_invalid_episode_settings_are_rejected(settings, message):
    with pytest.raises(HandfulError, match=message):
        sample_from_class_sizes([30, 7, 30], *settings)


@pytest.mark.parametrize("batch_size", [None, 1, 7])
def test_batched_scores_equal_per_episode_scores(batch_size):
    torch.manual_seed(0)
    labels, episodes = sample_from_class_sizes([20] * 8, 5, 2, 3, 30)
    embeddings = 0.5 * torch.randn(8, 16)[labels] + torch.randn(160, 16)
    head, expected = make_head("hellinger"), []
    for support, queries in zip(episodes.support, episodes.queries, strict=True):
        logits = head(
            Support.from_labels(embeddings[support][None], episodes.support_labels), embeddings[queries][None]
        )
        expected.append(logits[0].argmax(1) == episodes.query_labels)
    assert torch.equal(
        score_episodes(head, episodes, embeddings, embeddings, batch_size), torch.stack(expected)
    )


def test_confidence_interval_is_computed_over_episodes():
    is_correct = torch.rand(600, 75, generator=torch.Generator().manual_seed(0)) < 0.7
    accuracies = 100 * is_correct.numpy().mean(1)
    low, high = stats.norm.interval(0.95, accuracies.mean(), stats.sem(accuracies))
    assert compute_mean_and_interval(compute_accuracies(is_correct)) == pytest.approx(
        (accuracies.mean(), (high - low) / 2), rel=1e-3
    )
    assert compute_mean_and_interval([50.0])[1] is None
