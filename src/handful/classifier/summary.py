"""What cross-validation found, as data and as text."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from handful._utils.formatting import format_epsilon
from handful.classifier.calibration import TemperaturePrior
from handful.classifier.model_selection import OutOfFoldScores
from handful.classifier.support_set import SupportSet
from handful.data.labels import Label
from handful.errors import format_list
from handful.schema import ValidationMetrics

_LABEL_NOISE_RATE = 0.02  # The prior probability that a label is wrong.
_MIN_PROBABILITY = 0.55
_Z_95 = 1.96
_MIN_OBJECTS_FOR_ACCURACY = 4
# Folds share their training examples, so their outcomes are worth fewer independent samples.
_EFFECTIVE_SAMPLE_FRACTION = 0.9
# The final fit has more examples than any fold, which may remove up to this fraction of the errors.
_MAX_ERROR_REDUCTION = 0.2
_MAX_LISTED_CLASSES = 30
_MAX_LISTED_PAIRS = 3
_MAX_LISTED_ISSUES = 5
_RECOMMENDED_OBJECT_COUNT = 5


@dataclass(frozen=True)
class LabelIssue:
    example_index: int  # Among the model's examples.
    path: str = field(compare=False)  # Only the file name, in a model that was loaded from a file.
    label: Label
    suggested_label: Label
    probability: float  # That `suggested_label` is the true class.


def build_label_issue(
    support_set: SupportSet, index: int, class_index: int, probability: float
) -> LabelIssue:
    example = support_set.examples[index]
    return LabelIssue(index, example.name, example.label, support_set.classes[class_index], probability)


def find_label_issues(
    support_set: SupportSet, scores: OutOfFoldScores, prior: TemperaturePrior
) -> list[LabelIssue]:
    """Return the issues, most probable first. The shots of one object share their mean probability."""
    row_probabilities = compute_mislabel_probabilities(scores, prior, len(support_set.classes))
    objects = support_set.objects[scores.indices]
    probabilities = objects.bincount(scores.object_weights * row_probabilities)[objects]
    is_issue = (probabilities > _MIN_PROBABILITY) & (scores.predictions != scores.targets)
    columns = (column[is_issue].tolist() for column in (scores.indices, scores.predictions, probabilities))
    issues = [build_label_issue(support_set, *row) for row in zip(*columns, strict=True)]
    return sorted(issues, key=lambda issue: -issue.probability)


def compute_mislabel_probabilities(
    scores: OutOfFoldScores, prior: TemperaturePrior, class_count: int
) -> Tensor:
    """Return each row's posterior probability that its strongest other class is the true one.

    A label is wrong at _LABEL_NOISE_RATE, uniformly over the other classes. The temperature is fitted under
    the same model, so that a wrong label cannot hide by lowering it.
    """
    flip_rate = _LABEL_NOISE_RATE / (class_count - 1)

    def compute_likelihoods(label_probabilities: Tensor) -> Tensor:
        return (1 - _LABEL_NOISE_RATE) * label_probabilities + flip_rate * (1 - label_probabilities)

    losses = -compute_likelihoods(torch.exp(-scores.compute_log_losses())).log() @ scores.weights
    probabilities = scores.compute_probabilities(prior.select_temperature(losses))
    return flip_rate * probabilities[:, 1] / compute_likelihoods(probabilities[:, 0])


@dataclass(frozen=True)
class Summary:
    """What cross-validation on the examples found: `Classifier.summary_`.

    Attributes:
        counts: The number of examples of each class.
        accuracy: The mean accuracy over the classes, in [0, 1], or None if there are too few objects.
        accuracy_interval: Its 95% interval, or None.
        confusions: Two class names and the number of objects confused between them, most first.
        label_issues: The examples that are probably mislabelled, each with `path`, `label`,
            `suggested_label`, `probability` and `example_index`.
        tuned_example_count: The number of examples that the encoder was trained on, which no metric uses.
        validation: The counts on the `validation` images of `fit`.
        object_counts: The number of distinct objects of each class. None in a file of format version 1.
        unestimated_classes: The classes with too few objects to count in `accuracy`.

    Example:
        ```python
        for issue in model.summary_.label_issues:
            print(issue.path, "looks like", issue.suggested_label)
        ```
    """

    counts: dict[str, int]
    accuracy: float | None = None
    accuracy_interval: tuple[float, float] | None = None
    confusions: list[tuple[str, str, int]] = field(default_factory=list)
    label_issues: list[LabelIssue] = field(default_factory=list)
    tuned_example_count: int = 0
    validation: ValidationMetrics | None = None
    object_counts: dict[str, int] | None = None
    unestimated_classes: list[str] = field(default_factory=list)


def build_summary(
    support_set: SupportSet, scores: OutOfFoldScores | None, prior: TemperaturePrior, tuned_example_count: int
) -> Summary:
    names = [str(label) for label in support_set.classes]
    estimated = set(scores.targets.tolist() if scores else [])
    summary = Summary(
        dict(zip(names, support_set.counts.tolist(), strict=True)),
        tuned_example_count=tuned_example_count,
        object_counts=dict(zip(names, support_set.object_counts.tolist(), strict=True)),
        unestimated_classes=[name for index, name in enumerate(names) if index not in estimated],
    )
    if scores is None:
        return summary
    summary = replace(summary, label_issues=find_label_issues(support_set, scores, prior))
    if scores.object_count < _MIN_OBJECTS_FOR_ACCURACY or 2 * len(estimated) < len(names):
        return summary
    weights = scores.weights
    accuracy = float(weights[scores.predictions == scores.targets].sum() / weights.sum())
    return replace(
        summary,
        accuracy=accuracy,
        accuracy_interval=compute_accuracy_interval(accuracy, scores.effective_count, len(names)),
        confusions=[
            (names[first], names[second], count) for (first, second), count in _count_confusions(scores)
        ],
    )


def compute_accuracy_interval(accuracy: float, sample_count: float, class_count: int) -> tuple[float, float]:
    """Return the 95% interval of the final fit's accuracy, from the cross-validated `accuracy`."""
    gain_over_chance = max(0.0, (accuracy - 1 / class_count) / (1 - 1 / class_count))
    improved_accuracy = accuracy + _MAX_ERROR_REDUCTION * gain_over_chance * (1 - accuracy)
    count = _EFFECTIVE_SAMPLE_FRACTION * sample_count
    return compute_wilson_interval(accuracy, count)[0], compute_wilson_interval(improved_accuracy, count)[1]


