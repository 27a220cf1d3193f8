"""A head fitted to a support set, as a dictionary of tensors, and the class scores that it gives.

The dictionary holds the head's own state under HEAD_PREFIX, and:

- `feature_scales` [D], which weight the intermediate layers;
- `class_means` [C, embedding_dim], of norm 1;
- `score_offset` and `score_scale`, with which the examples score 0 on an average class and 1 on their own.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from handful.classifier.support_set import SupportSet
from handful.errors import HandfulError
from handful.heads.base import Head, State, Support, normalize_vectors

HEAD_PREFIX = "head_"
SCORE_WEIGHT = 1.0
_MAX_PROBE_COUNT = 512


class Scores(NamedTuple):
    class_scores: Tensor  # [N, C]
    cosine_similarity: Tensor  # [N, C], of the embedding to each class mean.

    def compute_in_distribution_scores(self, score_weights: Tensor | float = SCORE_WEIGHT) -> Tensor:
        return self.cosine_similarity + score_weights * self.class_scores


def compute_scores(head: Head, state: Mapping[str, Tensor], features: Tensor) -> Scores:
    head_state = {
        name.removeprefix(HEAD_PREFIX): state[name] for name in state if name.startswith(HEAD_PREFIX)
    }
    raw_scores = head.score(head_state, _select_head_input(head, features, state["feature_scales"]))[0]
    class_means = state["class_means"]
    return Scores(
        (raw_scores - state["score_offset"]) / state["score_scale"],
        features[:, : class_means.shape[1]] @ class_means.T,
    )


def fit_head(
    support_set: SupportSet, head: Head, intermediate_weight: float, exclude_mask: Tensor | None = None
) -> State:
    return next(fit_head_variants(support_set, [head], intermediate_weight, exclude_mask))


def fit_head_variants(
    support_set: SupportSet,
    variants: Sequence[Head],
    intermediate_weight: float,
    exclude_mask: Tensor | None = None,
) -> Iterator[State]:
    """Fit variants of one head, without any view of the examples that `exclude_mask` marks.

    `intermediate_weight` is the variance of all intermediate layers, as a multiple of the embedding's.
    """
    keep_mask = (
        torch.ones(len(support_set.examples), dtype=torch.bool) if exclude_mask is None else ~exclude_mask
    )
    rows, targets = keep_mask[support_set.example_indices].nonzero()[:, 0], support_set.targets[keep_mask]
    clean_features = support_set.clean_features.index_select(0, keep_mask.nonzero()[:, 0])
    features, example_indices = support_set.features.index_select(0, rows), support_set.example_indices[rows]
    object_weights = support_set.object_weights[keep_mask]
    scales = _compute_feature_scales(
        clean_features, object_weights, support_set.layer_dims, intermediate_weight
    )
    support = Support(
        features[None, :, : support_set.layer_dims[0]],
        support_set.targets[example_indices],
        len(support_set.classes),
        support_set.view_weights[rows] * support_set.object_weights[example_indices],
        support_set.objects[example_indices].unique(return_inverse=True)[1],
    )
    shared_state = {"feature_scales": scales, "class_means": normalize_vectors(support.means[0])}
    stride = math.ceil(len(clean_features) / _MAX_PROBE_COUNT)
    probes = _select_head_input(variants[0], clean_features[::stride], scales)
    probe_weights = object_weights[::stride] / object_weights[::stride].sum()
    support = support.replace_embeddings(_select_head_input(variants[0], features, scales))
    del clean_features, features

    for head, head_state in zip(variants, variants[0].fit_variants(variants, support), strict=True):
        if not (isinstance(head_state, dict) and all(map(torch.is_tensor, head_state.values()))):
            raise HandfulError(f"The `fit` of the head '{head.name}' must return a dictionary of tensors.")
        probe_scores = head.compute_logits(head_state, probes, support.class_count)[0]
        offset = probe_weights @ probe_scores.mean(1)
        scale = probe_weights @ probe_scores.gather(1, targets[::stride, None])[:, 0] - offset
        state = shared_state | {
            "score_offset": offset,
            "score_scale": scale if scale > 1e-9 else torch.ones(()),
        }
        state |= {HEAD_PREFIX + name: tensor for name, tensor in head_state.items()}
        # In the layout that a file gives them, since another would round differently.
        yield {
            name: tensor.detach().clone(memory_format=torch.contiguous_format)
            for name, tensor in state.items()
        }


def _select_head_input(head: Head, features: Tensor, scales: Tensor) -> Tensor:
    if head.requires_variance:
        return features[None, :, len(scales) :]
    return (features[:, : len(scales)] * scales)[None]


def _compute_feature_scales(
    features: Tensor, weights: Tensor, layer_dims: list[int], intermediate_weight: float
) -> Tensor:
    """Return a factor for each feature in use, which gives every intermediate layer the same variance."""
    if not intermediate_weight:
        return torch.ones(layer_dims[0])
    weights = weights / weights.sum()
    feature_variances = weights @ (features - weights @ features).square_()
    variances = torch.stack([layer.sum() for layer in feature_variances.split(layer_dims)]) + 1e-8
    scales = (variances[0] / variances * intermediate_weight / (len(layer_dims) - 1)).sqrt()
    scales[0] = 1
    return scales.repeat_interleave(torch.tensor(layer_dims))
