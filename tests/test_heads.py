"""Properties of every head, and comparisons with independent reference implementations."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from image_generation import list_files_and_labels
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestCentroid, kneighbors_graph

from handful import Classifier, HandfulError, load
from handful.heads.base import Support, normalize_vectors
from handful.heads.registry import HEADS, make_head

# The heads of an encoder without learnt variances. test_gaussians.py has `hellinger-learnt`.
HEAD_NAMES = [name for name, head in HEADS.items() if not head.requires_variance and name != "hellinger"]
INDUCTIVE_NAMES = [name for name in HEAD_NAMES if not HEADS[name].transductive]
TRANSDUCTIVE_NAMES = ["bd-cspn", "laplacian", "tim", "pt-map"]
RELEASED_SETTINGS = {
    "hellinger": {"shrinkage": 0.3, "between": 0.1},
    "prototype": {},
    "simpleshot": {},
    "matching": {"scale": 10.0},
    "imprint": {"scale": 10.0},
    "linear": {"steps": 100, "freedom": 100.0},
    "cosine": {"scale": 10.0, "steps": 50, "rate": 1e-3},
    "bd-cspn": {},
    "laplacian": {"neighbours": 2, "agreement": 0.7, "steps": 20},
    "tim": {"scale": 10.0, "steps": 50, "rate": 1e-3, "support_weight": 1.0, "sureness_weight": 0.1},
    "pt-map": {"sharpness": 10.0, "steps": 10, "rate": 0.2, "sinkhorn_steps": 10},
}
for_each_head = pytest.mark.parametrize("name", HEAD_NAMES)


def generate_episodes(
    episode_count=3, class_count=4, shot=3, query_count=5, embedding_dim=24, separation=1.0
):
    generator = torch.Generator().manual_seed(0)
    shape = (episode_count, class_count, embedding_dim)
    class_means = separation * torch.randn(shape, generator=generator, dtype=torch.float64) + 0.5
    labels, targets = (torch.arange(class_count).repeat(count) for count in (shot, query_count))
    embeddings, queries = (
        class_means[:, indices] + torch.randn(episode_count, len(indices), embedding_dim, generator=generator)
        for indices in (labels, targets)
    )
    return Support.from_labels(embeddings, labels), queries, targets


def test_transductive_flag_is_set_on_transductive_heads_only():
    assert [name for name, head in HEADS.items() if head.transductive] == TRANSDUCTIVE_NAMES
    assert len(INDUCTIVE_NAMES) == 7


@pytest.mark.parametrize(("name", "settings"), RELEASED_SETTINGS.items())
def test_released_settings_keep_their_names_and_defaults(name, settings):
    assert make_head(name).get_settings() == settings
    doubled_settings = {key: 2 * value for key, value in settings.items()}
    assert make_head(name, **doubled_settings).get_settings() == doubled_settings


@for_each_head
@given(
    class_count=st.integers(2, 6),
    shot=st.integers(1, 9),
    query_count=st.integers(1, 4),
    scale=st.sampled_from([0.01, 1, 100]),
)
def test_separable_classes_are_classified_correctly(name, class_count, shot, query_count, scale):
    support, queries, targets = generate_episodes(2, class_count, shot, query_count, separation=8)
    scaled_support = Support.from_labels(scale * support.embeddings.float(), support.labels)
    logits = make_head(name)(scaled_support, scale * queries.float())
    assert logits.shape == (2, class_count * query_count, class_count)
    assert (logits.argmax(2) == targets).all()


@for_each_head
def test_logits_are_independent_of_other_episodes(name):
    head, (support, queries, _) = make_head(name), generate_episodes()
    torch.testing.assert_close(
        head(support.replace_embeddings(support.embeddings[1:2]), queries[1:2]), head(support, queries)[1:2]
    )


@for_each_head
def test_logits_are_permutation_equivariant(name):
    head, (support, queries, _) = make_head(name), generate_episodes()
    permuted_support = Support.from_labels(support.embeddings.roll(5, 1), 3 - support.labels.roll(5))
    torch.testing.assert_close(
        head(permuted_support, queries.roll(7, 1)), head(support, queries).roll(7, 1).flip(2)
    )


@pytest.mark.parametrize("name", INDUCTIVE_NAMES)
def test_inductive_logits_are_independent_of_other_queries(name):
    head, (support, queries, _) = make_head(name), generate_episodes()
    torch.testing.assert_close(head(support, queries[:, 2:3]), head(support, queries)[:, 2:3])


@pytest.mark.parametrize("name", INDUCTIVE_NAMES)
def test_duplicated_rows_with_half_weight_equal_original_rows(name):
    head, (support, queries, _) = make_head(name), generate_episodes()
    duplicated_support = Support(
        support.embeddings.repeat(1, 2, 1), support.labels.repeat(2), 4, support.weights.repeat(2) / 2
    )
    torch.testing.assert_close(head(duplicated_support, queries), head(support, queries))


@for_each_head
def test_query_gradients_match_finite_differences(name):
    head, (support, queries, _) = make_head(name), generate_episodes(1, 3, 2, 2, 6)
    assert torch.autograd.gradcheck(
        lambda inputs: head(support, inputs), queries.requires_grad_(), fast_mode=True, atol=1e-4
    )


@for_each_head
@pytest.mark.parametrize("value", [0.0, 1.0])
def test_identical_embeddings_give_finite_scores(name, value):
    embeddings = torch.full((1, 4, 8), value)
    support = Support.from_labels(embeddings, torch.tensor([0, 0, 1, 1]))
    assert make_head(name)(support, embeddings).isfinite().all()


@pytest.mark.parametrize("name", ["hellinger", *INDUCTIVE_NAMES])
def test_classifier_fits_saves_and_loads_inductive_head(
    name, encoder_config, train_directory, test_directory, tmp_path
):
    model = Classifier(head=name, **encoder_config).fit(train_directory)
    model.save(tmp_path / "model.safetensors")
    assert np.array_equal(
        load(tmp_path / "model.safetensors").predict_proba(test_directory),
        model.predict_proba(test_directory),
    )
    assert model.score(*list_files_and_labels(test_directory)) == 1
    assert model.predict_proba(test_directory).max(1).mean() > 0.8
    resolved_name = "hellinger-shared" if name == "hellinger" else name
    assert load(tmp_path / "model.safetensors").remove("red").head == resolved_name


@pytest.mark.parametrize("name", TRANSDUCTIVE_NAMES)
def test_classifier_rejects_transductive_head(name, encoder_config, train_directory):
    with pytest.raises(HandfulError, match="transductive"):
        Classifier(head=name, **encoder_config).fit(train_directory)


def test_prototype_matches_nearest_centroid():
    support, queries, _ = generate_episodes(1, query_count=40, separation=0.3)
    expected = NearestCentroid().fit(support.embeddings[0], support.labels).predict(queries[0])
    assert make_head("prototype")(support, queries)[0].argmax(1).tolist() == expected.tolist()


@pytest.mark.parametrize("name", ["imprint", "simpleshot"])
def test_cosine_heads_match_their_definitions(name):
    support, queries, _ = generate_episodes(1)
    center = support.embeddings[0].mean(0) * (name == "simpleshot")
    means = torch.stack(
        [F.normalize(support.embeddings[0, support.labels == label] - center).mean(0) for label in range(4)]
    )
    expected = F.cosine_similarity((queries[0] - center)[:, None], means, dim=2) * (
        10 if name == "imprint" else 1
    )
    torch.testing.assert_close(make_head(name)(support, queries)[0], expected)


def test_matching_sums_attention_by_class():
    support, queries, _ = generate_episodes(1)
    attention = (10 * F.cosine_similarity(queries[0, :, None], support.embeddings[0], dim=2)).softmax(1)
    torch.testing.assert_close(make_head("matching")(support, queries)[0].exp(), attention @ support.one_hot)


@pytest.mark.parametrize("shot", [3, 12])
def test_linear_converges_to_scikit_learn_logistic_regression(shot):
    support, queries, _ = generate_episodes(1, shot=shot, separation=0.4)
    embeddings = normalize_vectors(torch.cat([support.embeddings[0], queries[0]]))
    embeddings, support_size = embeddings - embeddings[: 4 * shot].mean(0), 4 * shot
    embeddings = F.pad(
        embeddings, (0, 1), value=float(embeddings[:support_size].square().sum(1).mean().sqrt()) / 4
    )
    reference = LogisticRegression(C=100, fit_intercept=False, tol=1e-10, max_iter=5000)
    expected = reference.fit(embeddings[:support_size], support.labels).predict_proba(
        embeddings[support_size:]
    )
    np.testing.assert_allclose(
        make_head("linear", steps=1500)(support, queries)[0].softmax(1), expected, atol=2e-3
    )
    np.testing.assert_allclose(make_head("linear")(support, queries)[0].softmax(1), expected, atol=0.03)


@pytest.mark.parametrize("name", ["cosine", "tim"])
def test_closed_form_steps_match_autograd_and_adam(name):
    head, (support, queries, _) = make_head(name), generate_episodes(1, separation=0.4)
    embeddings = torch.cat([support.embeddings, queries], 1)
    embeddings = (
        head.preprocess_embeddings(embeddings)[0] if name == "tim" else normalize_vectors(embeddings)[0]
    )
    weights = support.replace_embeddings(embeddings[None, :12]).means[0].clone().requires_grad_()
    optimizer = torch.optim.Adam([weights], head.rate)
    for _ in range(head.steps):
        logits = head.scale * embeddings @ F.normalize(weights).T
        loss = F.cross_entropy(logits[:12], support.labels)
        if name == "tim":
            probabilities = logits[12:].softmax(1)
            conditional_entropy, marginal_entropy = (
                torch.special.entr(probabilities).sum(1).mean(),
                torch.special.entr(probabilities.mean(0)).sum(),
            )
            loss = head.support_weight * loss + head.sureness_weight * conditional_entropy - marginal_entropy
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    expected = head.scale * embeddings[12:] @ F.normalize(weights).T
    torch.testing.assert_close(head(support, queries)[0], expected.detach(), atol=1e-3, rtol=0)


def rectify_prototypes_in_loop(embeddings, labels, queries):
    means = torch.stack([embeddings[labels == label].mean(0) for label in range(4)])
    sums, total_weights = torch.zeros_like(means), torch.zeros(4, 1, dtype=means.dtype)
    for index, embedding in enumerate([*embeddings, *(queries + embeddings.mean(0) - queries.mean(0))]):
        similarities = F.cosine_similarity(embedding, means)
        label = labels[index] if index < len(embeddings) else similarities.argmax()
        sums[label] += similarities[label].exp() * embedding
        total_weights[label] += similarities[label].exp()
    return sums / total_weights


def test_rectified_heads_match_their_definitions():
    support, queries, _ = generate_episodes(1, separation=0.4)
    head = make_head("laplacian")
    support_embeddings, query_embeddings = head.preprocess_embeddings(
        torch.cat([support.embeddings, queries], 1)
    )[0].split([12, 20])
    means = rectify_prototypes_in_loop(support_embeddings, support.labels, query_embeddings)
    torch.testing.assert_close(
        make_head("bd-cspn")(support, queries)[0], query_embeddings @ F.normalize(means).T
    )
    adjacency = torch.tensor(kneighbors_graph(query_embeddings, head.neighbours).toarray())
    logits = unary_logits = -torch.cdist(query_embeddings, means).square()
    for _ in range(head.steps):
        logits = unary_logits + head.agreement * adjacency @ logits.softmax(1)
    torch.testing.assert_close(head(support, queries)[0], logits)


def test_pt_map_assigns_equal_mass_to_each_class():
    support, queries, _ = generate_episodes(separation=0.3)
    plan = make_head("pt-map", sinkhorn_steps=300)(support, queries).softmax(2)
    torch.testing.assert_close(plan.sum(1), torch.full((3, 4), 5.0, dtype=plan.dtype), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", TRANSDUCTIVE_NAMES)
def test_transductive_head_outperforms_simpleshot_at_one_shot(name):
    support, queries, targets = generate_episodes(60, shot=1, query_count=15, separation=0.7)
    accuracy, inductive_accuracy = (
        (make_head(head)(support, queries).argmax(2) == targets).float().mean()
        for head in (name, "simpleshot")
    )
    assert accuracy > inductive_accuracy + 0.02