def _count_confusions(scores: OutOfFoldScores) -> list[tuple[tuple[int, int], int]]:
    """Return pairs of class indices with their number of confused objects, most first."""
    is_wrong = scores.predictions != scores.targets
    columns = (
        column[is_wrong].tolist() for column in (scores.targets, scores.predictions, scores.object_weights)
    )
    totals: dict[tuple[int, int], float] = defaultdict(float)
    for target, prediction, weight in zip(*columns, strict=True):
        totals[min(target, prediction), max(target, prediction)] += weight
    return (+Counter({pair: round(total) for pair, total in totals.items()})).most_common()


def compute_wilson_interval(fraction: float, count: float) -> tuple[float, float]:
    shrinkage = _Z_95**2 / count
    center = (fraction + shrinkage / 2) / (1 + shrinkage)
    radius = math.sqrt(shrinkage * fraction * (1 - fraction) + shrinkage**2 / 4) / (1 + shrinkage)
    return max(0.0, center - radius), min(1.0, center + radius)


def format_summary(summary: Summary, support_set: SupportSet, list_all_classes: bool = False) -> list[str]:
    max_count = len(summary.counts) if list_all_classes else _MAX_LISTED_CLASSES
    class_list = _format_counts(summary.counts, max_count)
    lines = [f"{len(summary.counts)} classes, {len(support_set.examples)} examples: {class_list}"]
    lines += format_accuracy_lines(summary, max_count)
    if summary.confusions:
        pairs = [
            f"{first} and {second} ({count})"
            for first, second, count in summary.confusions[:_MAX_LISTED_PAIRS]
        ]
        lines.append(f"Most confused: {'; '.join(pairs)}")
    if issues := summary.label_issues:
        lines.append("Possibly mislabelled:")
        lines += [
            f"  {issue.path} is labelled {issue.label} but looks like {issue.suggested_label} "
            f"({issue.probability:.0%})"
            for issue in issues[:_MAX_LISTED_ISSUES]
        ]
        if len(issues) > _MAX_LISTED_ISSUES:
            lines.append(f"  and {len(issues) - _MAX_LISTED_ISSUES} more")
    return lines + format_conflicts(support_set)


