"""Cross-validation, calibration and the summary, on synthetic embeddings."""

import pytest
import torch
from feature_generation import HEAD, build_support_set, fit_feature_model, sample_features
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from handful.classifier.calibration import _TYPICAL_TUNED_TEMPERATURE, transfer_temperature
from handful.classifier.model_selection import assign_folds
from handful.classifier.scoring import compute_scores, fit_head
from handful.classifier.summary import compute_accuracy_interval, compute_wilson_interval, format_summary

EMBEDDING_DIM = 48


def fit_on_samples(class_means, count_per_class):
    return fit_feature_model(build_support_set(*sample_features(class_means, count_per_class)))


def compute_unknown_fraction(model, features):
    return (model.score_features(features)[1] > 0).float().mean()


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize(("scale", "noise_std"), [(1.0, 0.0), (3.0, 0.0), (0.5, 0.1), (2.0, 0.2)])
def test_transferred_temperature_follows_regression_slope(scale, noise_std):
    source = 0.3 * torch.randn(500, 5)
    target = scale * (source + noise_std * torch.randn_like(source))
    centered = [(scores - scores.mean(1, keepdim=True)).flatten() for scores in (target, source)]
    expected = stats.gmean([8 * stats.linregress(*centered).slope, _TYPICAL_TUNED_TEMPERATURE])
    actual = transfer_temperature(8.0, source, target + torch.randn(500, 1))
    assert actual == pytest.approx(expected, rel=0.01)


@given(st.integers(0, 3), st.integers(2, 12), st.sampled_from([-1.0, 0.0, 1.0]))
def test_transferred_temperature_is_positive_and_finite(row_count, class_count, slope):
    scores = torch.randn(row_count, class_count)
    assert 0 < transfer_temperature(8.0, scores, slope * scores) <= 8.0


def test_views_of_one_image_do_not_leak_across_folds():
    uninformative_set = build_support_set(*sample_features(torch.zeros(5, 256), 20), view_count=3)
    assert fit_feature_model(uninformative_set).summary.accuracy < 0.35


@given(st.lists(st.integers(1, 12), min_size=2, max_size=6))
def test_every_training_split_contains_every_class(class_sizes):
    labels = torch.repeat_interleave(torch.tensor(class_sizes))
    folds = assign_folds(build_support_set(torch.zeros(len(labels), 2), labels))
    assert torch.equal(folds >= 0, torch.tensor(class_sizes)[labels] > 1)
    for fold in range(5):
        assert len(labels[folds != fold].unique()) == len(class_sizes)


@pytest.mark.parametrize(("informative_layer_index", "uses_intermediates"), [(0, False), (1, True)])
def test_intermediate_layers_are_used_only_if_informative(informative_layer_index, uses_intermediates):
    informative_layer, labels = sample_features(0.6 * torch.randn(8, EMBEDDING_DIM), 10)
    layers = [sample_features(torch.zeros(8, 4), 10)[0]]
    layers.insert(informative_layer_index, informative_layer)
    support_set = build_support_set(
        torch.cat(layers, 1), labels, layer_dims=[layer.shape[1] for layer in layers]
    )
    assert (fit_feature_model(support_set).intermediate_weight > 0) == uses_intermediates


@pytest.mark.parametrize("separation", [0.25, 0.45, 0.7])
def test_confidence_and_interval_match_test_accuracy(separation):
    class_means = separation * torch.randn(10, EMBEDDING_DIM)
    model = fit_on_samples(class_means, 20)
    queries, targets = sample_features(class_means, 200)
    confidences, predictions = model.score_features(queries)[0].softmax(1).max(1)
    accuracy = float((predictions == targets).float().mean())
    assert float(confidences.mean()) == pytest.approx(accuracy, abs=0.06)
    lower, upper = model.summary.accuracy_interval
    assert lower - 0.02 < accuracy < upper + 0.02


