"""The metrics as sentences that need no statistics: assessments, and recommended next steps."""

from collections import Counter
from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple

from handful._utils.formatting import format_epsilon
from handful.errors import format_list
from handful.report.metrics import AccuracyCurve, ReportMetrics

# A model "withstands" a perturbation that leaves this fraction of its correct predictions.
ROBUST_RETENTION, _PARTIAL_RETENTION = 0.9, 0.5
_MIN_GAIN_OVER_CHANCE = 0.2  # As a fraction of the error rate at chance.
_RELIABLE_ACCURACY, _USABLE_ACCURACY = 0.95, 0.85
_FAILING_CLASS_ACCURACY, _MIN_IMAGES_TO_FAIL = 0.5, 3
_MAX_CALIBRATION_ERROR = 0.1
_MIN_OOD_DETECTION_RATE = 0.9
_MAX_LISTED_CLASSES = 3
_MIN_PAIR_ERRORS = 2
_RECOMMENDED_IMAGE_COUNT = 50


class Assessment(NamedTuple):
    is_positive: bool
    headline: str
    detail: str

    def __str__(self) -> str:
        return f"{self.headline} {self.detail}"


def assess_accuracy(metrics: ReportMetrics) -> Assessment:
    accuracy, (low, high), class_count = (
        metrics.accuracy,
        metrics.accuracy.interval,
        len(metrics.model.classes),
    )
    detail = f"On more images like these, expect {round(100 * low)} to {round(100 * high)} right out of 100."
    if _is_near_chance(metrics):
        detail += f" Guessing would get about {100 / class_count:.2g}."
        return Assessment(False, "It does little better than guessing.", detail)
    if accuracy.value < _USABLE_ACCURACY:
        if low <= 1 / class_count:
            return Assessment(
                False, "It makes mistakes, and there are too few images to tell how many.", detail
            )
        return Assessment(
            False, "It does better than guessing, but is often wrong: check its answers.", detail
        )
    for result in metrics.class_results:
        if result.accuracy.total >= _MIN_IMAGES_TO_FAIL and result.accuracy.value <= _FAILING_CLASS_ACCURACY:
            return Assessment(False, f"It is usually right, but often misses {result.label}.", detail)
    if accuracy.value >= _RELIABLE_ACCURACY and low >= _USABLE_ACCURACY:
        return Assessment(True, "It is nearly always right on images like these.", detail)
    if accuracy.value >= _RELIABLE_ACCURACY:
        return Assessment(True, "It did well, but on too few images to be sure.", detail)
    return Assessment(True, "It is usually right. Check its answers where a mistake would matter.", detail)


def assess_reliability(metrics: ReportMetrics) -> list[Assessment]:
    """Assess robustness, calibration and the detection of unknown classes, unless accuracy is near chance."""
    if _is_near_chance(metrics):
        return []
    advice = (
        "" if metrics.model.encoder.spec.training_epsilon else " To defend it, fit it again with --robust."
    )
    return [
        *assess_robustness(metrics.noise_curve, "random noise", "{:g}".format),
        *assess_robustness(metrics.attack_curve, "deliberate attacks", format_epsilon, advice),
        _assess_calibration(metrics),
        *_assess_ood_detection(metrics),
    ]


def assess_robustness(
    curve: AccuracyCurve, perturbation_name: str, format_strength: Callable[[float], str], advice: str = ""
) -> list[Assessment]:
    """Name the largest strength that is withstood, the largest that partly is, and the first that is not."""
    if not curve or not curve[0].count:
        return []
    clean, strengths = curve[0], list(curve)[1:]

    def count_retained(retention: float) -> int:
        return len(
            list(takewhile(lambda strength: curve[strength].count >= retention * clean.count, strengths))
        )

    robust_count, partial_count = count_retained(ROBUST_RETENTION), count_retained(_PARTIAL_RETENTION)
    cases = [
        (True, "It withstands {} up to {}.", strengths[:robust_count][-1:], ""),
        (False, "It partly withstands {} up to {}.", strengths[robust_count:partial_count][-1:], ""),
        (False, "It does not withstand {} of {}.", strengths[partial_count:][:1], advice),
    ]
    return [
        Assessment(
            is_positive,
            template.format(perturbation_name, format_strength(strength)),
            f"Accuracy on {clean.total} images goes from {clean.value:.0%} to {curve[strength].value:.0%}."
            + suffix,
        )
        for is_positive, template, selected_strengths, suffix in cases
        for strength in selected_strengths
    ]


def suggest_next_steps(metrics: ReportMetrics) -> list[str]:
    """Return at least one instruction, the most useful first."""
    steps = []
    if _is_near_chance(metrics):
        steps.append("Check that each class name here means what it meant in the examples.")
    weakest = [
        f"{result.label} ({result.accuracy.count} of {result.accuracy.total} right)"
        for result in metrics.class_results[:_MAX_LISTED_CLASSES]
        if result.accuracy.total and result.accuracy.value < _RELIABLE_ACCURACY
    ]
    if weakest:
        steps.append(f"Add examples of {', '.join(weakest)}: other objects, like those that it got wrong.")
    outcomes = zip(metrics.test_set.targets, metrics.predicted_indices.tolist(), strict=True)
    pair_errors = Counter((min(pair), max(pair)) for pair in outcomes if pair[0] != pair[1])
    for pair, error_count in pair_errors.most_common(1):
        if error_count >= _MIN_PAIR_ERRORS:
            first, second = (metrics.model.classes[index] for index in pair)
            steps.append(
                f"The classes {first} and {second} look alike to it: it mixed them up {error_count} times. "
                "Add examples of both that show the difference, or make them one class."
            )
    if untested := [result.label for result in metrics.class_results if not result.accuracy.total]:
        steps.append(
            f"Test it on {format_list(untested, _MAX_LISTED_CLASSES)}, which had no new images here."
        )
    if metrics.accuracy.total < _RECOMMENDED_IMAGE_COUNT:
        steps.append(f"For a surer result, test it on at least {_RECOMMENDED_IMAGE_COUNT} different objects.")
    return steps or ["Use it as it is, and test it again if the camera, the light or the objects change."]


def _is_near_chance(metrics: ReportMetrics) -> bool:
    chance = 1 / len(metrics.model.classes)
    return metrics.accuracy.value - chance < _MIN_GAIN_OVER_CHANCE * (1 - chance)


def _assess_calibration(metrics: ReportMetrics) -> Assessment:
    confidence, accuracy = float(metrics.confidences.mean()), metrics.accuracy.value
    detail = f"It is {confidence:.0%} sure on average, and {accuracy:.0%} right."
    if abs(confidence - accuracy) > _MAX_CALIBRATION_ERROR / 2:
        headline = (
            "It is too sure of itself." if confidence > accuracy else "It is less sure than it could be."
        )
        return Assessment(False, headline, detail)
    if metrics.calibration_error > _MAX_CALIBRATION_ERROR:
        return Assessment(False, "Its confidence is right only on average.", detail)
    return Assessment(True, "Its confidence is about right.", detail)


def _assess_ood_detection(metrics: ReportMetrics) -> list[Assessment]:
    detected, false_positives = metrics.ood_detection_rate, metrics.false_unknown_rate
    if not detected.total:
        return []
    is_positive = detected.value >= _MIN_OOD_DETECTION_RATE
    headline = f"It {'notices' if is_positive else 'can miss'} images of classes that it lacks."
    detail = (
        f"It flags {detected.count} of {detected.total} such images as unknown, "
        f"and {false_positives.count} of the {false_positives.total} others."
    )
    return [Assessment(is_positive, headline, detail)]
