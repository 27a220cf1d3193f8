"""The most confident errors with their nearest examples, and the confusion matrix."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from handful._utils.formatting import format_data_url
from handful.classifier.features import compute_features
from handful.classifier.prediction import BasePrediction
from handful.classifier.support_set import Example
from handful.data.decoding import ImageInput, compute_fingerprint, create_thumbnail, decode_images
from handful.data.labels import Label
from handful.data.locations import find_image
from handful.report.metrics import ReportMetrics

_MAX_ERROR_COUNT = 8
_MAX_MATRIX_CLASSES = 30


class Thumbnail(NamedTuple):
    name: str
    label: Label
    url: str | None  # None if the image cannot be found.


class Misclassification(NamedTuple):
    image: Thumbnail
    prediction: BasePrediction
    predicted_neighbor: Thumbnail  # The nearest example of the predicted class.
    target_neighbor: Thumbnail  # The nearest example of the true class.


class ConfusionRow(NamedTuple):
    label: Label
    counts: list[int]
    total: int  # Including predictions of classes that the matrix omits.


def find_top_errors(metrics: ReportMetrics, example_images: Sequence[ImageInput]) -> list[Misclassification]:
    """Return the most confident errors. Examples come from `example_images`, or their recorded locations."""
    model, support_set = metrics.model, metrics.model.support_set
    size, scale, embedding_dim = (
        model.encoder.spec.size,
        support_set.intensity_scale,
        support_set.layer_dims[0],
    )
    images_by_fingerprint = {
        compute_fingerprint(pixels): example_images[index]
        for index, pixels in decode_images(example_images, size, scale)
    }

    def build_thumbnail(example: Example, source: ImageInput | None) -> Thumbnail:
        url = None if source is None else format_data_url(create_thumbnail(source, scale))
        return Thumbnail(example.file_name, example.label, url)

    def find_neighbor(similarities: Tensor, class_index: int) -> Thumbnail:
        in_class = similarities.masked_fill(support_set.targets != class_index, -torch.inf)
        example = support_set.examples[int(in_class.argmax())]
        if (source := images_by_fingerprint.get(example.fingerprint)) is None:
            source = find_image(example.fingerprint, size, scale, example.location)
        return build_thumbnail(example, source)

    errors = []
    indices = sorted(np.flatnonzero(~metrics.is_correct), key=lambda index: -metrics.confidences[index])
    for index in indices[:_MAX_ERROR_COUNT]:
        sample = metrics.test_set.samples[index]
        with torch.inference_mode():
            embedding = model.get_engine().run(compute_features, sample.load_image())[0, :embedding_dim]
            similarities = support_set.clean_features[:, :embedding_dim] @ embedding
        errors.append(
            Misclassification(
                build_thumbnail(sample.example, sample.source),
                metrics.predictions[index],
                find_neighbor(similarities, int(metrics.predicted_indices[index])),
                find_neighbor(similarities, metrics.test_set.targets[index]),
            )
        )
    return errors


def build_confusion_matrix(metrics: ReportMetrics) -> list[ConfusionRow]:
    """Return the rows and columns of the classes with the most errors, in the model's order."""
    classes, counts = metrics.model.classes, metrics.confusion_counts
    error_pairs = np.stack([metrics.test_set.targets, metrics.predicted_indices])[:, ~metrics.is_correct]
    error_counts = np.bincount(error_pairs.ravel(), minlength=len(classes))
    indices = sorted(np.argsort(-error_counts, kind="stable")[:_MAX_MATRIX_CLASSES].tolist())
    return [
        ConfusionRow(classes[row], [counts[row][column] for column in indices], counts[row].total())
        for row in indices
    ]