def test_unknown_flag_separates_known_from_unknown_classes():
    known_means, ood_means = torch.randn(20, EMBEDDING_DIM).split(10)
    model = fit_on_samples(known_means, 8)
    assert compute_unknown_fraction(model, sample_features(known_means, 50)[0]) < 0.12
    assert compute_unknown_fraction(model, sample_features(ood_means, 50)[0]) > 0.8


def test_one_shot_class_beside_large_classes_is_not_flagged_unknown():
    class_means = torch.randn(6, EMBEDDING_DIM)
    features, labels = sample_features(class_means, 30)
    model = fit_feature_model(build_support_set(features[29:], labels[29:]))
    assert compute_unknown_fraction(model, sample_features(class_means[:1], 100)[0]) < 0.15


@pytest.mark.parametrize("small_class_size", [1, 2])
@pytest.mark.parametrize("separation", [0.15, 0.4])
def test_small_class_gets_proportional_prediction_count(small_class_size, separation):
    """The views of one example vary more than their mean does, which must not count as its error."""
    ratios = []
    for _ in range(40):
        class_means = separation * torch.randn(3, EMBEDDING_DIM)
        features, labels = (tensor[20 - small_class_size :] for tensor in sample_features(class_means, 20))
        support_set = build_support_set(features, labels, view_count=3)
        offsets = 0.1 * torch.randn(len(labels), 3, EMBEDDING_DIM)
        support_set.features.add_((offsets - offsets.mean(1, keepdim=True)).flatten(0, 1))
        state = fit_head(support_set, HEAD, intermediate_weight=0)
        predictions = compute_scores(HEAD, state, sample_features(class_means, 50)[0]).class_scores.argmax(1)
        ratios.append(float((predictions == 0).sum()) / 50)
    assert 0.7 < sum(ratios) / len(ratios) < 1.3


def test_uninformative_features_give_low_confidence_and_no_label_issues():
    models = [fit_on_samples(0.02 * torch.randn(3, EMBEDDING_DIM) + 1, 5) for _ in range(10)]
    queries = sample_features(torch.ones(1, EMBEDDING_DIM), 100)[0]
    confidences = torch.stack([model.score_features(queries)[0].softmax(1).amax(1) for model in models])
    assert confidences.mean() < 0.48
    assert not any(model.summary.label_issues for model in models)


def test_overlapping_classes_rarely_give_label_issues():
    summaries = [fit_on_samples(0.4 * torch.randn(10, EMBEDDING_DIM), 5).summary for _ in range(10)]
    assert all(summary.confusions for summary in summaries)
    assert sum(len(summary.label_issues) for summary in summaries) <= 2


def test_mislabelled_example_is_reported():
    features, labels = sample_features(2 * torch.randn(3, EMBEDDING_DIM), 6)
    labels[0] = 2
    support_set = build_support_set(features, labels)
    summary = fit_feature_model(support_set).summary
    assert [(issue.example_index, issue.suggested_label) for issue in summary.label_issues] == [(0, 0)]
    assert summary.confusions == [("0", "2", 1)]
    assert "0.png is labelled 2 but looks like 0" in "\n".join(format_summary(summary, support_set))


@given(st.integers(1, 200), st.floats(0, 1))
def test_accuracy_interval_contains_estimate_and_wilson_interval(sample_count, accuracy):
    lower, upper = compute_accuracy_interval(accuracy, sample_count, 4)
    wilson_lower, wilson_upper = compute_wilson_interval(accuracy, sample_count)
    assert 0 <= lower <= wilson_lower + 1e-9 <= accuracy + 2e-9 <= wilson_upper + 3e-9 <= upper + 4e-9
    assert upper <= 1
    assert upper - lower < 1.4 * (wilson_upper - wilson_lower)


@given(st.integers(1, 200), st.floats(0, 1))
def test_wilson_interval_matches_scipy(sample_count, fraction):
    correct_count = round(fraction * sample_count)
    expected = stats.binomtest(correct_count, sample_count).proportion_ci(method="wilson")
    actual = compute_wilson_interval(correct_count / sample_count, sample_count)
    assert actual == pytest.approx(tuple(expected), abs=1e-4)
