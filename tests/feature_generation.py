"""Support sets and models from synthetic embeddings, whose true distribution is known."""

import torch

from handful import Encoder, make_head
from handful.classifier.model import build_model
from handful.classifier.model_selection import select_head
from handful.classifier.signatures import SIGNATURE_SHAPE
from handful.classifier.support_set import Example, SupportSet
from handful.heads.base import normalize_vectors

HEAD = make_head("hellinger-shared")
_UNUSED_ENCODER = Encoder.from_module(torch.nn.Flatten(), size=1)


def sample_features(class_means, count_per_class):
    """Return normalised samples of a unit Gaussian around each of `class_means`, and their labels."""
    labels = torch.arange(len(class_means)).repeat_interleave(count_per_class)
    return normalize_vectors(class_means[labels] + torch.randn(len(labels), class_means.shape[1])), labels


def build_support_set(features, labels, view_count=1, layer_dims=None):
    return SupportSet(
        [
            Example(f"{index}.png", int(label), f"{index * 7919 % 1009:04}")
            for index, label in enumerate(labels)
        ],
        features=features.repeat_interleave(view_count, 0),
        example_indices=torch.arange(len(labels)).repeat_interleave(view_count),
        view_weights=torch.full((len(labels) * view_count,), 1 / view_count),
        signatures=torch.zeros(len(labels), *SIGNATURE_SHAPE, dtype=torch.int8),
        layer_dims=layer_dims or [features.shape[1]],
    )


def fit_feature_model(support_set):
    """Return a model that is used through `score_features`."""
    return build_model(_UNUSED_ENCODER, support_set, select_head(support_set, HEAD))