def format_conflicts(support_set: SupportSet) -> list[str]:
    groups = ([support_set.examples[index] for index in group] for group in support_set.conflicts)
    lines = ["  " + " = ".join(f"{example.name} ({example.label})" for example in items) for items in groups]
    return lines and ["The same image has more than one label:", *lines]


def format_accuracy_lines(summary: Summary, max_class_count: int = _MAX_LISTED_CLASSES) -> list[str]:
    """Return the lines on the distinct objects, the accuracy, and what to photograph next."""
    lines = _format_objects(summary, max_class_count)
    if summary.accuracy is not None or not summary.validation:
        lines.append(_format_accuracy(summary))
    if summary.validation:
        lines += _format_validation(summary.validation)
    return lines + _format_next_step(summary, max_class_count)


def format_proportion(count: int, total: int) -> str:
    low, high = compute_wilson_interval(count / total, total)
    return f"{count / total:.0%} of {total} (95% interval {low:.0%} to {high:.0%})"


def _format_validation(metrics: ValidationMetrics) -> list[str]:
    lines = ["No validation image shows a new object, so they give no accuracy."]
    if metrics.image_count:
        attack_name = f"PGD at {format_epsilon(metrics.epsilon)}"
        clean = format_proportion(metrics.correct_count, metrics.image_count)
        attacked = format_proportion(metrics.robust_correct_count, metrics.attack_count)
        lines = [f"Accuracy on validation images: {clean}", f"Under attack ({attack_name}): {attacked}"]
    return lines + format_exclusions(
        "validation image(s)",
        metrics.seen_count,
        metrics.repeat_count,
        metrics.ood_count,
        metrics.class_warnings,
    )


def format_exclusions(
    noun: str, seen_count: int, repeat_count: int, ood_count: int, class_warnings: list[str]
) -> list[str]:
    """Return a sentence for each reason why test images, called `noun`, count in no metric."""
    reasons = {
        "that the model learnt from, or that repeat one of those": seen_count,
        "that repeat another one": repeat_count,
        "of classes that the model lacks": ood_count,
    }
    return [
        f"Left out {count} {noun} {reason}." for reason, count in reasons.items() if count
    ] + class_warnings


def _format_counts(counts: dict[str, int], max_count: int) -> str:
    return format_list([f"{name} ({count})" for name, count in counts.items()], max_count)


def _format_objects(summary: Summary, max_class_count: int) -> list[str]:
    if summary.object_counts is None:
        return []
    line = f"{sum(summary.object_counts.values())} distinct objects"
    with_repeats = {
        name: count for name, count in summary.object_counts.items() if count < summary.counts[name]
    }
    if not with_repeats:
        return [f"{line}. No repeated shots were found."]
    return [
        f"{line}. Repeated shots count once, which leaves {_format_counts(with_repeats, max_class_count)}."
    ]


def _format_accuracy(summary: Summary) -> str:
    if summary.accuracy is None or summary.accuracy_interval is None:
        if summary.tuned_example_count:
            return (
                "Accuracy cannot be estimated from examples that the encoder was tuned on, and too few "
                "others are left. Give other labelled images to `fit --validation` or `handful report`."
            )
        return "Accuracy cannot be estimated from so few distinct objects."
    low, high = summary.accuracy_interval
    line = f"Cross-validated accuracy: {summary.accuracy:.0%} (95% interval {low:.0%} to {high:.0%})"
    if summary.unestimated_classes:
        line += f", leaving out {len(summary.unestimated_classes)} class(es) with too few objects"
    if summary.tuned_example_count:
        line += f", leaving out {summary.tuned_example_count} example(s) that the encoder was tuned on"
    return line


def _format_next_step(summary: Summary, max_class_count: int) -> list[str]:
    object_counts = summary.object_counts or summary.counts
    missing_counts = {
        name: _RECOMMENDED_OBJECT_COUNT - object_counts[name]
        for name in (object_counts if summary.accuracy is None else summary.unestimated_classes)
        if object_counts[name] < _RECOMMENDED_OBJECT_COUNT
    }
    if not missing_counts:
        return []
    requests = format_list(
        [f"{count} more of {name}" for name, count in missing_counts.items()], max_class_count
    )
    return [f"Next, photograph different objects, not the same ones again: {requests}."]
