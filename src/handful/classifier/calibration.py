"""Scores to probabilities, and the threshold between known and unknown images."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from handful.classifier.model_selection import TEMPERATURES, OutOfFoldScores
from handful.classifier.scoring import SCORE_WEIGHT
from handful.classifier.support_set import SupportSet
from handful.heads.base import State

_PRIOR_SCALE, _PRIOR_EXPONENT, _PRIOR_LOG_STD = 18.0, 0.75, 1.1
_TYPICAL_TUNED_TEMPERATURE, _TUNED_PRIOR_LOG_STD = 3.5, 0.5
_DEFAULT_TEMPERATURE_RATIO, _DEFAULT_RATIO_DEGREES_OF_FREEDOM = 0.6, 2
_REGRESSED_CLASS_COUNT = 10
_DEVIATIONS_BELOW_MEAN = 1.38  # Leaves about 5% of known images under the threshold.
_FINETUNED_THRESHOLD_DEVIATIONS, ROBUST_THRESHOLD_DEVIATIONS = 1.35, 1.1
_MIN_OBJECTS_FOR_THRESHOLD, _MIN_UNSEEN_OBJECTS_FOR_THRESHOLD = 4, 2
_FRACTION_OF_NEAREST_COSINE = 0.8


class CalibrationConfig(NamedTuple):
    """The settings for an encoder that was trained on some of the examples."""

    prior_temperature: float | None = None
    threshold_deviations: float = _FINETUNED_THRESHOLD_DEVIATIONS


class TemperaturePrior(NamedTuple):
    """A log-normal prior, which is all that there is at one object a class."""

    median: float
    log_std: float

    def select_temperature(self, losses: Tensor | float = 0.0) -> Tensor:
        """Return the posterior mode, given the summed log `losses` at each of TEMPERATURES."""
        penalties = (TEMPERATURES / self.median).log().square() / (2 * self.log_std**2)
        return TEMPERATURES[(losses + penalties).argmin()].clone()


def build_temperature_prior(class_means: Tensor, prior_temperature: float | None) -> TemperaturePrior:
    """Return a prior that is lower for fewer classes, and for a higher cosine between the class means.

    A tuned encoder has few unseen examples, and a narrow prior around its `prior_temperature` instead.
    """
    if prior_temperature is not None:
        return TemperaturePrior(prior_temperature, _TUNED_PRIOR_LOG_STD)
    class_count = len(class_means)
    mean_cosine = float(class_means.sum(0).square().sum() - class_count) / (class_count * (class_count - 1))
    median = _PRIOR_SCALE * max(1 - mean_cosine, 1e-3) ** _PRIOR_EXPONENT * (1 - 1 / class_count) ** 2
    return TemperaturePrior(median, _PRIOR_LOG_STD)


def transfer_temperature(temperature: float, source_scores: Tensor, target_scores: Tensor) -> float:
    """Return a temperature for `target_scores`, given the `temperature` that calibrates `source_scores`.

    Both are [N, C], of the same unseen images, each of which gives C - 1 observations. The slope of the
    source on the target converts the scale. The result is noisy, so it is averaged with a typical one.
    """
    target, class_indices = target_scores.topk(min(_REGRESSED_CLASS_COUNT, target_scores.shape[1]))
    source = source_scores.gather(1, class_indices)
    degrees_of_freedom = max(0, target.numel() - len(target) - 1)
    source, target = (scores - scores.mean(1, keepdim=True) for scores in (source, target))
    slope = max(float((source * target).sum() / (target.square().sum() + 1e-12)), 0.01)
    estimate = math.sqrt(temperature * slope * _TYPICAL_TUNED_TEMPERATURE)
    weight = degrees_of_freedom / (degrees_of_freedom + _DEFAULT_RATIO_DEGREES_OF_FREEDOM)
    return math.pow(estimate, weight) * math.pow(_DEFAULT_TEMPERATURE_RATIO * temperature, 1 - weight)


def calibrate_scores(
    support_set: SupportSet,
    class_means: Tensor,
    scores: OutOfFoldScores | None,
    seen_scores: OutOfFoldScores | None,
    prior: TemperaturePrior,
    config: CalibrationConfig,
) -> State:
    """Return the `temperature`, and each class's `thresholds` and `score_weights` for the `unknown` flag.

    `scores` are of the objects that the encoder never saw, and `seen_scores` of the others.
    """
    temperature = prior.select_temperature(scores.compute_log_losses() @ scores.weights if scores else 0.0)

    # A class that cannot be cross-validated takes its threshold from the cosines between the classes.
    nearest_cosines = torch.cat(
        [(part @ class_means.T).topk(2).values[:, 1] for part in class_means.split(512)]
    )
    thresholds = torch.full(
        (len(class_means),), _FRACTION_OF_NEAREST_COSINE * float(nearest_cosines.quantile(0.5))
    )
    score_weights = torch.zeros(len(class_means))
    if (
        scores
        and (threshold := _compute_threshold(scores, seen_scores, config.threshold_deviations)) is not None
    ):
        thresholds[support_set.is_estimable] = threshold
        score_weights[support_set.is_estimable] = SCORE_WEIGHT
    return {"temperature": temperature, "score_weights": score_weights, "thresholds": thresholds}


def _compute_threshold(
    scores: OutOfFoldScores, seen_scores: OutOfFoldScores | None, tuned_deviations: float
) -> float | None:
    if scores.object_count < (
        _MIN_UNSEEN_OBJECTS_FOR_THRESHOLD if seen_scores else _MIN_OBJECTS_FOR_THRESHOLD
    ):
        return None
    mean, std = _compute_mean_and_std(scores)
    if seen_scores is None:
        return mean - _DEVIATIONS_BELOW_MEAN * (1 + 2 / scores.object_count) * std
    # Tuning can only raise and tighten its own examples' scores, so they bound the spread from below.
    return mean - tuned_deviations * max(std, _compute_mean_and_std(seen_scores)[1])


def _compute_mean_and_std(scores: OutOfFoldScores) -> tuple[float, float]:
    values, weights, count = scores.in_distribution_scores, scores.weights, scores.object_count
    mean = weights @ values / count
    return float(mean), float(weights @ (values - mean).square() / max(1, count - 1)) ** 0.5
