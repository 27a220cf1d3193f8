"""The metrics of a report: accuracy, calibration and robustness on a test set."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from handful.classifier.features import compute_features
from handful.classifier.model import Model
from handful.classifier.prediction import BasePrediction
from handful.classifier.summary import compute_wilson_interval, format_exclusions
from handful.classifier.support_set import decode_examples
from handful.classifier.validation import ALL_SEEN_MESSAGE, TestSet, build_test_set, classify_new_objects
from handful.data.labels import Label, LabelledImages
from handful.errors import HandfulError
from handful.evaluation.robustness import count_robust_correct
from handful.inference.engine import map_batches
from handful.perturbations.noise import add_noise

_NOISE_SIGMAS = (0.05, 0.1, 0.2, 0.3)
_EPSILONS = tuple(level / 255 for level in (1, 2, 4, 8))
_MAX_NOISE_IMAGES = 100
_CALIBRATION_BIN_COUNT = 10


class Proportion(NamedTuple):
    """A count out of a total, with the fraction `value` and its 95% Wilson `interval`."""

    count: int  # type: ignore[assignment]  # It hides `tuple.count`.
    total: int

    @property
    def value(self) -> float:
        return self.count / self.total

    @property
    def interval(self) -> tuple[float, float]:
        return compute_wilson_interval(self.value, self.total)


class ClassResult(NamedTuple):
    label: Label
    example_count: int
    accuracy: Proportion
    competing_label: Label | None  # The most frequent wrong prediction.
    error_count: int  # How often that was predicted.


AccuracyCurve = dict[float, Proportion]


@dataclass(frozen=True)
class ReportMetrics:
    """What a report shows: the result of [`write_report`][handful.write_report].

    A `Proportion` has a `count`, a `total`, their ratio `value`, and its 95% `interval`.

    Attributes:
        model: The model that was measured.
        test_set: The images that count: one of each object that is not among the model's examples.
        predictions: The `path`, `label`, `confidence` and `unknown` of each.
        predicted_indices: `[image_count]`, the index of each predicted class.
        noise_curve: The accuracy by the standard deviation of Gaussian noise, from 0.
        attack_curve: The accuracy by PGD's epsilon, from 0. Empty if no image was attacked.
        ood_detection_rate: The images of classes that the model lacks which it flags as unknown.

    Example:
        ```python
        metrics = handful.write_report(model, "report.html", "other-photos/")
        print(metrics.accuracy.value, metrics.accuracy.interval, metrics.noise_curve[0.1].value)
        ```
    """

    model: Model = field(repr=False)
    test_set: TestSet = field(repr=False)
    predictions: list[BasePrediction] = field(repr=False)
    predicted_indices: NDArray[np.int64] = field(repr=False)
    noise_curve: AccuracyCurve
    attack_curve: AccuracyCurve
    ood_detection_rate: Proportion

    @cached_property
    def is_correct(self) -> NDArray[np.bool_]:
        """Whether each prediction is correct, `[image_count]`."""
        return self.predicted_indices == np.array(self.test_set.targets)

    @property
    def accuracy(self) -> Proportion:
        """The correct predictions among all images."""
        return _count_true(self.is_correct)

    @property
    def false_unknown_rate(self) -> Proportion:
        """The images of known classes that are flagged as unknown."""
        return _count_true([prediction.unknown for prediction in self.predictions])

    @cached_property
    def confidences(self) -> NDArray[np.float64]:
        """The confidence of each prediction, `[image_count]`."""
        return np.array([prediction.confidence for prediction in self.predictions])

    @cached_property
    def confusion_counts(self) -> list[Counter[int]]:
        """For each true class, the number of predictions of each class index."""
        counts: list[Counter[int]] = [Counter() for _ in self.model.classes]
        for target, predicted in zip(self.test_set.targets, self.predicted_indices.tolist(), strict=True):
            counts[target][predicted] += 1
        return counts

    @cached_property
    def class_results(self) -> list[ClassResult]:
        """Each class's accuracy: the lowest first, and classes without images last."""
        classes, example_counts, results = self.model.classes, self.model.support_set.counts, []
        for index, counts in enumerate(self.confusion_counts):
            competing = max(sorted(counts.keys() - {index}), key=counts.__getitem__, default=None)
            errors = (None, 0) if competing is None else (classes[competing], counts[competing])
            accuracy = Proportion(counts[index], counts.total())
            results.append(ClassResult(classes[index], int(example_counts[index]), accuracy, *errors))
        return sorted(results, key=lambda result: result.accuracy.value if result.accuracy.total else np.inf)

    @cached_property
    def calibration_curve(self) -> AccuracyCurve:
        """The accuracy by the mean confidence of each bin that has images."""
        bins = np.minimum((self.confidences * _CALIBRATION_BIN_COUNT).astype(int), _CALIBRATION_BIN_COUNT - 1)
        masks = (bins == index for index in np.unique(bins))
        return {float(self.confidences[mask].mean()): _count_true(self.is_correct[mask]) for mask in masks}

    @property
    def calibration_error(self) -> float:
        """The expected calibration error, in [0, 1]."""
        bins = self.calibration_curve.items()
        total_error = sum(abs(confidence - accuracy.value) * accuracy.total for confidence, accuracy in bins)
        return total_error / len(self.predictions)

    def describe_exclusions(self) -> list[str]:
        """Return a sentence for each reason why some of the given images do not count."""
        test_set = self.test_set
        counts = test_set.seen_count, test_set.repeat_count, len(test_set.ood_samples)
        return format_exclusions("image(s)", *counts, test_set.class_warnings)


