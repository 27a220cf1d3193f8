"""`evaluate --classifier`: the whole of `fit`, with its views and model selection, on each episode."""

from collections.abc import Callable
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from handful._utils.progress import show_progress, track_progress
from handful._utils.torch_state import use_ieee_float32, use_torch_defaults
from handful.classifier.features import compute_features
from handful.classifier.fitting import make_inductive_head
from handful.classifier.model import Model, build_model
from handful.classifier.model_selection import select_head
from handful.classifier.support_set import (
    count_views,
    create_empty_support_set,
    decode_examples,
    encode_examples,
)
from handful.data.labels import LabelledImages
from handful.errors import HandfulError
from handful.evaluation.conditions import Perturbation
from handful.evaluation.embeddings import encode_dataset
from handful.evaluation.evaluator import Evaluator
from handful.evaluation.metrics import Result, build_result
from handful.evaluation.robustness import copy_for_attack, get_attack_batch_size
from handful.heads.base import Head
from handful.heads.registry import make_head


@use_torch_defaults()
@use_ieee_float32()
def evaluate_classifier(
    evaluator: Evaluator, head: str | Head, perturbation: Perturbation | None = None
) -> Result:
    """Fit a whole classifier on the support of each of the evaluator's episodes, and score it on the queries.

    Args:
        evaluator: The encoder and the episodes.
        head: An inductive head, or the name of one.
        perturbation: What is done to the queries. Attacks are white-box, through the whole classifier.

    Example:
        ```python
        print(handful.evaluate_classifier(evaluator, "hellinger").accuracy)
        ```
    """
    if evaluator.transfer_from:
        raise HandfulError("`transfer_from` cannot be combined with the evaluation of a whole classifier.")
    resolved_head = make_inductive_head(head).resolve(bool(evaluator.encoder.spec.gaussian_dim))
    episodes = evaluator.episodes
    active = perturbation if perturbation and perturbation.strength else None
    clean = corrupted = encode_dataset(
        evaluator.engine, evaluator.dataset, evaluator.image_indices, function=compute_features
    ).cpu()
    if active and not active.is_attack:
        corrupted = evaluator.encode_corrupted(clean, active, compute_features)
    fit_episode = _build_episode_fitter(evaluator, resolved_head)

    outcomes, clean_outcomes, displacements = [], [], []
    for index, rows in enumerate(track_progress(episodes.queries, "Episodes", len(episodes))):
        model = fit_episode(episodes.support[index])
        perturbed = (
            _attack_queries(evaluator, model, index, active)
            if active and active.is_attack
            else corrupted[rows]
        )
        outcomes.append(model.score_features(perturbed)[0].argmax(1) == episodes.query_labels)
        clean_outcomes.append(model.score_features(clean[rows])[0].argmax(1) == episodes.query_labels)
        displacements.append(
            float((perturbed - clean[rows])[:, : model.support_set.layer_dims[0]].norm(dim=1).mean())
        )
    settings = evaluator.describe_run(make_head(head), perturbation) | {"classifier": True}
    return build_result(torch.stack(outcomes), torch.stack(clean_outcomes), fmean(displacements), settings)


def _build_episode_fitter(evaluator: Evaluator, head: Head) -> Callable[[Tensor], Model]:
    """Encode each support image once, and return the function from an episode's support to its model."""
    support_rows, dataset, encoder = evaluator.episodes.support.unique(), evaluator.dataset, evaluator.encoder
    images = [dataset.records["pixels"][row] for row in dataset.rows[evaluator.image_indices[support_rows]]]
    # A class for each image gives every one all of its views.
    decoded = decode_examples(LabelledImages(images, list(range(len(images)))), encoder.spec.size)
    pool = encode_examples(evaluator.engine, decoded, create_empty_support_set(encoder))
    view_features, labels = (
        pool.features.unflatten(0, (len(images), -1)),
        evaluator.episodes.support_labels.tolist(),
    )

    def fit_episode(rows: Tensor) -> Model:
        indices = torch.searchsorted(support_rows, rows.contiguous()).tolist()
        examples = [
            replace(pool.examples[index], label=label) for index, label in zip(indices, labels, strict=True)
        ]
        features = [
            view_features[index, :count] for index, count in zip(indices, count_views(examples), strict=True)
        ]
        support_set = pool.replace_examples(examples, features, pool.signatures[indices])
        with show_progress(False):
            return build_model(encoder, support_set, select_head(support_set, head))

    return fit_episode


def _attack_queries(evaluator: Evaluator, model: Model, episode_index: int, attack: Perturbation) -> Tensor:
    """Return the features of one episode's attacked queries."""
    model = copy_for_attack(model.strip_examples())
    batch_size = get_attack_batch_size(model.encoder)
    images = evaluator.attack_queries(model, episode_index, attack, batch_size)
    return torch.cat([compute_features(model.encoder, batch).cpu() for batch in images.split(batch_size)])