def compute_report_metrics(model: Model, data: LabelledImages, attack_count: int) -> ReportMetrics:
    if attack_count < 0:
        raise HandfulError(f"`attacked` must be at least 0, got {attack_count}.")
    spec, support_set = model.encoder.spec, model.support_set
    seen = {*spec.trained_fingerprints, *(example.fingerprint for example in support_set.examples)}
    decoded = decode_examples(data, spec.size, support_set.intensity_scale)
    test_set, predictions = classify_new_objects(model, build_test_set(decoded, model.classes, seen))
    if not test_set.samples:
        raise HandfulError(ALL_SEEN_MESSAGE)
    predicted_indices = np.array([model.get_class_index(prediction.label) for prediction in predictions])
    is_correct = predicted_indices == np.array(test_set.targets)

    def build_curve(indices: list[int], strengths: Sequence[float], counts: Sequence[int]) -> AccuracyCurve:
        accuracies = (Proportion(count, len(indices)) for count in counts)
        return {0.0: _count_true(is_correct[indices]), **dict(zip(strengths, accuracies, strict=True))}

    indices = test_set.sample_indices(_MAX_NOISE_IMAGES)
    noise_curve = build_curve(indices, _NOISE_SIGMAS, _count_correct_under_noise(model, test_set, indices))
    attack_curve = {}
    if indices := test_set.sample_indices(attack_count):
        epsilons = sorted({*_EPSILONS, spec.training_epsilon} - {0})
        correct_indices = [index for index in indices if is_correct[index]]
        try:
            counts = count_robust_correct(
                model.strip_examples(), test_set.load_attack_sample, correct_indices, epsilons
            )
        except (HandfulError, RuntimeError) as error:  # A user's component may have no gradients.
            raise HandfulError(
                f"Cannot attack the encoder {spec.name} with the head {model.head.name}: "
                f"{str(error).rstrip('.')}. Set `attacked` to 0 for a report without attacks."
            ) from error
        attack_curve = build_curve(indices, epsilons, counts)
    ood_predictions = model.classify([sample.source for sample in test_set.ood_samples])
    detection_rate = _count_true([prediction.unknown for prediction in ood_predictions])
    return ReportMetrics(
        model, test_set, predictions, predicted_indices, noise_curve, attack_curve, detection_rate
    )


def _count_true(flags: Sequence[bool] | NDArray[np.bool_]) -> Proportion:
    return Proportion(int(np.count_nonzero(flags)), len(flags))


def _count_correct_under_noise(model: Model, test_set: TestSet, indices: list[int]) -> list[int]:
    """Return the number of correct predictions among the samples `indices`, at each of _NOISE_SIGMAS."""

    def create_noisy_copies(index: int) -> Tensor:
        sample = test_set.samples[index]
        image, generator = sample.load_image(), torch.Generator().manual_seed(sample.seed)
        return torch.cat([add_noise(image, sigma, generator) for sigma in _NOISE_SIGMAS])

    def score_batch(batch: list[int]) -> list[Tensor]:
        images = torch.cat(list(map(create_noisy_copies, batch)))
        features = model.get_engine().run(compute_features, images)
        predictions = model.predict_features(features, [""] * len(images), lambda index: images[[index]])
        predicted = torch.tensor([model.get_class_index(prediction.label) for prediction in predictions])
        targets = torch.tensor([test_set.targets[index] for index in batch])
        return list(predicted.view(len(batch), -1) == targets[:, None])

    is_correct = torch.stack(list(map_batches(model.get_engine(), score_batch, indices, "Adding noise")))
    return is_correct.sum(0).tolist()
